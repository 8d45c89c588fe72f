// How the warps of a cluster share Y.
#pragma once

#include "lowrank/blocks/small_rank_up.cuh"
#include "lowrank/kernels/thin/strips.cuh"
#include "lowrank/kernels/thin/tile.cuh"

namespace lowrank::thin {

// Two neighbouring warps write a cache line of each vector, and the blocks take turns at those.
LOWRANK_DEVICE WarpStrips strips_of_warp(const Tiling& tiling) {
  const int warp = fresh_thread_id() / kWarpSize;
  const int number = ((warp / 2 << tiling.cluster_log2) + block_in_cluster(tiling)) * 2 + warp % 2;
  return {.top = (number & ((1 << tiling.row_warps_log2) - 1)) * kStripRows,
          .row_step = kStripRows << tiling.row_warps_log2,
          .first_slot = (number >> tiling.row_warps_log2) * kBand,
          .slot_step = kBand * kWarps << tiling.cluster_log2 >> tiling.row_warps_log2};
}

// For a tile whose vectors have no pair, or one of rank 0. The warps of the cluster share them.
template <class F, class Y>
LOWRANK_DEVICE void finish_without_product(const Params& params, const IndexParams& index) {
  const Tile& tile = Tile::get();
#pragma unroll 1
  for (int slot = block_in_cluster(params.tiling) * kWarps + warp_id(); slot < tile.count;
       slot += kWarps << params.tiling.cluster_log2) {
    store_without_product<Y>(params.epilogue, index, params.y, tile.vectors[slot], tile.first_row,
                             tile.rows);
    save_ranks<F>(params.saved, min(params.saved_rows, tile.end_rank), tile.vectors[slot],
                  tile.first_rank + lane_id() * kLaneRanks, 0, {});
  }
}

}  // namespace lowrank::thin
