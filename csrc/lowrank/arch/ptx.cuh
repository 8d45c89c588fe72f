// Every instruction that needs PTX or depends on the compile target, behind a name.
// Loads are volatile and never `.nc`, so that none can move above a wait.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <cstring>
#include <cuda/ptx>
#include <type_traits>

namespace lowrank::ptx {

// A kernel that needs them is never planned for an older target, and is empty there.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
inline constexpr bool kHasTensorCores = false;
#else
inline constexpr bool kHasTensorCores = true;
#endif

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
inline constexpr bool kHasClusters = false;
#else
inline constexpr bool kHasClusters = true;
#endif

// ptxas needs a few more registers for these targets, and more again for Blackwell. So the fullest
// kernels hold less there, or have an SM to themselves, and none spills.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800 && __CUDA_ARCH__ != 900
inline constexpr bool kIsShortOfRegisters = true;
#else
inline constexpr bool kIsShortOfRegisters = false;
#endif
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 1000
inline constexpr bool kIsBlackwell = true;
#else
inline constexpr bool kIsBlackwell = false;
#endif

// Only a build for sm_90a has wgmma.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
inline constexpr bool kHasWgmma = true;
#else
inline constexpr bool kHasWgmma = false;
#endif

struct Nothing {
  __device__ void operator()() const {}
};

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

// No read of shared memory moves above this. ptxas would issue so many early that registers spill.
__device__ inline void hold_back_reads() { __syncwarp(); }

__device__ inline void converge_warp() { __syncwarp(); }

// True for one lane of a whole warp, always the same. The compiler then knows that only one runs,
// which saves a loop around each instruction that lanes cannot share. It needs sm_90.
__device__ inline bool elect() {
  uint32_t chosen = 0;
#if __CUDA_ARCH__ >= 900
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(chosen));
#endif
  return chosen != 0;
}

// The same two half-precision elements, in a register of their own. mma wants its first operand in
// neighbouring registers, and ptxas would gather those from two loads again for every mma.
template <class T>
__device__ inline uint32_t fresh_copy(uint32_t pair) {
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<T, __half>) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(0x3c003c00), "r"(0x80008000));
  } else {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(0x3f803f80), "r"(0x80008000));
  }
#endif
  return pair;
}

__device__ inline uint32_t thread_number() { return threadIdx.x; }

// threadIdx.y. The shuffle tells the compiler that a warp never diverges on it.
__device__ inline uint32_t uniform_thread_y() { return __shfl_sync(0xffffffffU, threadIdx.y, 0); }

// A named barrier, for a part of a block.
__device__ inline void bar_sync(uint32_t barrier, uint32_t threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// The same for warps that wait at different places in the code, and may be the whole block.
__device__ inline void barrier_sync(uint32_t barrier, uint32_t threads) {
  __barrier_sync_count(barrier, threads);
}

__device__ inline void bar_arrive(uint32_t barrier, uint32_t threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

__device__ inline char* shared_memory() {
  extern __shared__ __align__(1024) uint4 dynamic_shared[];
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

// A chunk that is read once. It comes from L2, so it is safe before a dependent kernel's own wait.
// L2 evicts first what L1 does not allocate, so such a chunk never displaces other data there,
// however often it is read. With `stays_in_l2` it does.
__device__ inline uint4 ld_streaming(const void* global, bool stays_in_l2 = false) {
  uint4 chunk;
#define LOWRANK_LOAD(hint)                                                             \
  asm volatile("ld.relaxed.gpu.global" hint ".L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];" \
               : "=r"(chunk.x), "=r"(chunk.y), "=r"(chunk.z), "=r"(chunk.w)            \
               : "l"(global))
  if (stays_in_l2) {
    LOWRANK_LOAD("");
  } else {
    LOWRANK_LOAD(".L1::no_allocate");
  }
#undef LOWRANK_LOAD
  return chunk;
}

// A chunk that many blocks read at the same time.
__device__ inline uint4 ld_cached(const void* global) {
  uint4 chunk;
  asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(chunk.x), "=r"(chunk.y), "=r"(chunk.z), "=r"(chunk.w)
               : "l"(global));
  return chunk;
}

// The same, where the rest of its cache line is soon wanted too.
__device__ inline uint4 ld_cached_line(const void* global) {
  uint4 chunk;
  asm volatile("ld.global.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(chunk.x), "=r"(chunk.y), "=r"(chunk.z), "=r"(chunk.w)
               : "l"(global));
  return chunk;
}

// A chunk that another block has just written, to global or to shared memory.
__device__ inline uint4 ld_relaxed(const void* address) {
  uint4 chunk;
  asm volatile("ld.relaxed.gpu.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(chunk.x), "=r"(chunk.y), "=r"(chunk.z), "=r"(chunk.w)
               : "l"(address)
               : "memory");
  return chunk;
}

template <int kBytes>
__device__ inline auto ld_relaxed_scalar(const void* global) {
  std::conditional_t<kBytes <= 2, uint16_t, std::conditional_t<kBytes == 4, uint32_t, uint64_t>>
      bits;
  if constexpr (kBytes == 1) {
    asm volatile("ld.relaxed.gpu.global.u8 %0, [%1];" : "=h"(bits) : "l"(global));
  } else if constexpr (kBytes == 2) {
    asm volatile("ld.relaxed.gpu.global.u16 %0, [%1];" : "=h"(bits) : "l"(global));
  } else if constexpr (kBytes == 4) {
    asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(bits) : "l"(global));
  } else {
    asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(bits) : "l"(global));
  }
  return bits;
}

