// What both passes do with a slab of 64 rows. A lane holds one chunk of every eighth row, straight
// from memory. The order of columns and of ranks within an mma is free, and is chosen so that a
// lane's results are the 8 columns that it has loaded.
#pragma once

#include "lowrank/device/index.cuh"
#include "lowrank/device/split.cuh"
#include "lowrank/kernels/backward/params.h"

namespace lowrank::backward {

using Split = Terms<float, true>;
inline constexpr int kNoRow = -1;

// Of the factor and the gradient, a lane has this rank of each step and the next but one.
LOWRANK_DEVICE int lane_rank() { return quad_id() / 2 * 4 + quad_id() % 2; }

// The rows of this block: its share of those of one pair.
class Slabs {
 public:
  LOWRANK_DEVICE explicit Slabs(const PassParams& params) : params_(params), end_(params.rows) {
    if (const SortedRows& sorted = params.sorted; sorted.order != nullptr) {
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

  static LOWRANK_DEVICE int pair(const PassParams& params) {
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
    const SortedRows& sorted = params_.sorted;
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

  const PassParams& params_;
  int next_ = 0;
  int end_;
  int rows_[2] = {};
  int upcoming_[2];
};

// kCount elements of any type, from that offset on and `step` apart. Those from `count` on are
// zero.
template <int kCount>
LOWRANK_DEVICE void read_elements(const Matrix& matrix, int64_t offset, int64_t step, int count,
                                  float* values) {
  with_operand_type<float>(matrix.type, [&]<class Element>(Element) {
    Element elements[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      elements[i] =
          i < count ? static_cast<const Element*>(matrix.data)[offset + i * step] : Element{};
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = static_cast<float>(elements[i]);
  });
}

// One step of ranks of a slab of t or u in shared memory, as mma's first operands.
class ThinSlab {
 public:
  enum Layout : uint8_t { kRowsByRanks, kRanksByRows };

  LOWRANK_DEVICE explicit ThinSlab(int step)
      : data_(shared_at<uint4>(step * kStepBytes) + lane_id()) {}

  // A warp brings one octet of the rows, of which `row` is this quad's.
  LOWRANK_DEVICE void fill(const PassParams& params, int row, int first_rank) const {
    const Matrix& thin = params.thin;
    const int rank = first_rank + 4 * lane_in_quad();
    float values[4];
    read_elements<4>(thin, BatchCoord{}.offset(thin, rank, row), thin.row_stride,
                     row == kNoRow ? 0 : params.rank - rank, values);
    const int half = warp_id() % 2;
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      const Split terms = Split::of({values[2 * pair], values[2 * pair + 1]});
#pragma unroll
      for (int term = 0; term < 2; ++term) {
        const uint32_t bits = term == 0 ? terms.high : terms.low;
        const auto words = [&](Layout layout) {
          return reinterpret_cast<uint32_t*>(at(layout, warp_id() / 2, term));
        };
        words(kRowsByRanks)[2 * pair + half] = bits;
        words(kRanksByRows)[2 * half + pair] = ptx::movmatrix(bits);
      }
    }
  }

  LOWRANK_DEVICE void read(Layout layout, int band, Split (&terms)[4]) const {
    join_terms(*at(layout, band, 0), *at(layout, band, 1), terms);
  }

 private:
  LOWRANK_DEVICE uint4* at(Layout layout, int band, int term) const {
    return data_ + ((layout * kSlabBands + band) * 2 + term) * kWarpSize;
  }

  uint4* data_;
};

// A warp's 32 columns of a factor's gradient, for kSteps steps of ranks.
template <class T, int kSteps>
class GradientSums {
 public:
  // Takes that band of the slab, whose two chunks are given.
  LOWRANK_DEVICE void add(int band, const uint4* chunks, int steps) {
    Terms<T, true> columns[4][2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint4& own = chunks[half];
      const uint4 turned{ptx::movmatrix(own.x), ptx::movmatrix(own.y), ptx::movmatrix(own.z),
                         ptx::movmatrix(own.w)};
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) columns[pair][half] = Terms<T, true>::at(&turned, pair);
    }
#pragma unroll
    for (int step = 0; step < kSteps && step < steps; ++step) {
      Split thin[4];
      ThinSlab(step).read(ThinSlab::kRanksByRows, band, thin);
#pragma unroll
      for (int pair = 0; pair < 4; ++pair)
        mma_terms<BFloat16>(sums_[step][pair], thin, columns[pair]);
    }
  }

  // A pair without rows gets zeros, whatever its scale.
  LOWRANK_DEVICE void store(const PassParams& params, int pair, int col, int first_rank,
                            float scale) const {
    const Matrix& gradient = params.gradient;
    if (gradient.data == nullptr || pair < 0 || col >= params.cols) return;
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      const int rank = first_rank + i / 2 * kRankStep + lane_rank() + i % 2 * 2;
      if (rank >= params.rank) continue;
      float values[8];
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        const float sum = sums_[i / 2][e / 2][i % 2 * 2 + e % 2];
        values[e] = sum == 0 ? 0 : scale * sum;
      }
      const int64_t offset = BatchCoord{blockIdx.y, pair}.offset(gradient, col, rank);
      const auto store_as = [&]<class Element>(Element) {
        store_fragment<8>(static_cast<Element*>(gradient.data) + offset, gradient.row_stride, 8,
                          values);
      };
      gradient.type == DType::kFloat32 ? store_as(float{}) : store_as(T{});
    }
  }

 private:
  float sums_[kSteps][4][4] = {};
};

}  // namespace lowrank::backward
