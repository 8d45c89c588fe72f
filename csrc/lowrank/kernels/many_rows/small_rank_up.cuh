// The second launch for a rank up to 64: it gathers a tile's T, for blocks/small_rank_up.cuh.
#pragma once

#include "lowrank/blocks/small_rank_up.cuh"
#include "lowrank/kernels/many_rows/up_tile.cuh"

namespace lowrank::many_rows {

// The loads of kParts parts of T are in flight together, for each of kVectors vectors.
template <class F, int kRanks, int kVectors, int kParts>
LOWRANK_DEVICE void gather(const DownResult& t, const VectorTile& tile, const UpTile& up,
                           float scale) {
  constexpr int kLanes = kRanks / kLaneRanks;
  constexpr int kSlotStep = kGemmThreads / kLanes;
  const unsigned thread = fresh_thread_id();
  const int rank = thread % kLanes * kLaneRanks;
#pragma unroll 1
  for (int first = thread / kLanes; first < tile.count; first += kVectors * kSlotStep) {
    const float* from[kVectors];
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const int vector = tile[min(first + i * kSlotStep, tile.count - 1)];
      from[i] = t.data + times(vector, t.pitch) + up.first_rank + rank;
    }
    uint4 sums[kVectors] = {};
    if (rank < up.a.rank) sum_partials<kParts>(t, from, sums);
#pragma unroll
    for (int i = 0; i < kVectors && first + i * kSlotStep < tile.count; ++i) {
      float values[kLaneRanks];
      unpack<float>(sums[i], values);
      for (float& value : values) value *= scale;
      SharedDown<kRanks>(kGemmHeaderBytes)
          .write(first + i * kSlotStep, rank, as_operand<F>(values, rank, up.a.rank));
    }
  }
}

struct BothTiles : UpTile, VectorTile {};

// For any layout of Y and `add`, and for vectors whose index may be out of range. A band's results
// go through shared memory, so that neighbouring lanes store neighbouring elements.
template <class Y>
class ElementStores {
 public:
  LOWRANK_DEVICE ElementStores(const UpParams& params, const BothTiles& tile, int offset)
      : params_(params),
        tile_(tile),
        turned_(shared_at<float>(offset + fresh_thread_id() / kWarpSize * kQueueBytes)) {}

  LOWRANK_DEVICE void store(const IndexParams& index, int top, int first_slot,
                            const float (&results)[2][kLaneCols]) const {
    const int lane = fresh_thread_id() % kWarpSize;
    ptx::converge_warp();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float* to = turned_ + (i / 2 * 8 + lane / 4) * kPitch + lane % 4 * kLaneCols + i % 2 * 4;
      *reinterpret_cast<uint4*>(to) = pack(results[i / 2] + i % 2 * 4);
    }
    ptx::converge_warp();
    // A lane keeps to one row and steps through the vectors, or to one vector and every other row.
    const Matrix& y = params_.y;
    const bool by_rows = y.row_stride <= y.col_stride;
    int slot = first_slot + (by_rows ? 0 : lane % kBand);
    int row = top + (by_rows ? lane : lane / kBand);
    const int steps = slot >= tile_.count || row >= tile_.rows ? 0
                      : by_rows                                ? tile_.count - slot
                                                               : (tile_.rows - row + 1) / 2;
    const float* from = turned_ + (slot - first_slot) * kPitch + row - top;
    const int step = by_rows ? kPitch : 2;
    row += tile_.first_row;
    const auto place = [&] {
      return static_cast<Y*>(y.data) + BatchCoord{}.offset(y, row, tile_[slot]);
    };
    if (params_.epilogue.has_terms || tile_.is_listed || tile_.pair < 0) {
#pragma unroll 2
      for (int i = 0; i < min(steps, kBand); ++i, by_rows ? ++slot : row += 2) {
        const FragmentTerms<Y, 1> terms(params_.epilogue, row);
        float value = from[i * step];
        terms.apply(scale_in_tile<float>({1}, index, tile_, tile_[slot]), terms.load(tile_[slot]),
                    &value);
        *place() = static_cast<Y>(value);
      }
      return;
    }
    float values[kBand];
#pragma unroll
    for (int i = 0; i < kBand; ++i) values[i] = from[i * step];
    Y* to = place();
    const int64_t stride = by_rows ? y.col_stride : 2 * y.row_stride;
#pragma unroll
    for (int i = 0; i < kBand; ++i, to += stride) {
      if (i < steps) *to = static_cast<Y>(values[i]);
    }
  }

 private:
  static constexpr int kPitch = kStripRows + 4;
  static_assert(kBand * kPitch * sizeof(float) <= kQueueBytes);

  const UpParams& params_;
  const BothTiles& tile_;
  float* turned_;
};

template <class F, class Y, int kRanks>
__global__ __launch_bounds__(
    kGemmThreads,
    up_blocks_per_sm(dtype_of<F>(),
                     kRanks)) void small_rank_up_kernel(const __grid_constant__ UpParams params,
                                                        const __grid_constant__ TileParams tiles,
                                                        const __grid_constant__ FactorTable table) {
  if (!ptx::kHasTensorCores) return;
  for_each_up_tile<F>(params, tiles, table, [&](const VectorTile& vectors, const UpTile& up) {
    const BothTiles tile{up, vectors};
    const float scale = scale_for<float>(params.epilogue, tile.pair, up.a.rank, up.a.scale).factor;
    const WarpStrips own{fresh_thread_id() & -kWarpSize, kSweepRows, 0, kBand};
    const SharedDown<kRanks> t(kGemmHeaderBytes);
    const int queue_offset =
        kGemmHeaderBytes + shared_down_bytes(params.tiling.tile_vectors, kRanks);
    const bool has_bad_index =
        tile.pair < 0 &&
        __syncthreads_count(thread_id() < tile.count &&
                            pair_of(table.index, vectors[thread_id()]) == kOutOfRange) > 0;
    StripLoader<F, kRanks> loader(tile.a, tile.rows);
    loader.prefetch(own.top);
    ptx::griddepcontrol_wait();
    loader.load(own.top);
    tile.count* kRanks <= kGemmThreads* kLaneRanks
        ? gather<F, kRanks, 1, 8>(params.t, vectors, up, scale)
        : gather<F, kRanks, 4, 2>(params.t, vectors, up, scale);
    __syncthreads();
    if (!LOWRANK_RARELY(!params.whole_chunks || has_bad_index))
      return store_strips<Y>(tile, own, loader, t, params.y, params.epilogue, queue_offset);
    const ElementStores<Y> stores(params, tile, queue_offset);
#pragma unroll 1
    for (int top = own.top; top < tile.rows; loader.load(top += own.row_step)) {
      const StripProduct<F, Y, kRanks> product(loader);
#pragma unroll 1
      for (int band = 0; band * kBand < tile.count; ++band) {
        float results[2][kLaneCols];
        product.multiply(t, band, results);
        stores.store(table.index, top, band * kBand, results);
      }
    }
  });
}

}  // namespace lowrank::many_rows
