// T = B X on the tensor cores, for every slice and pair, into a float32 workspace.
#pragma once

#include "lowrank/blocks/direct_mainloop.cuh"
#include "lowrank/blocks/down_params.h"
#include "lowrank/blocks/dropout.cuh"
#include "lowrank/blocks/staged_mainloop.cuh"
#include "lowrank/blocks/vector_tiles.cuh"

namespace lowrank {

// blockIdx.x counts the splits of K, then the tiles of a slice's ranks, and then the slices. A grid
// with too few of those tiles makes several passes.
struct RankTile {
  int slice;
  int top;

  LOWRANK_DEVICE RankTile(const DownParams& params, const FactorTable& table, int pass) {
    const int number = ptx::opaque(static_cast<int>(blockIdx.x)) >> params.tiling.split_k_log2;
    slice = table.slices == 1 ? 0 : number / params.rank_tiles;
    top = (number + (pass - slice) * params.rank_tiles) * params.tiling.tile_rows;
  }
};

enum class DownLoop : uint8_t { kDirect, kStaged, kWithDropout };

// The block has done `turn` tiles of T before. That and `pass` are best kept in shared memory.
template <class F, class X, WarpShape kWarp, DownLoop kLoop = DownLoop::kDirect>
LOWRANK_DEVICE void project_down(const DownParams& params, const FactorTable& table,
                                 const VectorTile& tile, const int& turn, const int& pass = 0) {
  const GemmTiling& tiling = params.tiling;
  const auto [slice, top] = RankTile(params, table, pass);
  const FoundFactor b = find_factor(table, slice, tile.pair, kDown);
  const int rows = min(tiling.tile_rows, b.rank - top);
  if (rows <= 0) return;
  open_cluster(tiling, turn);
  const ColumnSplit split(tiling, params.cols);
  TileGemm<F, X, kWarp> gemm(tiling, rows, tile.count);
  const char* factor = b.data + times(top, b.row_bytes) + times(split.first, b.col_bytes);
  const char* x =
      params.x + times(tile.first, params.vector_bytes) + times(split.first, params.col_bytes);
  const AnyLoader<F> factor_loader{{factor, b.row_bytes}, b.col_bytes};
  const AnyLoader<X> x_loader{{x, params.vector_bytes, tile.listed()}, params.col_bytes};
  if constexpr (kLoop == DownLoop::kStaged) {
    run_staged(gemm, split.count, factor_loader, x_loader, [] {});
  } else if constexpr (kLoop == DownLoop::kWithDropout) {
    const DroppingLoader<X> dropping{x_loader, params.x, DropoutMask(params.dropout)};
    run_direct<6>(gemm, split.count, factor_loader, dropping);
  } else {
    run_direct<12>(gemm, split.count, factor_loader, x_loader);
  }
  const TileTotals totals = gemm.totals(turn);

  // Zeros pad the rank, so that a reader may take whole fragments.
  const OutputMap<kRankMultiple> map(totals.rows);
  if (map.count <= 0) return;
  // It is found again, or it would hold registers all through the mainloop.
  const RankTile again(params, table, pass);
  const int partial = block_in(tiling.split_k_log2) >> tiling.cluster_log2;
  const int64_t first = times(partial, params.t.partial_stride) +
                        table.span[again.slice].first_rank + again.top + totals.first_row + map.row;
#pragma unroll 1
  for (int slot = map.first_slot; slot < tile.count; slot += map.slot_step) {
    auto sums = totals.template at<kRankMultiple>(slot, map.row);
#pragma unroll
    for (int i = 0; i < kRankMultiple; ++i) {
      if constexpr (kLoop == DownLoop::kWithDropout) sums.values[i] *= params.dropout.scale;
      if (i >= map.count) sums.values[i] = 0;
    }
    const int64_t at = first + times(tile[slot], params.t.pitch);
    if (!std::is_same_v<F, BFloat16> || params.t.data != nullptr)
      *reinterpret_cast<decltype(sums)*>(params.t.data + at) = sums;
    if (std::is_same_v<F, BFloat16> && LOWRANK_RARELY(params.t.rounded != nullptr)) {
      using Rounded = Fragment<BFloat16, kRankMultiple>;
      static_cast<Rounded*>(params.t.rounded)[at / kRankMultiple] = Rounded::of(sums.values);
    }
  }
}

// Four neighbouring ranks of T from each of those places on, summed over the parts that
// project_down() left. The loads of kAtOnce parts are in flight together.
template <int kAtOnce, int kCount>
LOWRANK_DEVICE void sum_partials(const DownResult& t, const float* const (&from)[kCount],
                                 uint4 (&sums)[kCount]) {
  float total[kCount][4] = {};
#pragma unroll 1
  for (int first = 0; first < t.partials; first += kAtOnce) {
    uint4 loaded[kAtOnce * kCount] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce * kCount; ++i) {
      const int part = first + i / kCount;
      if (part < t.partials) {
        loaded[i] = ptx::ld_cached(from[i % kCount] + times(part, t.partial_stride));
      }
    }
#pragma unroll
    for (int i = 0; i < kAtOnce * kCount; ++i) add_chunk(total[i % kCount], loaded[i]);
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) sums[i] = pack(total[i]);
}

template <int kAtOnce = 4>
LOWRANK_DEVICE uint4 sum_partials(const DownResult& t, const float* from) {
  uint4 sum[1];
  sum_partials<kAtOnce>(t, {from}, sum);
  return sum[0];
}

// Copies four ranks of a vector's T out for the backward pass, with zeros past the pair's rank.
template <class F>
LOWRANK_DEVICE void save_fragment(const DownResult& t, const Matrix& saved, int saved_rows,
                                  int vector, int row, int rank) {
  float values[4] = {};
  if (row < rank) unpack<float>(sum_partials(t, t.data + times(vector, t.pitch) + row), values);
  store_fragment<4>(static_cast<Saved<F>*>(saved.data) + BatchCoord{}.offset(saved, row, vector),
                    saved.row_stride, saved_rows - row, values);
}

}  // namespace lowrank