// For a pointer that has been pinned, and which the compiler no longer knows to be global.
__device__ inline void st_global(void* global, uint32_t bits) {
  asm volatile("st.global.u32 [%0], %1;" ::"l"(global), "r"(bits) : "memory");
}

// The compiler would branch around the store and all that leads to it.
__device__ inline void st_chunk_if(bool is_wanted, void* global, uint4 chunk) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v4.u32 [%1], {%2, %3, %4, %5}; }" ::"r"(
          uint32_t{is_wanted}),
      "l"(global), "r"(chunk.x), "r"(chunk.y), "r"(chunk.z), "r"(chunk.w));
}

// One cache line.
__device__ inline void prefetch_l2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// Whole chunks. Does nothing before sm_90.
__device__ inline void prefetch_bulk_l2([[maybe_unused]] const void* global,
                                        [[maybe_unused]] uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes));
#endif
}

// Starts the copy of one chunk. Before sm_80 it is done on return. `.cg` would be up to three times
// slower where the two addresses differ modulo 128.
__device__ inline void cp_async(void* shared, const void* global) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)),
               "l"(global)
               : "memory");
#else
  *static_cast<uint4*>(shared) = ld_relaxed(global);
#endif
}

// The same past L1, for sm_80 and later. It reads only so many bytes, and the rest become zeros. It
// has no cache hint, since ptxas before 13.4 can turn one into an illegal instruction.
__device__ inline void cp_async_cg([[maybe_unused]] void* shared,
                                   [[maybe_unused]] const void* global,
                                   [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
      "l"(global), "r"(bytes)
      : "memory");
#endif
}

__device__ inline void cp_async_commit() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all of this thread's committed copies but the last kPending groups.
template <int kPending>
__device__ inline void cp_async_wait() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

// Programmatic dependent launch. Older targets are launched in plain stream order.
__device__ inline void griddepcontrol_wait() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

__device__ inline void griddepcontrol_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Clusters. No plan uses them before sm_90.
#if __CUDA_ARCH__ >= 900
#define LOWRANK_SM90(...) __VA_ARGS__
#else
#define LOWRANK_SM90(...) __trap()
#endif

__device__ inline uint32_t cluster_ctarank() {
  uint32_t block = 0;
  LOWRANK_SM90(block = cuda::ptx::get_sreg_cluster_ctarank());
  return block;
}

// It orders only mbarrier_init(). To order all else would cost 0.4 us.
__device__ inline void cluster_arrive_relaxed() {
  LOWRANK_SM90(cuda::ptx::barrier_cluster_arrive(cuda::ptx::sem_relaxed));
}

// It also orders this thread's accesses to its block's shared memory, which the other blocks may
// then overwrite.
__device__ inline void cluster_arrive_shared() {
  using namespace cuda::ptx;
#if __cccl_ptx_isa >= 860
  LOWRANK_SM90(fence_sync_restrict(sem_release, space_shared, scope_cluster));
  cluster_arrive_relaxed();
#else
  LOWRANK_SM90(barrier_cluster_arrive(sem_release));
#endif
}

__device__ inline void cluster_wait() { LOWRANK_SM90(cuda::ptx::barrier_cluster_wait()); }

// An mbarrier that counts the bytes that other blocks write to this block's shared memory.
__device__ inline void mbarrier_init(uint64_t* mbarrier) {
  using namespace cuda::ptx;
  LOWRANK_SM90(cuda::ptx::mbarrier_init(mbarrier, 1);
               fence_mbarrier_init(sem_release, scope_cluster));
}

