// Every instruction that needs PTX or depends on the compile target, behind a name.
// Loads are volatile and never `.nc`, so that none can move above a wait.
#pragma once

#include <cooperative_groups.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

namespace lowrank::ptx {

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
inline constexpr bool kHasTensorCores = false;
#else
inline constexpr bool kHasTensorCores = true;
#endif

// What the runtime takes as a kernel's name.
template <auto kFunction>
const void* handle_of() {
  return reinterpret_cast<const void*>(kFunction);
}

// Hides where a value came from. The compiler would compute all that follows from it ahead of the
// loops that rarely repeat, and leave the arithmetic no registers.
__device__ inline const char* opaque(const char* pointer) {
  asm volatile("" : "+l"(pointer));
  return pointer;
}

__device__ inline int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

__device__ inline uint32_t thread_number() { return threadIdx.x; }

// The shuffle tells the compiler that a warp never diverges on it.
__device__ inline uint32_t team_number() { return __shfl_sync(0xffffffffU, threadIdx.y, 0); }

// __syncthreads() for one team of a block.
template <int kThreads>
__device__ inline void sync_team(uint32_t barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

__device__ inline char* shared_memory() {
  extern __shared__ uint4 dynamic_shared[];
  return reinterpret_cast<char*>(dynamic_shared);
}

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Makes a whole warp compute a value here, while its loads are in flight. ptxas would put that off
// until the value's use, after the wait, but it cannot move a shuffle.
__device__ inline void pin(int& value) {
  asm volatile("shfl.sync.bfly.b32 %0, %0, 0, 31, -1;" : "+r"(value));
}

template <class T>
__device__ inline void pin(T*& pointer) {
  int halves[2];
  memcpy(halves, &pointer, sizeof pointer);
  pin(halves[0]);
  pin(halves[1]);
  memcpy(&pointer, halves, sizeof pointer);
}

template <class T>
__device__ inline void pin_shared(T*& pointer) {
  auto address = static_cast<int>(shared_address(pointer));
  pin(address);
  pointer = static_cast<T*>(__cvta_shared_to_generic(static_cast<uint32_t>(address)));
}

// A word that is read once, and so is kept out of L1.
__device__ inline uint4 load_once(const void* global) {
  uint4 word;
  asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(word.x), "=r"(word.y), "=r"(word.z), "=r"(word.w)
               : "l"(global));
  return word;
}

// A word that many blocks read at the same time.
__device__ inline uint4 load_shared_by_many(const void* global) {
  uint4 word;
  asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(word.x), "=r"(word.y), "=r"(word.z), "=r"(word.w)
               : "l"(global));
  return word;
}

// A word that another block has just written, to global or to shared memory.
__device__ inline uint4 load_fresh(const void* address) {
  uint4 word;
  asm volatile("ld.relaxed.gpu.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(word.x), "=r"(word.y), "=r"(word.z), "=r"(word.w)
               : "l"(address)
               : "memory");
  return word;
}

// Whole words. Does nothing before sm_90.
__device__ inline void prefetch_range([[maybe_unused]] const void* global,
                                      [[maybe_unused]] uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes));
#endif
}

// Starts the copy of one word. Before sm_80 it is done on return. `.cg` would be up to three times
// slower where the two addresses differ modulo 128.
__device__ inline void copy_word(void* shared, const void* global) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)),
               "l"(global)
               : "memory");
#else
  *static_cast<uint4*>(shared) = load_fresh(global);
#endif
}

__device__ inline void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all of this thread's committed copies but the last kPending groups.
template <int kPending>
__device__ inline void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

// Programmatic dependent launch. Older targets are launched in plain stream order.
__device__ inline void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

using GridToken = cooperative_groups::grid_group::arrival_token;

__device__ inline GridToken grid_arrive() {
  return cooperative_groups::this_grid().barrier_arrive();
}

__device__ inline void grid_wait(GridToken token) {
  cooperative_groups::this_grid().barrier_wait(static_cast<GridToken&&>(token));
}

