// Y = A T, one step at a time.
#pragma once

#include "lowrank/kernels/thin/pipeline.cuh"

namespace lowrank::thin {

template <class F, class Y, int kRanks>
class UpSteps {
 public:
  LOWRANK_DEVICE explicit UpSteps(const Tiling& tiling)
      : product_([&, place = WarpPlace(tiling)](int octet) {
          const int slot = min(place.slot + 8 * octet, Tile::get().count - 1);
          return shared_at<uint4>(tiling.sums_offset) + slot * (sums_pitch(kRanks) / 4) +
                 place.lane % 4;
        }) {}

  // For the step that begins at that row of the slice.
  LOWRANK_DEVICE void store(const Params& params, const char* stage, int top) const {
    const Tile& tile = Tile::get();
    WarpPlace(params.tiling)
        .for_each_strip(params.tiling, min(kCols, tile.rows - top), [&](int strip, auto bands) {
          Results results[2 * bands];
          finish<0>(params, stage, top, strip, results);
          if constexpr (kCount < kLaneCols) finish<kCount>(params, stage, top, strip, results);
          const WarpPlace place(params.tiling);
          const int row = top + strip + place.col;
          char* to = static_cast<char*>(params.y.data) + times(tile.first_row + row, sizeof(Y));
          const int left = row < tile.rows ? tile.count - place.slot : 0;
          int64_t starts[2 * bands];
#pragma unroll
          for (int i = 0; i < 2 * bands; ++i) starts[i] = tile.y_starts[place.slot + 8 * i];
#pragma unroll
          for (int i = 0; i < 2 * bands; ++i) {
            if (8 * i < left) *reinterpret_cast<Results*>(to + starts[i]) = results[i];
          }
        });
  }

 private:
  static constexpr int kCols = Pipeline<F, Y, kRanks>::kCols;
  // At the largest rank, T leaves registers for only half of a lane's results at a time.
  static constexpr int kCount = kRanks == kMaxSmallRank ? kLaneCols / 2 : kLaneCols;
  using Results = Fragment<uint32_t, kLaneCols / 2>;

  // kCount of a lane's results from kFirst on, for each of its vectors.
  template <int kFirst, int kOctets>
  LOWRANK_DEVICE void finish(const Params& params, const char* stage, int top, int strip,
                             Results (&results)[kOctets]) const {
    using A = StagedA<F, kRanks>;
    using Added = StagedLines<Y, kCols>;
    const Tile& tile = Tile::get();
    const WarpPlace place(params.tiling);
    float values[kOctets][kCount];
    product_.template multiply<kFirst>(stage + params.tiling.factor_offset + strip * A::kRowBytes,
                                       A::lane_offset(place.lane), values);
    const Scale<float> scale{tile.scale};
    if (params.epilogue.has_terms) {
      const int own = strip + place.col + kFirst;
      const FragmentTerms<Y, kCount> terms(
          params.epilogue, ptx::opaque(tile.first_row + min(top + own, tile.rows - kCount)));
      const char* add = stage + Added::offset(place.slot, own);
#pragma unroll
      for (int i = 0; i < kOctets; ++i) {
        const bool has_add = params.epilogue.add.data != nullptr;
        terms.apply(scale,
                    has_add ? read_bytes<2 * kCount>(add + 8 * i * Added::kLineBytes) : uint4{},
                    values[i]);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kOctets * kCount; ++i)
        values[i / kCount][i % kCount] = scale.apply(values[i / kCount][i % kCount], 0);
    }
#pragma unroll
    for (int i = 0; i < kOctets * kCount; i += 2) {
      const float* pair = values[i / kCount] + i % kCount;
      results[i / kCount].values[(kFirst + i % kCount) / 2] = narrow_pair<Y>(pair[0], pair[1]);
    }
  }

  const UpProduct<F, Y, kRanks, kBands> product_;
};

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
