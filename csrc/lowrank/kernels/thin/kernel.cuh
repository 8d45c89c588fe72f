#pragma once

#include "lowrank/kernels/thin/down.cuh"
#include "lowrank/kernels/thin/up.cuh"

namespace lowrank::thin {

// Leaves T in shared memory. A block's arrival tells its cluster that its inbox is ready.
template <class F, class X, int kRanks>
LOWRANK_DEVICE void project_down(const Params& params, Pipeline<F, X, kRanks>& pipeline) {
  const Tiling& tiling = params.tiling;
  const bool in_cluster = tiling.cluster_log2 > 0;
  if (in_cluster && thread_id() == 0) {
    ptx::mbarrier_init(mbarrier(0));
    ptx::mbarrier_init(mbarrier(1));
  }
  if (in_cluster && tiling.loads_ahead) ptx::cluster_arrive_relaxed();
  DownSums<F, X, kRanks, kBands> sums;
  pipeline.template for_each_step<kDown>(
      [&](char* stage, int col) { add_step(sums, params, stage, col); });
  if (!tiling.loads_ahead) {
    __syncthreads();
    if (in_cluster) ptx::cluster_arrive_shared();
  }
  write_sums(sums, tiling);
  add_up<F, kRanks>(params);
}

template <class F, class X, int kRanks>
__global__ __launch_bounds__(kThreads,
                             1) void thin_kernel(const __grid_constant__ Params params,
                                                 const __grid_constant__ FactorTable table) {
  if (!ptx::kHasTensorCores) return;
  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();
  if (!find_tile(params, table)) return;
  Tile& tile = Tile::get();
  if (LOWRANK_RARELY(tile.b.rank == 0)) return finish_without_product<F, X>(params, table.index);
  Pipeline<F, X, kRanks> pipeline(params);
  pipeline.template start<kDown>();
  if (thread_id() == kThreads - 1)
    tile.scale = scale_for<float>(params.epilogue, tile.pair, tile.a.rank, tile.a.scale).factor;
  if (thread_id() == 0) tile.dropout = DropoutMask(params.dropout);
  project_down(params, pipeline);

  const UpSteps<F, X, kRanks> up(params.tiling);
  if (!params.tiling.loads_ahead) {
    __syncthreads();
    pipeline.template start<kUp>();
  }
  pipeline.template for_each_step<kUp>(
      [&](const char* stage, int row) { up.store(params, stage, row); });
}

}  // namespace lowrank::thin
