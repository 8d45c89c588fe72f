// The instructions that only this kernel uses. They need sm_90a.
#pragma once

#include "lowrank/arch/tma.cuh"

namespace lowrank::base_gemm::sm90 {

using namespace cuda::ptx;

// On that block's copy of an mbarrier. libcu++ has this only with a release at the cluster's scope,
// which is a fence that a stage's reader does not need.
__device__ inline void arrive(uint64_t* mbarrier, int block) {
  asm volatile(
      "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
      " mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(ptx::shared_address(mbarrier)),
      "r"(block)
      : "memory");
}

__device__ inline void load_for_both(void* to, const CUtensorMap& map, int row, int col,
                                     uint64_t* mbarrier) {
  cp_async_bulk_tensor(space_cluster, space_global, to, &map, {col, row}, mbarrier, uint16_t{0b11});
}

__device__ inline void store(const CUtensorMap& map, int row, int col, const void* from) {
  cp_async_bulk_tensor(space_global, space_shared, &map, {col, row}, from);
  cp_async_bulk_commit_group();
}

// Stores 16 x 16 half-precision elements from mma's layout. Each lane names half of a row.
__device__ inline void stmatrix(void* to, const uint32_t (&pairs)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   ptx::shared_address(to)),
               "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}

#define LOWRANK_SUM_NAMES                                                                      \
  LOWRANK_NAMES_64                                                                             \
  ", "                                                                                         \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, "           \
  "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, "           \
  "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, "     \
  "%111, "                                                                                     \
  "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, " \
  "%127"
#define LOWRANK_WGMMA(kind)                                                               \
  asm volatile("wgmma.mma_async.sync.aligned.m64n256k16.f32." kind " {" LOWRANK_SUM_NAMES \
               "}, %128, %129, 1, 1, 1, 0, %130;"                                         \
               : LOWRANK_SUMS_64(0), LOWRANK_SUMS_64(16)                                  \
               : "l"(ptx::wgmma_descriptor(a)), "l"(ptx::wgmma_descriptor(b)),            \
                 "n"(kColumnMajor ? 1 : 0))

// Starts sums (64 x 256) += a (64 x 16) b^T (16 x 256), both in shared memory.
template <class T, bool kColumnMajor>
__device__ inline void wgmma(float (&sums)[32][4], uint32_t a, uint32_t b) {
  if constexpr (std::is_same_v<T, __half>) {
    LOWRANK_WGMMA("f16.f16");
  } else {
    LOWRANK_WGMMA("bf16.bf16");
  }
}

#undef LOWRANK_WGMMA
#undef LOWRANK_SUM_NAMES

}  // namespace lowrank::base_gemm::sm90
