// Streams a half-precision matrix past the registers in slabs of 64 rows, beside a rank matrix with
// the same rows and a factor with the same columns. A lane holds one chunk of every eighth row,
// straight from memory. The order of columns and of ranks within an mma is free, and is chosen so
// that a lane's results are the 8 columns that it has loaded.
#pragma once

#include "lowrank/blocks/index.cuh"
#include "lowrank/blocks/limbs.cuh"
#include "lowrank/kernels/backward/slab_params.h"

namespace lowrank {

using Split = Limbs<float, true>;
inline constexpr int kNoRow = -1;

// The column at which this lane's chunks begin.
LOWRANK_DEVICE int first_col(int column_block) {
  return column_block * kBlockCols + warp_id() * kWarpSize + lane_in_quad() * 8;
}

// The rows of this block: its share of those of one pair.
class Slabs {
 public:
  LOWRANK_DEVICE explicit Slabs(const SlabParams& params) : params_(params), end_(params.rows) {
    if (const SortedEntries& sorted = params.sorted; sorted.order != nullptr) {
      const int group = static_cast<int>(blockIdx.z);
      if (group > 0) next_ = static_cast<int>(sorted.starts[group - 1]) * sorted.repeat;
      if (group < params.pairs + kFirstPair)
        end_ = static_cast<int>(sorted.starts[group]) * sorted.repeat;
    }
    const int share = round_up(ceil_div(end_ - next_, static_cast<int>(gridDim.y)), kSlabRows);
    next_ += static_cast<int>(blockIdx.y) * share;
    end_ = min(end_, next_ + share);
    find_rows(upcoming_);
  }

  static LOWRANK_DEVICE int pair(const SlabParams& params) {
    if (params.sorted.order == nullptr) return 0;
    const int value = static_cast<int>(blockIdx.z) - kFirstPair;
    return value < params.pairs ? value : kOutOfRange;
  }

  // Moves to the next slab, unless there is none.
  LOWRANK_DEVICE bool advance() {
    if (next_ >= end_) return false;
    next_ += kSlabRows;
    rows_[0] = upcoming_[0];
    rows_[1] = upcoming_[1];
    find_rows(upcoming_);
    return true;
  }

  // Whether the slab's rows reach into that band. With thousands of pairs, most have only one.
  LOWRANK_DEVICE bool has_band(int band) const {
    return band == 0 || next_ - kSlabRows + band * kBand < end_;
  }

  // This quad's row among that octet of the slab's, or kNoRow.
  LOWRANK_DEVICE int row(int octet) const {
    return __shfl_sync(kWholeWarp, octet < 4 ? rows_[0] : rows_[1], octet % 4 * 8 + quad_id());
  }

  // Also asks L2 for the next slab, so that DRAM is never idle. Two warps share a cache line.
  LOWRANK_DEVICE void load(int col, uint4 (&chunks)[2 * kSlabBands]) const {
    const bool inside = col < params_.cols && params_.streamed != nullptr;
    const auto address = [&](int row) {
      return params_.streamed + times(row, params_.row_bytes) + 2 * int64_t{col};
    };
#pragma unroll
    for (int octet = 0; octet < 2 * kSlabBands; ++octet) {
      const int own = row(octet);
      chunks[octet] = inside && own != kNoRow ? ptx::ld_streaming(address(own)) : uint4{};
    }
    const int ahead = warp_id() % 2 == 0 ? upcoming_[0] : upcoming_[1];
    if (inside && ahead != kNoRow) ptx::prefetch_l2(address(ahead));
  }

 private:
  LOWRANK_DEVICE void find_rows(int (&rows)[2]) const {
    const SortedEntries& sorted = params_.sorted;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int place = next_ + i * kWarpSize + lane_id();
      rows[i] = place < end_ ? place : kNoRow;
      if (sorted.order != nullptr && place < end_) {
        rows[i] = static_cast<int>(sorted.order[place / sorted.repeat]) * sorted.repeat +
                  place % sorted.repeat;
      }
    }
  }

  const SlabParams& params_;
  int next_ = 0;
  int end_;
  int rows_[2] = {};
  int upcoming_[2];
};

// The elements of a factor or a rank matrix that where(i) names, of any type. All of their loads
// are in flight together.
struct ElementPlace {
  int64_t offset;
  bool is_inside;  // Or else it is zero.
};

