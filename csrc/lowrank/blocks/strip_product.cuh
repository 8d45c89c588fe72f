// A warp holds a strip of 32 rows of A in registers, and multiplies it by bands of T from shared
// memory. The rows are mma's columns, in an order that leaves each lane 8 neighbouring results.
#pragma once

#include "lowrank/blocks/gemm_tiling.h"
#include "lowrank/blocks/row_loader.cuh"
#include "lowrank/blocks/up_operands.cuh"

namespace lowrank {

// T in shared memory, as mma's first operands: [band][step][limb][lane] chunks. Of every 32 ranks a
// lane has 8 neighbours, which serve two steps. Of 16 ranks it has half of such a piece.
template <int kRanks>
class SharedDown {
 public:
  static constexpr int kSteps = kRanks / kStepRanks;

  LOWRANK_DEVICE explicit SharedDown(int offset) : offset_(offset) {}

  // What as_operand() gives for a vector's ranks from `first` on, with the product's scale in them.
  LOWRANK_DEVICE void write(unsigned slot, unsigned first, uint4 operand) const {
    const unsigned half = first / kLaneRanks % 2;
    const int step = kSteps == 1 ? 0 : first / kStepCols * 2 + half;
    const int lane = slot % 8 * 4 + first / kLaneCols % 4 + (kSteps == 1 ? 2 * half : 0);
    uint32_t* high = reinterpret_cast<uint32_t*>(at(slot / kBand, step) + lane) + slot / 8 % 2;
    uint32_t* low = high + 4 * kWarpSize;
    high[0] = operand.x, low[0] = operand.y, high[2] = operand.z, low[2] = operand.w;
  }

  LOWRANK_DEVICE void read(int band, int step, Limbs<float, true> (&limbs)[4]) const {
    const uint4* high = at(band, step) + lane_id();
    join_limbs(high[0], high[kWarpSize], limbs);
  }

 private:
  LOWRANK_DEVICE uint4* at(int band, int step) const {
    return shared_at<uint4>(offset_) + (band * kSteps + step) * 2 * kWarpSize;
  }

  int offset_;
};

// Loads a lane's part of A's strips. The loads go through L1, so a dependent kernel must wait
// first.
template <class F, int kRanks>
class StripLoader {
 public:
  LOWRANK_DEVICE StripLoader(const FoundFactor& a, int rows)
      : a_(a), rows_(rows), is_aligned_(loader().is_aligned() && a.rank % kPerChunk<F> == 0) {}

  // A strip past the last row is zeros. Within a strip, the last row stands in for those past it.
  LOWRANK_DEVICE void load(int top) {
    const unsigned lane = fresh_thread_id() % kWarpSize;
    const int row = top + static_cast<int>(lane / 8 * 8 + lane / 4 % 2);
    const int first = kSteps > 1
                          ? lane % 4 * kLaneCols
                          : lane % 2 * kLaneCols + (kIsFloat ? lane % 4 / 2 * kLaneRanks : 0);
    const int rank = top < rows_ ? a_.rank : 0;
    if (LOWRANK_RARELY(rank > 0 && (!is_aligned_ || top + kStripRows > rows_)))
      return load_any(row, first);
    const int64_t row_bytes = a_.row_bytes;
    const char* from = a_.data + times(row, row_bytes) + first * sizeof(F);
#pragma unroll
    for (int i = 0; i < 4; ++i, from += 2 * row_bytes) {
#pragma unroll
      for (int j = 0; j < kChunks; ++j)
        chunks_[j][i] = first + further(j) < rank
                            ? ptx::ld_cached_line(from + further(j) * sizeof(F))
                            : uint4{};
    }
  }

  // Asks L2 for a strip, which needs no wait. A diagonal touches each of its lines, whether they
  // are rows or columns.
  LOWRANK_DEVICE void prefetch(int top) const {
    if (top >= rows_ || a_.rank == 0) return;
    const char* row = loader().row_at(min(top + lane_id(), rows_ - 1));
#pragma unroll
    for (int first = 0; first < kRanks; first += kWarpSize)
      ptx::prefetch_l2(row + times(min(first + lane_id(), a_.rank - 1), a_.col_bytes));
  }

  // The lane's four ranks of that step, for one of its four rows.
  LOWRANK_DEVICE uint4 ranks(int step, int row) const {
    if constexpr (kIsFloat) return chunks_[step][row];
    const bool is_second = kSteps == 1 ? lane_in_quad() >= 2 : step % 2 == 1;
    const uint4& both = chunks_[step / 2][row];
    return {is_second ? both.z : both.x, is_second ? both.w : both.y};
  }

 private:
  static constexpr int kSteps = kRanks / kStepRanks;
  static constexpr bool kIsFloat = sizeof(F) == 4;
  static constexpr int kChunks = kIsFloat ? kSteps : ceil_div(kSteps, 2);  // Of a lane's row.

  // From a lane's first rank to that of this chunk.
  static constexpr int further(int chunk) {
    return kIsFloat ? chunk / 2 * kStepCols + chunk % 2 * kLaneRanks : chunk * kStepCols;
  }

  // float32 is loaded element by element, so that nothing waits for it here.
  LOWRANK_DEVICE void load_any(int row, int first) {
    const AnyLoader<F> any = loader();
    const int rank = a_.rank;
    const char* from[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) from[i] = any.row_at(min(row + 2 * i, rows_ - 1));
#pragma unroll
    for (int j = 0; j < kChunks; ++j) {
      Piece<F> pieces[4];
      if constexpr (!kIsFloat) any.template load_any<4>(from, first + further(j), rank, pieces);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if constexpr (kIsFloat) {
          float values[kLaneRanks];
#pragma unroll
          for (int e = 0; e < kLaneRanks; ++e) {
            const int own = first + further(j) + e;
            values[e] = own < rank
                            ? *reinterpret_cast<const float*>(from[i] + times(own, any.col_bytes))
                            : 0;
          }
          chunks_[j][i] = pack(values);
        } else {
          chunks_[j][i] = pieces[i].chunks[0];
        }
      }
    }
  }

  LOWRANK_DEVICE AnyLoader<F> loader() const { return {{a_.data, a_.row_bytes}, a_.col_bytes}; }

  const FoundFactor& a_;
  int rows_;
  bool is_aligned_;
  uint4 chunks_[kChunks][4];
};

// A strip, as the second operands of four mma for each step.
template <class F, class Y, int kRanks>
class StripProduct {
 public:
  LOWRANK_DEVICE explicit StripProduct(const StripLoader<F, kRanks>& loaded) {
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i)
      operands_[i / 4][i % 4] = UpOperand<F, Y>::of(loaded.ranks(i / 4, i % 4));
  }

  // A lane's 8 results for each of its two vectors of a band.
  LOWRANK_DEVICE void multiply(const SharedDown<kRanks>& t, int band,
                               float (&results)[2][kLaneCols]) const {
    float sums[4][4] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (kRanks == kMaxSmallRank && step % 2 == 0) ptx::hold_back_reads();
      Limbs<float, true> limbs[4];
      t.read(band, step, limbs);
#pragma unroll
      for (int mma = 0; mma < 4; ++mma) operands_[step][mma].multiply(limbs, sums[mma]);
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) results[i / 8][i % 8] = sums[i % 8 / 2][i / 8 * 2 + i % 2];
  }

 private:
  static constexpr int kSteps = kRanks / kStepRanks;

  UpOperand<F, Y> operands_[kSteps][4];
};

}  // namespace lowrank
