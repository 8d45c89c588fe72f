// Copies by the tensor memory accelerator of sm_90. One thread starts a copy, and an mbarrier
// counts its bytes.
#pragma once

#include <cuda.h>

#include "lowrank/arch/ptx.cuh"

namespace lowrank::tma {

// The kernels that use it also use wgmma, and are empty without that.
inline constexpr bool kAvailable = ptx::kHasWgmma;

// Or else the first copy would wait for the map's own bytes.
__device__ inline void prefetch(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// The box that begins at that row and column. The column begins a chunk.
__device__ inline void load(void* to, const CUtensorMap& map, int row, int col,
                            uint64_t* mbarrier) {
  using namespace cuda::ptx;
  if constexpr (kAvailable)
    cp_async_bulk_tensor(space_cluster, space_global, to, &map, {col, row}, mbarrier);
}

// Whole chunks.
__device__ inline void load_bytes(void* to, const void* from, uint32_t bytes, uint64_t* mbarrier) {
  using namespace cuda::ptx;
  if constexpr (kAvailable) cp_async_bulk(space_cluster, space_global, to, from, bytes, mbarrier);
}

// Until the mbarrier's phase of that parity is complete.
__device__ inline void wait(uint64_t* mbarrier, int parity) {
  if constexpr (kAvailable) {
    while (!cuda::ptx::mbarrier_try_wait_parity(mbarrier, parity)) {
    }
  }
}

}  // namespace lowrank::tma
