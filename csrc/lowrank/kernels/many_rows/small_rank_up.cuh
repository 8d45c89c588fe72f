// Y = A T for a rank up to 64, where Y's bytes are what counts. A warp holds 32 rows of A in
// registers, and the tile's T streams past them from shared memory. The rows are mma's columns, in
// an order that leaves each lane 8 neighbouring results, so Y goes from registers straight to
// memory.
#pragma once

#include "lowrank/blocks/rank_loader.cuh"
#include "lowrank/kernels/many_rows/up_tile.cuh"

namespace lowrank::many_rows {

// T in shared memory, as mma's first operands.
template <int kSteps>
struct SharedDown {
  using Operand = Limbs<float, true>;

  // Where a lane's operand lies, for a band of 16 vectors, a step and a limb.
  static LOWRANK_DEVICE uint4* operand(int band, int step, int limb, int lane) {
    return shared_at<uint4>(kGemmHeaderBytes) + ((band * kSteps + step) * 2 + limb) * kWarpSize +
           lane;
  }

  static LOWRANK_DEVICE void gather(const DownResult& t, const VectorTile& tile, const UpTile& up) {
    // The loads of several parts are in flight together, or else those of several vectors.
    tile.count * 4 * kSteps <= kGemmThreads ? gather_by<1, 8>(t, tile, up)
                                            : gather_by<4, 1>(t, tile, up);
  }

  static LOWRANK_DEVICE void read(int band, int step, Operand (&limbs)[4]) {
    join_limbs(*operand(band, step, 0, lane_id()), *operand(band, step, 1, lane_id()), limbs);
  }

 private:
  template <int kVectors, int kParts>
  static LOWRANK_DEVICE void gather_by(const DownResult& t, const VectorTile& tile,
                                       const UpTile& up) {
    constexpr int kSlotStep = kGemmThreads / (4 * kSteps);
    const int thread = fresh_thread_id();
    const int fragment = thread % (4 * kSteps);
    const int rank = fragment * kLaneRanks;
#pragma unroll 1
    for (int first = thread / (4 * kSteps); first < tile.count; first += kVectors * kSlotStep) {
      const float* from[kVectors];
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        const int vector = tile[min(first + i * kSlotStep, tile.count - 1)];
        from[i] = t.data + times(vector, t.pitch) + up.first_rank + rank;
      }
      uint4 values[kVectors] = {};
      if (rank < up.a.rank) sum_partials<kParts>(t, from, values);
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        if (first + i * kSlotStep < tile.count) write(first + i * kSlotStep, fragment, values[i]);
      }
    }
  }

  static LOWRANK_DEVICE void write(int slot, int fragment, uint4 values) {
    const auto to = [&](int limb) {
      uint4* all = operand(slot / kBand, fragment / 4, limb, slot % 8 * 4 + fragment % 4);
      return reinterpret_cast<uint32_t*>(all) + slot / 8 % 2;
    };
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      const Operand limbs = Operand::at(&values, pair);
      to(0)[2 * pair] = limbs.high;
      to(1)[2 * pair] = limbs.low;
    }
  }
};

// A warp's 32 rows of A, as the second operands of four mma for each step.
template <class F, int kSteps>
class WarpRows {
 public:
  LOWRANK_DEVICE WarpRows(const UpTile& up, int top) {
    uint4 loaded[4][kSteps];
    const auto load = [&]<bool kAligned>() {
      const int lane = fresh_thread_id() % kWarpSize;
#pragma unroll
      for (int i = 0; i < 4 * kSteps; ++i) {
        const int row = min(top + lane / 8 * 8 + i / kSteps * 2 + lane / 4 % 2, up.rows - 1);
        loaded[i / kSteps][i % kSteps] =
            load_ranks<F, kAligned>(up.a, row, lane % 4 * kLaneRanks + i % kSteps * kStepRanks);
      }
    };
    LOWRANK_RARELY(!has_aligned_ranks<F>(up.a)) ? load.template operator()<false>()
                                                : load.template operator()<true>();
#pragma unroll
    for (int i = 0; i < 8 * kSteps; ++i) {
      limbs_[i / 2 / kSteps][i / 2 % kSteps][i % 2] =
          Limbs<F, true>::at(&loaded[i / 2 / kSteps][i / 2 % kSteps], i % 2);
    }
  }

  // A lane's 8 results for each of its two vectors of a band.
  LOWRANK_DEVICE void multiply(int band, float (&results)[2][8]) const {
    float sums[4][4] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      typename SharedDown<kSteps>::Operand t[4];
      SharedDown<kSteps>::read(band, step, t);
#pragma unroll
      for (int mma = 0; mma < 4; ++mma) mma_limbs<BFloat16>(sums[mma], t, limbs_[mma][step]);
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) results[i / 8][i % 8] = sums[i % 8 / 2][i / 8 * 2 + i % 2];
  }

 private:
  Limbs<F, true> limbs_[4][kSteps][2];
};

