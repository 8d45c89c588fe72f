// The instructions that only a large GEMM uses. They need sm_90a, and do nothing without it.
#pragma once

#include "lowrank/arch/tma.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define LOWRANK_SM90A(...) __VA_ARGS__
#else
#define LOWRANK_SM90A(...)
#endif

namespace lowrank::sm90 {

using namespace cuda::ptx;

// Where a box begins in a stack of matrices. It may lie outside, even before the start.
struct Corner {
  int row;
  int col;
  int matrix = 0;
};

__device__ inline void load(void* to, const CUtensorMap& map, Corner at, uint64_t* mbarrier) {
  LOWRANK_SM90A(cp_async_bulk_tensor(space_cluster, space_global, to, &map,
                                     {at.col, at.row, at.matrix}, mbarrier));
}

// To the same place in both blocks of a cluster, each of which counts the bytes.
__device__ inline void load_for_both(void* to, const CUtensorMap& map, Corner at,
                                     uint64_t* mbarrier) {
  LOWRANK_SM90A(cp_async_bulk_tensor(space_cluster, space_global, to, &map,
                                     {at.col, at.row, at.matrix}, mbarrier, uint16_t{0b11}));
}

__device__ inline void store(const CUtensorMap& map, Corner at, const void* from) {
  LOWRANK_SM90A(
      cp_async_bulk_tensor(space_global, space_shared, &map, {at.col, at.row, at.matrix}, from);
      cp_async_bulk_commit_group());
}

// Until all but so many of this thread's stores have read their shared memory.
template <int kPending>
__device__ inline void wait_for_stores() {
  LOWRANK_SM90A(cp_async_bulk_wait_group_read(n32_t<kPending>{}));
}

// Each of its phases ends with so many arrivals.
__device__ inline void init_counter(uint64_t* mbarrier, int arrivals) {
  LOWRANK_SM90A(mbarrier_init(mbarrier, arrivals));
}

__device__ inline void arrive(uint64_t* mbarrier, uint32_t times) {
  LOWRANK_SM90A(mbarrier_arrive(mbarrier, times));
}

// On that block's copy of an mbarrier. libcu++ has this only with a release at the cluster's scope,
// which is a fence that a stage's reader does not need.
__device__ inline void arrive_in(int block, uint64_t* mbarrier) {
  LOWRANK_SM90A(asm volatile(
      "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
      " mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(ptx::shared_address(mbarrier)),
      "r"(block) : "memory"));
}

// A named barrier that returns whether any of its threads has voted.
__device__ inline bool barrier_any(int barrier, int threads, bool vote) {
  int any = vote ? 1 : 0;
  LOWRANK_SM90A(
      asm volatile("{ .reg .pred p; setp.ne.s32 p, %0, 0; bar.red.or.pred p, %1, %2, p;"
                   " selp.s32 %0, 1, 0, p; }" : "+r"(any) : "r"(barrier),
                   "r"(threads) : "memory"));
  return any != 0;
}

__device__ inline uint32_t warp_or(uint32_t bits) {
  LOWRANK_SM90A(bits = __reduce_or_sync(0xffffffffU, bits));
  return bits;
}

// A group of four warps gives registers to the block, or waits to take them from it.
template <int kRegisters>
__device__ inline void lower_registers_to() {
  LOWRANK_SM90A(asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters)));
}

template <int kRegisters>
__device__ inline void raise_registers_to() {
  LOWRANK_SM90A(asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters)));
}

// Stores 16 x 16 half-precision elements from mma's layout. Each lane names half of a row.
__device__ inline void stmatrix(void* to, const uint32_t (&pairs)[4]) {
  LOWRANK_SM90A(
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       ptx::shared_address(to)),
                   "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]) : "memory"));
}

// Or else the compiler may clear the sums between two wgmma, and then runs none of them together.
template <int kOctets>
__device__ inline void finish_before_wgmma(float (&sums)[kOctets][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kOctets; ++i) asm volatile("" : "+f"(sums[i / 4][i % 4]));
}

