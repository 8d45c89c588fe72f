// Sums over a number of neighbouring threads that is known only at run time, as CUB's is not.
#pragma once

#include "lowrank/blocks/elements.cuh"

namespace lowrank {

// Over each run of so many lanes, a power of 2. A whole warp calls this.
LOWRANK_DEVICE float sum_over_lanes(float value, int lanes) {
#pragma unroll 1
  for (int bit = 1; bit < lanes; bit *= 2) value += __shfl_xor_sync(kWholeWarp, value, bit);
  return value;
}

// Likewise over warps. A whole block calls this, and gives it a float of shared memory for each.
LOWRANK_DEVICE float sum_over_warps(float value, int warps, float* by_warp, auto barrier) {
  value = sum_over_lanes(value, kWarpSize);
  if (warps == 1) return value;
  if (lane_id() == 0) by_warp[warp_id()] = value;
  barrier();
  return sum_over_lanes(by_warp[(warp_id() & -warps) + (lane_id() & (warps - 1))], warps);
}

}  // namespace lowrank
