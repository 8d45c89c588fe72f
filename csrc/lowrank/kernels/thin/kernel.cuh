#pragma once

#include "lowrank/kernels/thin/down.cuh"
#include "lowrank/kernels/thin/up.cuh"

namespace lowrank::thin {

template <class F, class X, int kRanks>
__global__ __launch_bounds__(kThreads,
                             1) void thin_kernel(const __grid_constant__ Params params,
                                                 const __grid_constant__ FactorTable table) {
  if (!ptx::kHasTensorCores) return;
  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();
  const Tiling& tiling = params.tiling;
  Tile& tile = Tile::get();
  if (thread_id() == 0) tile.dropout = DropoutMask(params.dropout);
  if (!find_tile(params, table)) return;
  if (LOWRANK_RARELY(tile.b.rank == 0)) return finish_without_product<F, X>(params, table.index);
  Pipeline<F, X, kRanks> pipeline(params);
  pipeline.start();
  if (thread_id() == kThreads - 1)
    tile.scale = scale_for<float>(params.epilogue, tile.pair, tile.a.rank, tile.a.scale).factor;
  // A block's arrival tells its cluster that its inbox is ready.
  if (tiling.cluster_log2 > 0) {
    if (thread_id() == 0) {
      ptx::mbarrier_init(mbarrier(0));
      ptx::mbarrier_init(mbarrier(1));
    }
    ptx::cluster_arrive_relaxed();
  }

  DownSums<F, X, kRanks, kBands> sums;
  pipeline.for_each_step([&](const char* stage, int col) { add_step(sums, params, stage, col); });
  __syncthreads();
  write_sums(sums, tiling);
  const WarpStrips own = strips_of_warp(tiling);
  StripLoader<F, kRanks> loader(tile.a, tile.rows);
  loader.load(own.top);
  add_up<F, kRanks>(params);
  store_strips<X>(tile, own, loader, SharedDown<kRanks>(tiling.t_offset), params.y, params.epilogue,
                  kHeaderBytes);
}

}  // namespace lowrank::thin