// The loads of `add` for kBands bands are in flight together.
template <class Y, int kBands, class Rows>
LOWRANK_DEVICE void store_chunks(const UpParams& params, const VectorTile& tile, const Rows& rows,
                                 int row, bool inside, Scale<float> scale) {
  const FragmentTerms<Y, 8> terms(params.epilogue, row);
  Y* to = static_cast<Y*>(params.y.data) + row;
  const int end = inside ? tile.count : 0;
#pragma unroll 1
  for (int first = 0; first < tile.count; first += kBands * kBand) {
    const int own = first + quad_id();
    uint4 loaded[2 * kBands];
#pragma unroll
    for (int i = 0; i < 2 * kBands; ++i) {
      loaded[i] = own + 8 * i < end ? terms.load(tile[own + 8 * i]) : uint4{};
    }
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      if (band > 0 && first + band * kBand >= tile.count) break;
      float results[2][8];
      rows.multiply(first / kBand + band, results);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int slot = own + band * kBand + 8 * half;
        terms.apply(scale, loaded[2 * band + half], results[half]);
        if (slot >= end) continue;
        *reinterpret_cast<Fragment<Y, 8>*>(to + times(tile[slot], params.y.col_stride)) =
            Fragment<Y, 8>::of(results[half]);
      }
    }
  }
}

// For any layout of Y and `add`, and for vectors whose index may be out of range.
template <class Y, class Rows>
LOWRANK_DEVICE void store_elements(const UpParams& params, const IndexParams& index,
                                   const VectorTile& tile, const Rows& rows, int row, int count,
                                   Scale<float> scale) {
#pragma unroll 1
  for (int first = 0; first < tile.count; first += kBand) {
    float results[2][8];
    rows.multiply(first / kBand, results);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int slot = first + 8 * half + quad_id();
      if (slot >= tile.count) continue;
      const int vector = tile[slot];
      const Scale<float> own = scale_in_tile<float>(scale, index, tile, vector);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (i >= count) continue;
        const FragmentTerms<Y, 1> terms(params.epilogue, ptx::opaque(row) + i);
        terms.apply(own, terms.load(vector), &results[half][i]);
      }
      Y* to = static_cast<Y*>(params.y.data) + BatchCoord{}.offset(params.y, row, vector);
      store_fragment<8>(to, params.y.row_stride, count, results[half]);
    }
  }
}

// Two limbs of 64 ranks take half of the registers that two blocks an SM would leave a thread.
template <class F, int kRanks>
inline constexpr int kRegistersOfA = Limbs<F, true>::kHasLow ? kRanks : kRanks / 2;

template <class F, class Y, int kRanks>
__global__ __launch_bounds__(
    kGemmThreads, (kRegistersOfA<F, kRanks> < 64 && !(ptx::kIsBlackwell && kRanks == 64)
                       ? 2
                       : 1)) void small_rank_up_kernel(const __grid_constant__ UpParams params,
                                                       const __grid_constant__ TileParams tiles,
                                                       const __grid_constant__ FactorTable table) {
  if (!ptx::kHasTensorCores) return;
  constexpr int kSteps = kRanks / kStepRanks;
  for_each_up_tile<F>(params, tiles, table, [&](const VectorTile& tile, const UpTile& up) {
    const auto scale = scale_for<float>(params.epilogue, tile.pair, up.a.rank, up.a.scale);
    const bool has_bad_index =
        tile.pair < 0 &&
        __syncthreads_count(thread_id() < tile.count &&
                            pair_of(table.index, tile[thread_id()]) == kOutOfRange) > 0;
#pragma unroll 1
    for (int sweep = 0; sweep < up.rows; sweep += kSweepRows) {
      const int top = sweep + (fresh_thread_id() & -kWarpSize);

      const WarpRows<F, kSteps> rows(up, top);
      if (sweep == 0) {
        ptx::griddepcontrol_wait();
        SharedDown<kSteps>::gather(params.t, tile, up);
        __syncthreads();
      }
      if (top >= up.rows) break;
      const int own = top + fresh_thread_id() % 4 * 8;
      const int count = up.rows - own;
      const int row = up.first_row + (count > 0 ? own : top);
      if (!LOWRANK_RARELY(!params.whole_chunks || has_bad_index)) {
        store_chunks<Y, kRegistersOfA<F, kRanks> == 32 ? 2 : 4>(params, tile, rows, row, count > 0,
                                                                scale);
      } else {
        store_elements<Y>(params, table.index, tile, rows, row, count, scale);
      }
    }
  });
}

}  // namespace lowrank::many_rows