// One thread says how many bytes to wait for. They may have come already.
__device__ inline void mbarrier_expect_tx(uint64_t* mbarrier, uint32_t bytes) {
  using namespace cuda::ptx;
  LOWRANK_SM90(mbarrier_arrive_expect_tx(sem_release, scope_cta, space_shared, mbarrier, bytes));
}

// The scope is the cluster, because that is where st.async releases. `turn` counts the uses before.
__device__ inline void mbarrier_wait(uint64_t* mbarrier, int turn = 0) {
  using namespace cuda::ptx;
#if __cccl_ptx_isa >= 860
  // It acquires only shared memory. To acquire all would also empty L1, under the other blocks'
  // loads.
  LOWRANK_SM90(while (!mbarrier_try_wait_parity(sem_relaxed, scope_cluster, mbarrier, turn & 1)){});
  LOWRANK_SM90(fence_sync_restrict(sem_acquire, space_cluster, scope_cluster));
#else
  LOWRANK_SM90(while (!mbarrier_try_wait_parity(sem_acquire, scope_cluster, mbarrier, turn & 1)){});
#endif
}

// Writes 4, 8 or 16 bytes to that block of the cluster, at the place that `shared` has in this one.
template <int kBytes>
__device__ inline void st_async(uint32_t block, void* shared, const void* value,
                                uint64_t* mbarrier) {
#if __CUDA_ARCH__ >= 900
  uint32_t bits[kBytes / 4];
  memcpy(bits, value, kBytes);
  const auto remote = [&]<class T>(T* local) {
    uint32_t address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;"
        : "=r"(address)
        : "r"(shared_address(local)), "r"(block));
    return static_cast<T*>(__cvta_shared_to_generic(address));
  };
  if constexpr (kBytes == 4) {
    cuda::ptx::st_async(remote(static_cast<uint32_t*>(shared)), bits[0], remote(mbarrier));
  } else {
    cuda::ptx::st_async(remote(static_cast<uint32_t*>(shared)), bits, remote(mbarrier));
  }
#else
  __trap();
#endif
}
#undef LOWRANK_SM90

struct Tf32 {};

// sum (16 x 8) += a (16 x K) b (K x 8). K is 16 for half types and 8 for Tf32.
//
// Lane 4 q + i is lane i of quad q. For half types, each of its registers holds two neighbours:
//
//   a:   columns   2i, 2i+1   2i+8, 2i+9       b:   rows       2i, 2i+1   2i+8, 2i+9
//        row q       a.x         a.z                column q      b0          b1
//        row q+8     a.y         a.w
//                                              sum: columns       2i         2i+1
//                                                   row q       sum[0]      sum[1]
//                                                   row q+8     sum[2]      sum[3]
template <class T>
__device__ inline void mma(float (&sum)[4], uint4 a, uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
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
#endif
}

// mma's first operand, from 16 x 16 half-precision elements in shared memory. Lane i names the
// chunk of row i % 16 that begins at column i / 16 * 8.
__device__ inline uint4 ldmatrix(const void* shared) {
  uint4 bits;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w)
               : "r"(shared_address(shared))
               : "memory");
  return bits;
}

// Transposes the 8 x 8 half-precision elements that a warp holds in one register, in mma's layout.
__device__ inline uint32_t movmatrix(uint32_t bits) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(bits));
  return bits;
}

// How wgmma addresses shared memory: in chunks. The whole warp gives the same pointer.
__device__ inline uint32_t wgmma_address(const void* shared) {
  return __shfl_sync(0xffffffffU, shared_address(shared) / 16 & 0x3fff, 0);
}

// Describes a tile at that address, whose lines of 128 bytes are swizzled in groups of 8. A
// column-major tile is in panels of 64 lines.
__device__ inline uint64_t wgmma_descriptor(uint32_t address) {
  return uint64_t{1} << 62 | uint64_t{1024 / 16} << 32 | (address + (64 * 128 / 16 << 16));
}

// wgmma names each of its sums. These are so many operands from octet i of `sums` on, and their
// names.
#define LOWRANK_SUMS_4(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define LOWRANK_SUMS_16(i) \
  LOWRANK_SUMS_4(i), LOWRANK_SUMS_4(i + 1), LOWRANK_SUMS_4(i + 2), LOWRANK_SUMS_4(i + 3)
