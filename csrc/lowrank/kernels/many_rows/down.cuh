// The launches for T = B X.
#pragma once

#include "lowrank/blocks/down_projection.cuh"
#include "lowrank/kernels/many_rows/params.h"
#include "lowrank/kernels/many_rows/plan.h"

namespace lowrank::many_rows {

template <class F, class X, int kVectors, DownLoop kLoop>
__global__ __launch_bounds__(kGemmThreads,
                             ptx::kIsBlackwell && sizeof(F) == 4 && kLoop == DownLoop::kWithDropout
                                 ? 1
                                 : 2) void down_kernel(const __grid_constant__ DownParams params,
                                                       const __grid_constant__ TileParams tiles,
                                                       const __grid_constant__ FactorTable table) {
  if (!ptx::kHasTensorCores) return;
  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();
  for_each_vector_tile(tiles.vectors, table.index, tiles.sorted, [&](const VectorTile& tile) {
    project_down<F, X, WarpShape{kBand, kVectors}, kLoop>(params, table, tile, tile.turn);
  });
}

// Adds up the parts of T into the first, where every block of the up kernel would do so again.
__global__ __launch_bounds__(kGemmThreads) void sum_kernel(const __grid_constant__ DownResult t) {
  const int64_t first = (int64_t{blockIdx.x} * kGemmThreads + thread_id()) * 4;
  ptx::griddepcontrol_launch_dependents();
  ptx::griddepcontrol_wait();
  if (first < t.partial_stride)
    *reinterpret_cast<uint4*>(t.data + first) = sum_partials<16>(t, t.data + first);
}

}  // namespace lowrank::many_rows
