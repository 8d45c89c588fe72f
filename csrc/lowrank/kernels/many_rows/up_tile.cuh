// What the two kernels for Y = A T have in common. They start early, and ask for their part of A
// before they wait for T.
#pragma once

#include "lowrank/blocks/down_projection.cuh"
#include "lowrank/kernels/many_rows/params.h"
#include "lowrank/kernels/many_rows/plan.h"

namespace lowrank::many_rows {

// A block's rows of one slice's A. blockIdx.x counts the splits of K, then the tiles of a slice's
// rows, and then the slices.
struct UpTile {
  FoundFactor a;  // From the first of those rows on.
  int rows;
  int first_row;  // In Y.
  int first_rank;

  LOWRANK_DEVICE UpTile(const GemmTiling& tiling, const FactorTable& table, int pair) {
    int slice = 0;
    int top = (ptx::opaque(static_cast<int>(blockIdx.x)) >> tiling.split_k_log2) * tiling.tile_rows;
    for (; top >= table.span[slice].rows; ++slice) {
      top -= round_up(table.span[slice].rows, tiling.tile_rows);
    }
    const FactorTable::Span& span = table.span[slice];
    a = find_factor(table, slice, pair, kUp);
    a.data += times(top, a.row_bytes);
    rows = min(tiling.tile_rows, span.rows - top);
    first_row = span.first_row + top;
    first_rank = span.first_rank;
  }
};

// So many of T's rows from `first` on, for a pair of that rank. The tile's blocks each take a part.
template <class F>
LOWRANK_DEVICE void save_down(const UpParams& params, const VectorTile& tile, int first, int rows,
                              int rank, int part, int parts) {
  const int fragments = ceil_div(rows, 4);
  ptx::griddepcontrol_wait();
#pragma unroll 1
  for (int item = part * kGemmThreads + fresh_thread_id(); item < tile.count * fragments;
       item += parts * kGemmThreads) {
    save_fragment<F>(params.t, params.saved, params.saved_rows, tile[item / fragments],
                     first + item % fragments * 4, first + rank);
  }
}

// It takes the up kernel's place where only T is wanted. blockIdx.x counts the slices, and then
// the parts of a tile.
template <class F, class X>
__global__ __launch_bounds__(kGemmThreads) void save_kernel(
    const __grid_constant__ UpParams params, const __grid_constant__ TileParams tiles,
    const __grid_constant__ FactorTable table) {
  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();
  for_each_vector_tile(tiles.vectors, table.index, tiles.sorted, [&](const VectorTile& tile) {
    const int slice = static_cast<int>(blockIdx.x) % table.slices;
    save_down<F>(params, tile, table.span[slice].first_rank, table.span[slice].padded_rank,
                 find_factor(table, slice, tile.pair, kDown).rank,
                 static_cast<int>(blockIdx.x) / table.slices,
                 static_cast<int>(gridDim.x) / table.slices);
  });
}

// Calls multiply(vectors, rows) for each tile of this block.
template <class F, class Multiply>
LOWRANK_DEVICE void for_each_up_tile(const UpParams& params, const TileParams& tiles,
                                     const FactorTable& table, Multiply multiply) {
  ptx::griddepcontrol_launch_dependents();
  for_each_vector_tile(tiles.vectors, table.index, tiles.sorted, [&](const VectorTile& tile) {
    multiply(tile, UpTile(params.tiling, table, tile.pair));
    if (LOWRANK_RARELY(params.saved.data != nullptr)) {
      save_down<F>(params, tile, 0, params.saved_rows, find_factor(table, 0, tile.pair, kUp).rank,
                   static_cast<int>(blockIdx.x), static_cast<int>(gridDim.x));
    }
  });
  // A block without a tile waits too, so that the kernel after this one waits for both.
  ptx::griddepcontrol_wait();
}

}  // namespace lowrank::many_rows