// Clusters. No plan uses them before sm_90.
#if __CUDA_ARCH__ >= 900
#define LOWRANK_CLUSTER_ASM(...) asm volatile(__VA_ARGS__)
#else
#define LOWRANK_CLUSTER_ASM(...) __trap()
#endif

__device__ inline uint32_t cluster_rank() {
  uint32_t rank = 0;
  LOWRANK_CLUSTER_ASM("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// A barrier that orders only the opening of mailboxes. To order all else would cost 0.4 us.
__device__ inline void meet_cluster() {
  LOWRANK_CLUSTER_ASM("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" :: : "memory");
}

__device__ inline void sync_cluster() {
  LOWRANK_CLUSTER_ASM("barrier.cluster.arrive; barrier.cluster.wait;" :: : "memory");
}

// A mailbox counts the bytes that other blocks send to this block's shared memory.
__device__ inline void open_mailbox(uint64_t* mailbox) {
  LOWRANK_CLUSTER_ASM(
      "mbarrier.init.shared.b64 [%0], 1; fence.mbarrier_init.release.cluster;" ::"r"(
          shared_address(mailbox)) : "memory");
}

// One thread says how many bytes make a delivery. They may have come already.
__device__ inline void expect_delivery(uint64_t* mailbox, uint32_t bytes) {
  LOWRANK_CLUSTER_ASM(
      "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(mailbox)),
      "r"(bytes) : "memory");
}

// Deliveries are numbered from 0.
__device__ inline void await_delivery(uint64_t* mailbox, uint32_t number) {
  LOWRANK_CLUSTER_ASM(
      "{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;"
      "@!done bra again; }" ::"r"(shared_address(mailbox)),
      "r"(number % 2) : "memory");
}

// Writes 4, 8 or 16 bytes to the block of that rank, at the place that `shared` has in this one.
template <int kBytes>
__device__ inline void send(uint32_t rank, void* shared, const void* value, uint64_t* mailbox) {
  uint32_t bits[4] = {};
  memcpy(bits, value, kBytes);
#define LOWRANK_SEND(type, operand)                                                          \
  LOWRANK_CLUSTER_ASM(                                                                       \
      "{ .reg .b32 to, box; mapa.shared::cluster.u32 to, %1, %0;"                            \
      "mapa.shared::cluster.u32 box, %2, %0;"                                                \
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes." type " [to], " operand   \
      ", [box]; }" ::"r"(rank),                                                              \
      "r"(shared_address(shared)), "r"(shared_address(mailbox)), "r"(bits[0]), "r"(bits[1]), \
      "r"(bits[2]), "r"(bits[3]) : "memory")
  if constexpr (kBytes == 4) {
    LOWRANK_SEND("b32", "%3");
  } else if constexpr (kBytes == 8) {
    LOWRANK_SEND("v2.b32", "{%3, %4}");
  } else {
    LOWRANK_SEND("v4.b32", "{%3, %4, %5, %6}");
  }
#undef LOWRANK_SEND
}
#undef LOWRANK_CLUSTER_ASM

struct Tf32 {};

// sum (16 x 8) += a (16 x depth) b (depth x 8). The depth is 16 for half types and 8 for Tf32.
template <class T>
__device__ inline void mma(float (&sum)[4], uint4 a, uint32_t b0, uint32_t b1) {
#define LOWRANK_MMA(kind)                                      \
  asm("mma.sync.aligned." kind                                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "    \
      "{%0, %1, %2, %3};"                                      \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3]) \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, Tf32>) {
    LOWRANK_MMA("m16n8k8.row.col.f32.tf32.tf32");
  } else if constexpr (std::is_same_v<T, __half>) {
    LOWRANK_MMA("m16n8k16.row.col.f32.f16.f16");
  } else {
    LOWRANK_MMA("m16n8k16.row.col.f32.bf16.bf16");
  }
#undef LOWRANK_MMA
}

__device__ inline float round_to_tf32(float value) {
  uint32_t bits = 0;
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#elif __CUDA_ARCH__ >= 800
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#endif
  return __uint_as_float(bits);
}

}  // namespace lowrank::ptx
