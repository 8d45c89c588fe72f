// Y = A T for a large rank, where A's bytes are what counts.
#pragma once

#include "lowrank/kernels/many_rows/up_tile.cuh"

namespace lowrank::many_rows {

template <class Y, int kCount>
LOWRANK_DEVICE void store_totals(const UpParams& params, const IndexParams& index,
                                 const VectorTile& tile, const TileTotals& totals, int top,
                                 Scale<float> scale) {
  const OutputMap<kCount> map(totals.rows);
  if (map.count <= 0) return;
  const int row = top + totals.first_row + map.row;
  const FragmentTerms<Y, kCount> terms(params.epilogue, row);
  Y* to = static_cast<Y*>(params.y.data) + times(row, params.y.row_stride);
  // The loads of `add` for so many vectors are in flight together.
  constexpr int kAtOnce = kCount > 1 ? 4 : 1;
#pragma unroll 1
  for (int first = map.first_slot; first < tile.count; first += kAtOnce * map.slot_step) {
    typename FragmentTerms<Y, kCount>::Loaded loaded[kAtOnce] = {};
#pragma unroll
    for (int i = 0, slot = first; i < kAtOnce; ++i, slot += map.slot_step) {
      if (slot < tile.count) loaded[i] = terms.load(tile[slot]);
    }
#pragma unroll
    for (int i = 0, slot = first; i < kAtOnce && slot < tile.count; ++i, slot += map.slot_step) {
      const int vector = tile[slot];
      auto sums = totals.template at<kCount>(slot, map.row);
      terms.apply(scale_in_tile<float>(scale, index, tile, vector), loaded[i], sums.values);
      *reinterpret_cast<Fragment<Y, kCount>*>(to + times(vector, params.y.col_stride)) =
          Fragment<Y, kCount>::of(sums.values);
    }
  }
}

template <class F, class Y, int kVectors, bool kStaged>
__global__ __launch_bounds__(kGemmThreads, 2) void large_rank_up_kernel(
    const __grid_constant__ UpParams params, const __grid_constant__ TileParams tiles,
    const __grid_constant__ FactorTable table) {
  if (!ptx::kHasTensorCores) return;
  const GemmTiling& tiling = params.tiling;
  for_each_up_tile<F>(params, tiles, table, [&](const VectorTile& tile, const UpTile& up) {
    const ColumnSplit split(tiling, up.a.rank);
    const AnyLoader<F> factor{{up.a.data + times(split.first, up.a.col_bytes), up.a.row_bytes},
                              up.a.col_bytes};

    open_cluster(tiling, tile.turn);
    if (const Matrix& add = params.epilogue.add; kStaged && add.data != nullptr &&
                                                 params.whole_chunks && thread_id() < tile.count &&
                                                 block_in(tiling.split_k_log2) == 0) {
      ptx::prefetch_bulk_l2(
          static_cast<const Y*>(add.data) + times(tile[thread_id()], add.col_stride) + up.first_row,
          up.rows * sizeof(Y));
    }

    using X = std::conditional_t<kStaged, BFloat16, float>;
    TileGemm<F, X, WarpShape{kBand, kVectors}> gemm(tiling, up.rows, tile.count);
    const X* first = static_cast<const X*>(kStaged ? params.t.rounded : params.t.data) +
                     times(tile.first, params.t.pitch) + up.first_rank + split.first;
    const AlignedLoader<X, Source::kL1> t{reinterpret_cast<const char*>(first),
                                          params.t.pitch * int64_t{sizeof(X)}, tile.listed()};
    if constexpr (kStaged) {
      run_staged<true>(gemm, split.count, factor, t, [] { ptx::griddepcontrol_wait(); });
    } else {
      ptx::griddepcontrol_wait();
      run_direct<12>(gemm, split.count, factor, t);
    }
    const TileTotals totals = gemm.totals(tile.turn);

    // It is found again, or it would hold registers all through the mainloop.
    const UpTile again(tiling, table, ptx::opaque(tile.pair));
    const auto scale = scale_for<float>(params.epilogue, tile.pair, again.a.rank, again.a.scale);
    if (params.whole_chunks) {
      store_totals<Y, kPerChunk<Y>>(params, table.index, tile, totals, again.first_row, scale);
    } else {
      store_totals<Y, 1>(params, table.index, tile, totals, again.first_row, scale);
    }
  });
}

}  // namespace lowrank::many_rows
