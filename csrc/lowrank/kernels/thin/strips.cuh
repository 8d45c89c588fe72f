// What `thin` and `few_rows` share: B X for a B in shared memory, and what becomes of its sums. A
// warp takes a strip of 32 columns, for one or two bands of 16 vectors. The vectors are mma's rows.
// The order of the columns within an mma is free, so a lane reads 8 neighbours.
#pragma once

#include "lowrank/blocks/row_loader.cuh"
#include "lowrank/blocks/up_operands.cuh"
#include "lowrank/kernels/thin/instances.h"

namespace lowrank {

// The mask that moves a byte within a row of B or a vector in shared memory. It puts the two lines
// that a quarter of a warp reads together in different banks.
template <class T>
LOWRANK_DEVICE int line_swizzle(int line) {
  return (line & 1) * (sizeof(T) == 2 ? 4 : 1) * kChunkBytes;
}

// A warp's part of T = B X. Vectors past the last and rows past the rank may be anything.
template <class F, class X, int kRanks, int kBands>
class DownSums {
 public:
  // x_at(octet) is the lane's chunk of its vector of that octet, and b_at(octet, i) chunk i of the
  // same columns in its row of B.
  template <int kUsedBands = kBands>
  LOWRANK_DEVICE void add(auto x_at, auto b_at) {
    // A chunk of B has the lane's columns for one mma, or for two.
    constexpr int kDepth = kPerChunk<F> / 4;
#pragma unroll
    for (int chunk = 0; chunk < Piece<F>::kChunks; ++chunk) {
      Limbs<X, kSplit> x[kUsedBands][kDepth][4];
#pragma unroll
      for (int i = 0; i < 2 * kUsedBands; ++i) {
        const uint4 own = x_at(i);
#pragma unroll
        for (int pair = 0; pair < 2 * kDepth; ++pair) {
          x[i / 2][pair / 2][pair % 2 * 2 + i % 2] =
              Limbs<X, kSplit>::copy_at(&own, 2 * chunk + pair);
        }
      }
#pragma unroll
      for (int octet = 0; octet < kRanks / 8; ++octet) {
        constexpr int kReadsAhead = kSplit || (ptx::kIsShortOfRegisters && sizeof(F) == 4) ? 2 : 4;
        if (kRanks == kMaxSmallRank && octet % kReadsAhead == 0) ptx::hold_back_reads();
        const uint4 own = b_at(octet, chunk);
#pragma unroll
        for (int i = 0; i < kDepth; ++i) {
          const Limbs<F, kSplit> b[] = {Limbs<F, kSplit>::at(&own, 2 * i),
                                        Limbs<F, kSplit>::at(&own, 2 * i + 1)};
#pragma unroll
          for (int band = 0; band < kUsedBands; ++band)
            mma_limbs<Mma>(sums_[band][octet], x[band][i], b);
        }
      }
    }
  }

  // The lane's two ranks of every 8, for its vector of that octet. `to` is the place of the first.
  LOWRANK_DEVICE void write(int octet, float* to) const {
#pragma unroll
    for (int i = 0; i < kRanks / 8; ++i) {
      const float* pair = sums_[octet / 2][i] + octet % 2 * 2;
      *reinterpret_cast<float2*>(to + 8 * i) = {pair[0], pair[1]};
    }
  }

 private:
  static constexpr bool kSplit = sizeof(F) == 4 && kSplitsFactors<X>;
  using Mma = std::conditional_t<sizeof(F) == 4, BFloat16, F>;

  float sums_[kBands][kRanks / 8][4] = {};
};

// Copies four ranks of a vector's T out for the backward pass, with zeros past its own rank.
template <class F>
LOWRANK_DEVICE void save_ranks(const Matrix& saved, int saved_rows, int vector, int first, int rank,
                               const float (&values)[kLaneRanks]) {
  float kept[kLaneRanks];
#pragma unroll
  for (int i = 0; i < kLaneRanks; ++i) kept[i] = first + i < rank ? values[i] : 0;
  store_fragment<kLaneRanks>(
      static_cast<Saved<F>*>(saved.data) + BatchCoord{}.offset(saved, first, vector),
      saved.row_stride, saved_rows - first, kept);
}

// Those rows of a vector that has no pair, or one of rank 0. They are whole, aligned chunks, which
// the lanes of a warp share.
template <class Y>
LOWRANK_DEVICE void store_without_product(const EpilogueParams& epilogue, const IndexParams& index,
                                          const Matrix& y, int vector, int first_row, int rows) {
  using Results = Fragment<Y, kPerChunk<Y>>;
  const auto scale = scale_for<float>(epilogue, pair_of(index, vector), 0, 1);
#pragma unroll 1
  for (int row = first_row + lane_id() * kPerChunk<Y>; row < first_row + rows;
       row += kWarpSize * kPerChunk<Y>) {
    const FragmentTerms<Y, kPerChunk<Y>> terms(epilogue, row);
    float values[kPerChunk<Y>] = {};
    terms.apply(scale, terms.load(vector), values);
    *reinterpret_cast<Results*>(static_cast<Y*>(y.data) + times(vector, y.col_stride) + row) =
        Results::of(values);
  }
}

// Where that chunk of the vectors' sums lies, in chunks.
template <int kRanks>
LOWRANK_DEVICE int sums_chunk(unsigned chunk) {
  return chunk + chunk / (kRanks / 4) * ((sums_pitch(kRanks) - kRanks) / 4);
}

// The sum of so many chunks, `pitch` apart, in their order. kAtOnce are read together.
template <int kAtOnce>
LOWRANK_DEVICE void sum_chunks(const uint4* from, int pitch, int count, float (&total)[4]) {
#pragma unroll 1
  for (; count > 0; count -= kAtOnce, from += kAtOnce * pitch) {
    uint4 chunks[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) chunks[i] = i == 0 || i < count ? from[i * pitch] : uint4{};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) add_chunk(total, chunks[i]);
  }
}

}  // namespace lowrank
