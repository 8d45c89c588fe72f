// The second launch for a rank up to 64: it gathers a tile's T, for blocks/small_rank_up.cuh.
#pragma once

#include "lowrank/blocks/small_rank_up.cuh"
#include "lowrank/kernels/many_rows/up_tile.cuh"

namespace lowrank::many_rows {

// The loads of kParts parts of T are in flight together, for each of kVectors vectors.
template <class F, int kRanks, int kVectors, int kParts>
LOWRANK_DEVICE void gather(const DownResult& t, const VectorTile& tile, const UpTile& up) {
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
      SharedDown<kRanks>(kGemmHeaderBytes)
          .write(first + i * kSlotStep, rank, as_operand<F>(values, rank, up.a.rank));
    }
  }
}

// What StripStream needs to know.
struct StripTile : UpTile, VectorTile {};

// For any layout of Y and `add`, and for vectors whose index may be out of range. A band's results
// go through shared memory, so that neighbouring lanes store neighbouring elements.
template <class Y>
LOWRANK_DEVICE void store_elements(const UpParams& params, const IndexParams& index,
                                   const StripTile& tile, int top, int band, Scale<float> scale,
                                   const float (&results)[2][kLaneCols], float* turned) {
  constexpr int kAtOnce = 4;
  const int lane = fresh_thread_id() % kWarpSize;
  ptx::converge_warp();
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    float* to = turned + (i / 2 * 8 + lane / 4) * kTurnedPitch + lane % 4 * kLaneCols + i % 2 * 4;
    *reinterpret_cast<uint4*>(to) = pack(results[i / 2] + i % 2 * 4);
  }
  ptx::converge_warp();
  // A lane keeps to one row and steps through the vectors, or the other way round.
  const bool by_rows = params.y.row_stride <= params.y.col_stride;
  const int slot_step = by_rows ? 1 : 0;
  const int row_step = by_rows ? 0 : 2;
  int slot = by_rows ? 0 : lane % kBand;
  int row = by_rows ? lane : lane / kBand;
  const int slots = tile.count - band * kBand;
  const int rows = tile.rows - top;
  const bool is_plain = !params.epilogue.has_terms && tile.pair >= 0;
#pragma unroll kAtOnce
  for (int i = 0; i < kBand; ++i, slot += slot_step, row += row_step) {
    if (slot >= slots || row >= rows) break;
    const int vector = tile[band * kBand + slot];
    const int own_row = tile.first_row + top + row;
    float value = turned[slot * kTurnedPitch + row];
    if (is_plain) {
      value = scale.apply(value, 0);
    } else {
      const FragmentTerms<Y, 1> terms(params.epilogue, own_row);
      terms.apply(scale_in_tile<float>(scale, index, tile, vector), terms.load(vector), &value);
    }
    static_cast<Y*>(params.y.data)[times(own_row, params.y.row_stride) +
                                   times(vector, params.y.col_stride)] = static_cast<Y>(value);
  }
}

template <class F, class Y, int kRanks>
__global__ __launch_bounds__(kGemmThreads, kRanks < kMaxSmallRank || std::is_same_v<F, BFloat16> ? 2 : 1) void small_rank_up_kernel(const __grid_constant__ UpParams params,
                                                       const __grid_constant__ TileParams tiles,
                                                       const __grid_constant__ FactorTable table) {
  if (!ptx::kHasTensorCores) return;
  using Stream = StripStream<F, Y, kRanks, StripTile>;
  for_each_up_tile<F>(params, tiles, table, [&](const VectorTile& vectors, const UpTile& up) {
    const StripTile tile{up, vectors};
    const auto scale = scale_for<float>(params.epilogue, tile.pair, up.a.rank, up.a.scale);
    const WarpStrips own{fresh_thread_id() & -kWarpSize, kSweepRows, 0, 1};
    const SharedDown<kRanks> t(kGemmHeaderBytes);
    const bool has_bad_index =
        tile.pair < 0 &&
        __syncthreads_count(thread_id() < tile.count &&
                            pair_of(table.index, vectors[thread_id()]) == kOutOfRange) > 0;
    const bool by_chunks = params.whole_chunks && !has_bad_index;
    Stream::prefetch(tile, by_chunks ? params.epilogue.add : Matrix{}, own.top);
    ptx::griddepcontrol_wait();
    tile.count * kRanks <= kGemmThreads * kLaneRanks ? gather<F, kRanks, 1, 8>(params.t, vectors, up)
                                                     : gather<F, kRanks, 4, 2>(params.t, vectors, up);
    if (!LOWRANK_RARELY(!by_chunks)) {
      Stream stream(tile, own, params.y, params.epilogue);
      __syncthreads();
      return stream.run(t, scale);
    }
    __syncthreads();
    float* turned = shared_at<float>(params.tiling.inbox_offset) + warp_id() * kBand * kTurnedPitch;
#pragma unroll 1
    for (int top = own.top; top < tile.rows; top += own.row_step) {
      LoadedStrip<F, kRanks> loaded;
      loaded.load(tile.a, top, tile.rows);
      const StripProduct<F, Y, kRanks> product(loaded);
#pragma unroll 1
      for (int band = 0; band * kBand < tile.count; ++band) {
        float results[2][kLaneCols];
        product.multiply(t, band, results);
        store_elements<Y>(params, table.index, tile, top, band, scale, results, turned);
      }
    }
  });
}

}  // namespace lowrank::many_rows