// Ends a group of wgmma, and waits for the groups before it.
__device__ inline void wgmma_commit_and_wait_for_earlier() {
  LOWRANK_SM90A(
      asm volatile("wgmma.commit_group.sync.aligned;"
                   " wgmma.wait_group.sync.aligned 1;" :: : "memory"));
}

template <int kOctets>
__device__ inline void wgmma_wait(float (&sums)[kOctets][4]) {
  LOWRANK_SM90A(asm volatile("wgmma.wait_group.sync.aligned 0;" :: : "memory"));
  finish_before_wgmma(sums);
}

#define LOWRANK_TEN(tens)                                                                   \
  ", %" #tens "0, %" #tens "1, %" #tens "2, %" #tens "3, %" #tens "4, %" #tens "5, %" #tens \
  "6, %" #tens "7, %" #tens "8, %" #tens "9"
#define LOWRANK_NAMES_48 \
  LOWRANK_NAMES_32       \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define LOWRANK_NAMES_80 LOWRANK_NAMES_64 ", %64, %65, %66, %67, %68, %69" LOWRANK_TEN(7)
#define LOWRANK_NAMES_96 LOWRANK_NAMES_80 LOWRANK_TEN(8) ", %90, %91, %92, %93, %94, %95"
#define LOWRANK_NAMES_112 LOWRANK_NAMES_96 ", %96, %97, %98, %99" LOWRANK_TEN(10) ", %110, %111"
#define LOWRANK_NAMES_128                                                                  \
  LOWRANK_NAMES_112                                                                        \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, " \
  "%126, %127"
#define LOWRANK_WGMMA(cols, kind, count, a_b, turned, ...)                      \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #cols "k16.f32." kind        \
               " {" LOWRANK_NAMES_##count "}, " a_b ", 1, 1, 1, 0, " turned ";" \
               : __VA_ARGS__                                                    \
               : "l"(ptx::wgmma_descriptor(a)), "l"(ptx::wgmma_descriptor(b)),  \
                 "n"(int{kColumnMajor}))
#define LOWRANK_WIDTH(cols, ...)                                      \
  if constexpr (8 * kOctets == (cols) && std::is_same_v<T, __half>) { \
    LOWRANK_SM90A(LOWRANK_WGMMA(cols, "f16.f16", __VA_ARGS__));       \
  } else if constexpr (8 * kOctets == (cols)) {                       \
    LOWRANK_SM90A(LOWRANK_WGMMA(cols, "bf16.bf16", __VA_ARGS__));     \
  }

// As ptx::wgmma(), but the first operand is in shared memory too.
template <class T, bool kColumnMajor, int kOctets>
__device__ inline void wgmma(float (&sums)[kOctets][4], uint32_t a, uint32_t b) {
  static_assert(kOctets % 4 == 0 && kOctets <= 32);
  LOWRANK_WIDTH(32, 16, "%16, %17", "%18", LOWRANK_SUMS_16(0))
  LOWRANK_WIDTH(64, 32, "%32, %33", "%34", LOWRANK_SUMS_32(0))
  LOWRANK_WIDTH(96, 48, "%48, %49", "%50", LOWRANK_SUMS_32(0), LOWRANK_SUMS_16(8))
  LOWRANK_WIDTH(128, 64, "%64, %65", "%66", LOWRANK_SUMS_64(0))
  LOWRANK_WIDTH(160, 80, "%80, %81", "%82", LOWRANK_SUMS_64(0), LOWRANK_SUMS_16(16))
  LOWRANK_WIDTH(192, 96, "%96, %97", "%98", LOWRANK_SUMS_64(0), LOWRANK_SUMS_32(16))
  LOWRANK_WIDTH(224, 112, "%112, %113", "%114", LOWRANK_SUMS_64(0), LOWRANK_SUMS_32(16),
                LOWRANK_SUMS_16(24))
  LOWRANK_WIDTH(256, 128, "%128, %129", "%130", LOWRANK_SUMS_64(0), LOWRANK_SUMS_64(16))
}

#undef LOWRANK_WIDTH
#undef LOWRANK_WGMMA

}  // namespace lowrank::sm90
