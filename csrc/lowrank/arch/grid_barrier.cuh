// The barrier of a cooperative launch, in two halves.
#pragma once

#include <cooperative_groups.h>

namespace lowrank {

using GridToken = cooperative_groups::grid_group::arrival_token;

__device__ inline GridToken grid_arrive() {
  return cooperative_groups::this_grid().barrier_arrive();
}

__device__ inline void grid_wait(GridToken token) {
  cooperative_groups::this_grid().barrier_wait(static_cast<GridToken&&>(token));
}

}  // namespace lowrank
