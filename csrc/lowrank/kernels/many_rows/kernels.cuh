// The two launches. The second starts early, and loads its tile of A before it waits for T.
#pragma once

#include "lowrank/device/down_projection.cuh"
#include "lowrank/kernels/many_rows/params.h"

namespace lowrank::many_rows {

inline constexpr int kScaleOffset = 8;  // Between the mbarrier and the SearchState.

template <class F, class X, int kOctets>
__global__ __launch_bounds__(kGemmThreads,
                             2) void down_kernel(const __grid_constant__ DownParams params,
                                                 const __grid_constant__ TileParams tiles,
                                                 const __grid_constant__ FactorTable table) {
  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();
  for_each_vector_tile(tiles.vectors, table.index, tiles.sorted, [&](const VectorTile& tile) {
    project_down<F, X, kOctets>(params, table, tile);
  });
}

// Brings T to shared memory, and adds up its parts on the way if it has several.
struct DownResultLoader {
  TileLoader<float> first_part;
  const DownResult& t;

  LOWRANK_DEVICE void load(char* stage, const StageLayout<float>& layout, int first_col) const {
    if (t.partials == 1) return first_part.load_aligned(stage, layout, first_col);
    const auto share = first_part.share_of(layout, first_col);
#pragma unroll 1
    for (int row = share.row; row < first_part.rows; row += share.step) {
      const float* from = reinterpret_cast<const float*>(first_part.row_at(row)) + share.col;
      *reinterpret_cast<uint4*>(stage + layout.offset(row, share.chunk)) =
          share.count > 0 ? sum_partials(t, from) : uint4{};
    }
  }
};

// Copies T out for the backward pass, with zeros past the rank.
template <class F>
LOWRANK_DEVICE void save_down(const UpParams& params, const VectorTile& tile, int rank) {
  const int fragments = ceil_div(params.saved_rows, 4);
#pragma unroll 1
  for (int item = fresh_thread_id(); item < tile.count * fragments; item += kGemmThreads) {
    const int vector = tile[item / fragments];
    const int row = item % fragments * 4;
    float values[4] = {};
    if (row < rank)
      unpack<float>(sum_partials(params.t, params.t.data + times(vector, params.t.pitch) + row),
                    values);
    store_fragment<4>(
        static_cast<Saved<F>*>(params.saved.data) + BatchCoord{}.offset(params.saved, row, vector),
        params.saved.row_stride, params.saved_rows - row, values);
  }
}

template <class Y, int kCount>
LOWRANK_DEVICE void store_tile(const UpParams& params, const IndexParams& index,
                               const VectorTile& tile, const TileTotals& totals, int top,
                               Scale<float> scale) {
  constexpr int kAtOnce = 4;
  const OutputMap<kCount> map(totals.rows);
  if (map.count <= 0) return;
  const int row = top + totals.first_row + map.row;
  const FragmentTerms<Y, kCount> terms(params.epilogue, row);
  Y* to = static_cast<Y*>(params.y.data) + times(row, params.y.row_stride);
#pragma unroll 1
  for (int first = map.first_slot; first < tile.count; first += kAtOnce * map.slot_step) {
    int vectors[kAtOnce];
    typename FragmentTerms<Y, kCount>::Loaded loaded[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * map.slot_step >= tile.count) break;
      vectors[i] = tile[first + i * map.slot_step];
      loaded[i] = terms.load(vectors[i]);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * map.slot_step >= tile.count) break;
      auto sums = totals.template at<kCount>(first + i * map.slot_step, map.row);
      terms.apply(scale_in_tile<float>(scale, index, tile, vectors[i]), loaded[i], sums.values);
      *reinterpret_cast<Fragment<Y, kCount>*>(to + times(vectors[i], params.y.col_stride)) =
          Fragment<Y, kCount>::of(sums.values);
    }
  }
}

// Asks L2 for the tile's part of `add`, which is read only after the product.
template <class Y>
LOWRANK_DEVICE void prefetch_add(const Matrix& add, const VectorTile& tile, int top, int rows) {
  constexpr int kLineRows = kCacheLineBytes / sizeof(Y);
  const int slot = fresh_thread_id() / 4;
  const int row = thread_id() % 4 * kLineRows;
  if (add.data == nullptr || add.row_stride != 1 || slot >= tile.count || row >= rows) return;
  ptx::prefetch_l2(static_cast<const Y*>(add.data) + times(tile[slot], add.col_stride) + top + row);
}

// blockIdx.x counts the splits of K, then the tiles of a slice's rows, and then the slices.
template <class F, class Y, int kOctets>
__global__ __launch_bounds__(kGemmThreads,
                             2) void up_kernel(const __grid_constant__ UpParams params,
                                               const __grid_constant__ TileParams tiles,
                                               const __grid_constant__ FactorTable table) {
  const GemmTiling& tiling = params.tiling;
  ptx::griddepcontrol_launch_dependents();
  for_each_vector_tile(tiles.vectors, table.index, tiles.sorted, [&](const VectorTile& tile) {
    int slice = 0;
    int top = (ptx::opaque(static_cast<int>(blockIdx.x)) >> tiling.split_k_log2) * tiling.tile_rows;
    for (; top >= table.span[slice].rows; ++slice)
      top -= round_up(table.span[slice].rows, tiling.tile_rows);
    const FactorTable::Span& span = table.span[slice];
    const int rows = min(tiling.tile_rows, span.rows - top);
    const FoundFactor a = find_factor(table, slice, tile.pair, kUp);
    const ColumnSplit split(tiling, a.rank);
    const TileLoader<F> factor{a.data + times(top, a.row_bytes) + times(split.first, a.col_bytes),
                               a.row_bytes, a.col_bytes, rows, split.count};
    // It waits in shared memory, where it takes no register from the mainloop.
    auto& scale = *shared_at<Scale<float>>(kScaleOffset);
    if (thread_id() == 0) scale = scale_for<float>(params.epilogue, tile.pair, a.rank, a.scale);
    open_cluster(tiling);
    TileGemm<F, float, kOctets> gemm(tiling, rows, tile.count, split.count);
    // Other loads go through L1, which is safe only after the wait.
    if (factor.is_aligned()) gemm.preload(AlignedLoader<F>{factor});
    prefetch_add<Y>(params.epilogue.add, tile, span.first_row + top, rows);
    ptx::griddepcontrol_wait();
    const float* t =
        params.t.data + times(tile.first, params.t.pitch) + span.first_rank + split.first;
    gemm.run(factor,
             DownResultLoader{{reinterpret_cast<const char*>(t), params.t.pitch * int64_t{4}, 4,
                               tile.count, split.count, tile.listed},
                              params.t});
    const TileTotals totals = gemm.totals();
    if (params.whole_chunks) {
      store_tile<Y, kPerChunk<Y>>(params, table.index, tile, totals, span.first_row + top, scale);
    } else {
      store_tile<Y, 1>(params, table.index, tile, totals, span.first_row + top, scale);
    }
    if (LOWRANK_RARELY(params.saved.data != nullptr && blockIdx.x == 0))
      save_down<F>(params, tile, a.rank);
  });
  // A block without a tile waits too, so that the kernel after this one waits for both.
  ptx::griddepcontrol_wait();
}

}  // namespace lowrank::many_rows