#define LOWRANK_SUMS_32(i) LOWRANK_SUMS_16(i), LOWRANK_SUMS_16(i + 4)
#define LOWRANK_SUMS_64(i) LOWRANK_SUMS_32(i), LOWRANK_SUMS_32(i + 8)
#define LOWRANK_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define LOWRANK_NAMES_32 \
  LOWRANK_NAMES_16       \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define LOWRANK_NAMES_64                                                             \
  LOWRANK_NAMES_32                                                                   \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"

// Starts sums (64 x 8 kOctets) += a (64 x K) b (K x 8 kOctets), for four warps that each hold 16
// rows of a and of the sums as mma does. b is at that address, K-major with a 128-byte swizzle.
// With kColumnMajor it has a line for each K instead, in panels of 64 lines. Without kAdds the
// product replaces the sums.
template <class T, bool kColumnMajor = false, bool kAdds = true, int kOctets>
__device__ inline void wgmma([[maybe_unused]] float (&sums)[kOctets][4], [[maybe_unused]] uint4 a,
                             [[maybe_unused]] uint32_t b) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define LOWRANK_WGMMA(shape, operands, ...)                                        \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" shape " " operands ";"          \
               : __VA_ARGS__                                                       \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(wgmma_descriptor(b)), \
                 "n"(int{kAdds}), "n"(int{kColumnMajor}))
#define LOWRANK_BY_TYPE(n, operands, turned, ...)                                  \
  if constexpr (std::is_same_v<T, Tf32>) {                                         \
    LOWRANK_WGMMA(n "k8.f32.tf32.tf32", operands ", 1, 1", __VA_ARGS__);           \
  } else if constexpr (std::is_same_v<T, __half>) {                                \
    LOWRANK_WGMMA(n "k16.f32.f16.f16", operands ", 1, 1, " turned, __VA_ARGS__);   \
  } else {                                                                         \
    LOWRANK_WGMMA(n "k16.f32.bf16.bf16", operands ", 1, 1, " turned, __VA_ARGS__); \
  }
  if constexpr (kOctets == 1) {
    LOWRANK_BY_TYPE("8", "{%0, %1, %2, %3}, {%4, %5, %6, %7}, %8, %9", "%10", LOWRANK_SUMS_4(0))
  } else if constexpr (kOctets == 4) {
    LOWRANK_BY_TYPE("32", "{" LOWRANK_NAMES_16 "}, {%16, %17, %18, %19}, %20, %21", "%22",
                    LOWRANK_SUMS_16(0))
  } else if constexpr (kOctets == 8) {
    LOWRANK_BY_TYPE("64", "{" LOWRANK_NAMES_32 "}, {%32, %33, %34, %35}, %36, %37", "%38",
                    LOWRANK_SUMS_32(0))
  } else {
    static_assert(kOctets == 16);
    LOWRANK_BY_TYPE("128", "{" LOWRANK_NAMES_64 "}, {%64, %65, %66, %67}, %68, %69", "%70",
                    LOWRANK_SUMS_64(0))
  }
#undef LOWRANK_BY_TYPE
#undef LOWRANK_WGMMA
#endif
}

// Or else the compiler may compute an operand between two wgmma, which then cannot overlap.
__device__ inline void finish_before_wgmma(uint4& a) {
  asm volatile("" : "+r"(a.x), "+r"(a.y), "+r"(a.z), "+r"(a.w));
}

// Without wgmma, the next three do nothing. This one lets it see what this thread has copied.
__device__ inline void fence_proxy_async() {
  if constexpr (kHasWgmma) cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
}

__device__ inline void wgmma_fence() {
  if constexpr (kHasWgmma) asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

// It calls meanwhile() before it waits, which must leave the operands alone.
template <int kOctets, class Meanwhile = Nothing>
__device__ inline void wgmma_commit_and_wait(float (&sums)[kOctets][4], Meanwhile meanwhile = {}) {
  if constexpr (kHasWgmma) {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    meanwhile();
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
    for (int i = 0; i < 4 * kOctets; ++i) asm volatile("" : "+f"(sums[i / 4][i % 4]));
  }
}

// The largest of a whole warp's values. It needs sm_80.
__device__ inline int warp_max([[maybe_unused]] int value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(0xffffffffU, value);
#else
  return 0;
#endif
}

__device__ inline float cvt_tf32(float value) {
  uint32_t bits = 0;
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#elif __CUDA_ARCH__ >= 800
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#endif
  return __uint_as_float(bits);
}

}  // namespace lowrank::ptx
