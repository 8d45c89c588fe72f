// Y = A T for a rank up to 64, where Y's bytes are what counts. A warp holds a strip of 32 rows of A
// in registers, and a tile's T streams past them from shared memory. The rows are mma's columns, in
// an order that leaves each lane 8 neighbouring results, so Y goes from registers straight to
// memory. The warps share no barrier, so some multiply while others wait for their stores.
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

  // What as_operand() gives for a vector's ranks from `first` on.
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

// A lane's part of a strip, as it comes from memory. The loads go through L1, so a dependent kernel
// must wait first.
template <class F, int kRanks>
struct LoadedStrip {
  static constexpr int kPieces = ceil_div(kRanks, kStepCols);

  Piece<F> pieces[kPieces][4];

  // The last of A's rows stands in for those past it. A strip past it is zeros.
  LOWRANK_DEVICE void load(const FoundFactor& a, int top, int rows) {
    const int rank_count = top < rows ? a.rank : 0;
    const AnyLoader<F> loader{{a.data, a.row_bytes}, a.col_bytes};
    const unsigned lane = fresh_thread_id() % kWarpSize;
    const char* from[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      from[i] = loader.row_at(min(top + int(lane / 8 * 8 + lane / 4 % 2) + 2 * i, rows - 1));
    const int first = lane % (kRanks < kStepCols ? 2 : 4) * kLaneCols;
    if (LOWRANK_RARELY(rank_count > 0 && (!loader.is_aligned() || a.rank % kLaneCols != 0))) {
#pragma unroll
      for (int i = 0; i < kPieces; ++i)
        loader.template load_any<4>(from, first + i * kStepCols, a.rank, pieces[i]);
      return;
    }
#pragma unroll
    for (int i = 0; i < 4 * kPieces; ++i) {
      const int rank = first + i / 4 * kStepCols;
      pieces[i / 4][i % 4] = rank < rank_count ? loader.load_aligned(from[i % 4], rank) : Piece<F>{};
    }
  }

  // Asks L2 for a strip. A diagonal touches each of its lines, whether they are rows or columns.
  static LOWRANK_DEVICE void prefetch(const FoundFactor& a, int top, int rows) {
    if (top >= rows || a.rank == 0) return;
    const int lane = fresh_thread_id() % kWarpSize;
    const char* row = a.data + times(min(top + lane, rows - 1), a.row_bytes);
#pragma unroll
    for (int first = 0; first < kRanks; first += kWarpSize)
      ptx::prefetch_l2(row + times(min(first + lane, a.rank - 1), a.col_bytes));
  }

  // The lane's four ranks of that step, for one of its four rows.
  LOWRANK_DEVICE uint4 ranks(int step, int row) const {
    const bool is_second = kRanks < kStepCols ? lane_in_quad() >= 2 : step % 2 == 1;
    const uint4* chunks = pieces[step / 2][row].chunks;
    if constexpr (sizeof(F) == 4) return is_second ? uint4(chunks[1]) : uint4(chunks[0]);
    return {is_second ? chunks->z : chunks->x, is_second ? chunks->w : chunks->y};
  }
};

// A strip, as the second operands of four mma for each step.
template <class F, class Y, int kRanks>
class StripProduct {
 public:
  LOWRANK_DEVICE explicit StripProduct(const LoadedStrip<F, kRanks>& loaded) {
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

// Which strips of a tile, and which of its bands, a warp takes.
struct WarpStrips {
  int top;
  int row_step;
  int first_band;
  int band_step;
};

// Takes a warp's strips to a Y and an `add` whose rows are whole, aligned chunks. The tile, which
// is best kept in shared memory, has `a`, `rows`, `first_row` in Y, and `count` vectors by slot.
template <class F, class Y, int kRanks, class Tile>
class StripStream {
 public:
  // It starts the first loads, which do not need T.
  LOWRANK_DEVICE StripStream(const Tile& tile, const WarpStrips& own, const Matrix& y,
                             const EpilogueParams& epilogue)
      : tile_(tile), own_(own), y_(y), epilogue_(epilogue) {
    if (own.first_band * kBand >= tile.count) own_.top = tile.rows;
    loaded_.load(tile.a, own_.top, tile.rows);
    begin_band(own_.top, own.first_band);
  }

  // Asks L2 for that strip's A and `add`.
  static LOWRANK_DEVICE void prefetch(const Tile& tile, const Matrix& add, int top) {
    LoadedStrip<F, kRanks>::prefetch(tile.a, top, tile.rows);
    if (add.data == nullptr || top >= tile.rows) return;
    const Y* first = static_cast<const Y*>(add.data) + tile.first_row + top;
#pragma unroll 1
    for (int slot = lane_id(); slot < tile.count; slot += kWarpSize)
      ptx::prefetch_l2(first + times(tile[slot], add.col_stride));
  }

  LOWRANK_DEVICE void run(const SharedDown<kRanks>& t, const Scale<float>& scale) {
#pragma unroll 1
    for (int top = own_.top; top < tile_.rows; top += own_.row_step) {
      const int next = top + own_.row_step;
      const StripProduct<F, Y, kRanks> product(loaded_);
      if (kLoadsAhead) loaded_.load(tile_.a, next, tile_.rows);
      prefetch(tile_, epilogue_.add, next);
      const int row = tile_.first_row + min(top + lane_in_quad() * kLaneCols, tile_.rows - kLaneCols);
      const FragmentTerms<Y, kLaneCols> terms(epilogue_, row);
      Y* const to = static_cast<Y*>(y_.data) + row;
      bool is_last = false;
#pragma unroll 1
      for (int band = own_.first_band; !is_last;) {
        float results[2][kLaneCols];
        product.multiply(t, band, results);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          using Results = Fragment<Y, kLaneCols>;
          terms.apply(scale, added_[i], results[i]);
          if (vectors_[i] != kOutside)
            *reinterpret_cast<Results*>(to + times(vectors_[i], y_.col_stride)) =
                Results::of(results[i]);
        }
        band += own_.band_step;
        is_last = band * kBand >= tile_.count;
        begin_band(is_last ? next : top, is_last ? own_.first_band : band);
      }
      if (!kLoadsAhead) loaded_.load(tile_.a, next, tile_.rows);
    }
  }

 private:
  static constexpr int kOutside = -1;
  // Whether the registers hold the next strip beside this one.
  static constexpr bool kLoadsAhead = sizeof(LoadedStrip<F, kRanks>) <= 8 * kChunkBytes && kRanks < kMaxSmallRank;

  // Finds the lane's two vectors, and asks for their `add`.
  LOWRANK_DEVICE void begin_band(int top, int band) {
    const int row = top + lane_in_quad() * kLaneCols;
    const Y* add = static_cast<const Y*>(epilogue_.add.data);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int slot = band * kBand + 8 * i + quad_id();
      vectors_[i] = slot < tile_.count && row < tile_.rows ? tile_[slot] : kOutside;
      if (add != nullptr && vectors_[i] != kOutside) {
        added_[i] = ptx::ld_streaming(add + (tile_.first_row + row) +
                                      times(vectors_[i], epilogue_.add.col_stride));
      }
    }
  }

  const Tile& tile_;
  WarpStrips own_;
  const Matrix& y_;
  const EpilogueParams& epilogue_;
  LoadedStrip<F, kRanks> loaded_;
  int vectors_[2];
  uint4 added_[2] = {};
};

}  // namespace lowrank