template <int kCount>
LOWRANK_DEVICE void read_elements(const Matrix& matrix, float (&values)[kCount], auto where) {
  with_operand_type<float>(matrix.type, [&]<class Element>(Element) {
    Element elements[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const ElementPlace place = where(i);
      elements[i] =
          place.is_inside ? static_cast<const Element*>(matrix.data)[place.offset] : Element{};
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = static_cast<float>(elements[i]);
  });
}

// One step of ranks of the rank matrix's slab in shared memory, as mma's first operands.
class RankSlab {
 public:
  enum Layout : uint8_t { kRowsByRanks, kRanksByRows };

  LOWRANK_DEVICE explicit RankSlab(int step)
      : data_(shared_at<uint4>(step * kStepBytes) + lane_id()) {}

  // A warp brings one octet of the rows, of which `row` is this quad's, for kSteps steps.
  template <int kSteps>
  static LOWRANK_DEVICE void fill(const SlabParams& params, int row, int first_rank) {
    const Matrix& rank_matrix = params.rank_matrix;
    const int rank = first_rank + 4 * lane_in_quad();
    const int left = row == kNoRow ? 0 : params.rank - rank;
    const int64_t first = BatchCoord{}.offset(rank_matrix, rank, row);
    float values[4 * kSteps];
    read_elements(rank_matrix, values, [&](int i) {
      const int further = i / 4 * kRankStep + i % 4;
      return ElementPlace{first + further * rank_matrix.row_stride, further < left};
    });
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (step == 0 || step * kRankStep < params.rank) RankSlab(step).write(values + 4 * step);
    }
  }

  LOWRANK_DEVICE void read(Layout layout, int band, Split (&limbs)[4]) const {
    join_limbs(*at(layout, band, 0), *at(layout, band, 1), limbs);
  }

 private:
  LOWRANK_DEVICE void write(const float* values) const {
    const int half = warp_id() % 2;
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      const Split limbs = Split::of({values[2 * pair], values[2 * pair + 1]});
#pragma unroll
      for (int limb = 0; limb < 2; ++limb) {
        const uint32_t bits = limb == 0 ? limbs.high : limbs.low;
        const auto words = [&](Layout layout) {
          return reinterpret_cast<uint32_t*>(at(layout, warp_id() / 2, limb));
        };
        words(kRowsByRanks)[2 * pair + half] = bits;
        words(kRanksByRows)[2 * half + pair] = ptx::movmatrix(bits);
      }
    }
  }

  LOWRANK_DEVICE uint4* at(Layout layout, int band, int limb) const {
    return data_ + ((layout * kSlabBands + band) * 2 + limb) * kWarpSize;
  }

  uint4* data_;
};

// A warp's 32 columns of the factor, in registers, for kSteps steps of ranks.
template <int kSteps>
class FactorColumns {
 public:
  // Zeros for a negative pair. `col` is that of the lane's chunks.
  LOWRANK_DEVICE FactorColumns(const SlabParams& params, int pair, int col) {
    const Matrix& factor = params.factor;
    const int own_col = col - 8 * lane_in_quad() + quad_id() / 2 * 8 + quad_id() % 2;
    const int rank = 4 * lane_in_quad();
    // A quad's columns are all inside, or none.
    const int left = pair >= 0 && own_col < params.cols ? params.rank - rank : 0;
    const int64_t first = BatchCoord{0, pair}.offset(factor, own_col, rank);
    float values[16 * kSteps];
    read_elements(factor, values, [&](int i) {
      const int further = i / 16 * kRankStep + i % 4;
      return ElementPlace{first + i / 4 % 4 * 2 * factor.row_stride + further * factor.col_stride,
                          further < left};
    });
#pragma unroll
    for (int i = 0; i < 8 * kSteps; ++i)
      limbs_[i / 8][i / 2 % 4][i % 2] = Split::of({values[2 * i], values[2 * i + 1]});
  }

  // Multiplies that band of the rank slab by the factor, into the lane's chunks of its two rows.
  LOWRANK_DEVICE void multiply(int band, int steps, float (&chunks)[2][8]) const {
    float sums[4][4] = {};
#pragma unroll
    for (int step = 0; step < kSteps && step < steps; ++step) {
      Split rank_matrix[4];
      RankSlab(step).read(RankSlab::kRowsByRanks, band, rank_matrix);
#pragma unroll
      for (int i = 0; i < 4; ++i) mma_limbs<BFloat16>(sums[i], rank_matrix, limbs_[step][i]);
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) chunks[i / 8][i % 8] = sums[i % 8 / 2][i / 8 * 2 + i % 2];
  }

 private:
  Split limbs_[kSteps][4][2];  // By step, and by the pair of columns that mma gives a lane.
};

}  // namespace lowrank
