// The three products that a slab of slab_ring.cuh takes part in. Their other operands are float32,
// as two half-precision limbs each.
#pragma once

#include "lowrank/kernels/backward/rank_operand.cuh"
#include "lowrank/kernels/backward/slab_ring.cuh"

namespace lowrank::backward {

// kCount neighbouring ranks of a row of the stage's rank matrix.
template <class Element, int kRanks, int kCount>
LOWRANK_DEVICE Fragment<float, kCount> read_ranks(int stage, int row, int rank) {
  const int at = row * rank_row_bytes(kRanks, sizeof(Element)) + rank * int{sizeof(Element)};
  const auto own = *shared_at<Fragment<Element, kCount>>(stage + kSlabBytes + at);
  return Fragment<float, kCount>::of(own.values);
}

// A factor's gradient, t^T dy or u^T x, for kHalves halves of the column block.
template <class T, int kRanks, int kHalves>
class GradientProduct {
 public:
  LOWRANK_DEVICE void add(const StagedParams& params, int stage, int first_half) {
    typename Operand::Values values;
    params.rank_matrix.type == DType::kFloat32 ? read<float>(stage, values)
                                               : read<BFloat16>(stage, values);
    rank_matrix_.set(values, [&](const float* factors) {
#pragma unroll
      for (int i = 0; i < 4 * kHalves * kOctets; ++i)
        sums_[i / 4 / kOctets][i / 4 % kOctets][i % 4] *= factors[i % 4 / 2];
    });
    const uint32_t slab =
        ptx::wgmma_address(shared_at<char>(stage + first_half * (kSlabBytes / 2)));
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kSlabBands * kHalves; ++i) {
      const int byte = i % kHalves * (kSlabBytes / 2) + i / kHalves * kBand * kCacheLineBytes;
      rank_matrix_.template multiply<true>(sums_[i % kHalves], i / kHalves,
                                           slab + byte / kChunkBytes);
    }
    for (auto& half : sums_) ptx::wgmma_commit_and_wait(half);
  }

  // As this block's float32 part.
  LOWRANK_DEVICE void store(const StagedParams& params, int first_half, float scale) const {
    const Matrix& gradient = params.gradient;
    const int first = first_column() + first_half * kGroupCols + 2 * lane_in_quad();
    const int rank = Operand::first_rank();
    float* to =
        static_cast<float*>(gradient.data) + BatchCoord{blockIdx.y}.offset(gradient, first, rank);
#pragma unroll
    for (int octet = 0; octet < kHalves * kOctets; ++octet, to += 8 * gradient.row_stride) {
      if (first + 8 * octet >= params.cols) break;
#pragma unroll
      for (int i = 0; i < 2 * Operand::kOwn; ++i) {
        if (rank + i / 2 >= params.rank) continue;
        to[i % 2 * gradient.row_stride + i / 2 * gradient.col_stride] =
            scale * rank_matrix_.total(sums_[octet / kOctets][octet % kOctets], i / 2, i % 2);
      }
    }
  }

 private:
  using Operand = RankOperand<T, kRanks, kSlabBands>;
  static constexpr int kOctets = kGroupCols / 8;

  template <class Element>
  static LOWRANK_DEVICE void read(int stage, typename Operand::Values& values) {
#pragma unroll
    for (int i = 0; i < 4 * kSlabBands; ++i) {
      values[i / 4][i % 4] = read_ranks<Element, kRanks, Operand::kOwn>(
          stage, i / 4 * kBand + Operand::place(i % 4), Operand::first_rank());
    }
  }

  Operand rank_matrix_;
  float sums_[kHalves][kOctets][4] = {};
};

// The column block's part of u = dy A. One group holds the whole column block of the factor in
// registers.
template <class T, int kRanks>
class UProduct {
 public:
  LOWRANK_DEVICE explicit UProduct(const StagedParams& params) {
    typename Operand::Values values;
    params.factor.type == DType::kFloat32 ? load<float>(params, values) : load<T>(params, values);
    factor_.set(values, [](const float* /*factors*/) {});
  }

  LOWRANK_DEVICE void store(const StagedParams& params, int stage, int top) const {
    float sums[kSlabRows / 8][4] = {};
    const uint32_t slab = ptx::wgmma_address(shared_at<char>(stage));
    ptx::wgmma_fence();
#pragma unroll
    for (int col = 0; col < kBlockCols; col += kBand) {
      const int byte = col / kPanelCols * kPanelBytes + col % kPanelCols * 2;
      factor_.template multiply<false>(sums, col / kBand, slab + byte / kChunkBytes);
    }
    ptx::wgmma_commit_and_wait(sums);

    const int row = top + 2 * lane_in_quad();
    const int rank = Operand::first_rank();
    const int rows = rank < params.product_pitch ? params.rows - row : 0;
    float* to = static_cast<float*>(params.product) +
                (times(blockIdx.x, params.rows) + row) * params.product_pitch + rank;
#pragma unroll
    for (int i = 0; i < kSlabRows / 4; ++i) {
      Fragment<float, Operand::kOwn> own;
#pragma unroll
      for (int j = 0; j < Operand::kOwn; ++j) own.values[j] = factor_.total(sums[i / 2], j, i % 2);
      const int further = i / 2 * 8 + i % 2;
      if (further < rows)
        *reinterpret_cast<decltype(own)*>(to + further * params.product_pitch) = own;
    }
  }

 private:
  static constexpr int kSteps = kBlockCols / kBand;
  using Operand = RankOperand<T, kRanks, kSteps>;

  // All loads are in flight together.
  template <class Element>
  static LOWRANK_DEVICE void load(const StagedParams& params, typename Operand::Values& values) {
    const Matrix& factor = params.factor;
    const int first = first_column() + Operand::place(0);
    const int rank = Operand::first_rank();
    const Element* from =
        static_cast<const Element*>(factor.data) + BatchCoord{}.offset(factor, first, rank);
    Element loaded[kSteps][4][Operand::kOwn];
#pragma unroll
    for (int octet = 0; octet < 2 * kSteps; ++octet, from += 8 * factor.row_stride) {
#pragma unroll
      for (int i = 0; i < 2 * Operand::kOwn; ++i) {
        const bool inside = first + 8 * octet < params.cols && rank + i / 2 < params.rank;
        loaded[octet / 2][octet % 2 * 2 + i % 2][i / 2] =
            inside ? from[i % 2 * factor.row_stride + i / 2 * factor.col_stride] : Element{};
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i)
      values[i / 4][i % 4] = Fragment<float, Operand::kOwn>::of(loaded[i / 4][i % 4]);
  }

  Operand factor_;
};

// dx = u B, for a group's half of the column block. In shared memory each column of the factor has
// its high limbs and then its low ones. The columns are in the order that gives a lane its
// OwnChunks.
template <int kRanks>
class DxProduct {
 public:
  using Sums = float[kGroupCols / 8][4];

  // A thread brings one column.
  static LOWRANK_DEVICE void load_factor(const StagedParams& params) {
    constexpr int kAtOnce = 32;
    const unsigned col = thread_id();
    const int line = col / 32 * 32 + col % 8 / 2 * 8 + col % 32 / 8 * 2 + col % 2;
    const auto chunk_at = [&](int byte) {
      return shared_at<uint4>(params.tiling.factor_offset + line * kCacheLineBytes +
                              (place_of(byte) ^ line % 8 * kChunkBytes));
    };
    const int own = first_column() + thread_id();
#pragma unroll 1
    for (int first = 0; first < kRanks; first += kAtOnce) {
      float values[kAtOnce];
      const int64_t start = BatchCoord{}.offset(params.factor, own, first);
      const int left = own < params.cols ? params.rank - first : 0;
      read_elements(params.factor, values, [&](int i) {
        return ElementPlace{start + i * params.factor.col_stride, i < left};
      });
#pragma unroll
      for (int rank = 0; rank < kAtOnce; rank += 8) {
        Split limbs[4];
#pragma unroll
        for (int i = 0; i < 4; ++i)
          limbs[i] = Split::of({values[rank + 2 * i], values[rank + 2 * i + 1]});
        *chunk_at(2 * (first + rank)) = high_limbs(limbs);
        *chunk_at(2 * (kRanks + first + rank)) = low_limbs(limbs);
      }
    }
    ptx::fence_proxy_async();
    __syncthreads();
  }

  static LOWRANK_DEVICE void multiply(const StagedParams& params, int stage, Sums& sums) {
    constexpr int kSteps = kRanks / kRankStep;
    uint4 high[kSteps];
    uint4 low[kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      Split limbs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int rank = step * kRankStep + i / 2 * 8 + 2 * lane_in_quad();
        const auto pair = read_ranks<float, kRanks, 2>(stage, OwnChunk(i % 2).row, rank);
        limbs[i] = Split::of({pair.values[0], pair.values[1]});
      }
      high[step] = high_limbs(limbs), low[step] = low_limbs(limbs);
      ptx::finish_before_wgmma(high[step]), ptx::finish_before_wgmma(low[step]);
    }
    const uint32_t factor = ptx::wgmma_address(
        shared_at<char>(params.tiling.factor_offset + warp_group() * kGroupCols * kCacheLineBytes));
    const auto from = [&](int rank) { return factor + place_of(2 * rank) / kChunkBytes; };
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      ptx::wgmma<BFloat16>(sums, high[step], from(step * kRankStep));
      ptx::wgmma<BFloat16>(sums, low[step], from(step * kRankStep));
      ptx::wgmma<BFloat16>(sums, high[step], from(kRanks + step * kRankStep));
    }
    ptx::wgmma_commit_and_wait(sums);
  }

  // The lane's chunk with that number.
  template <class T>
  static LOWRANK_DEVICE uint4 chunk(const Sums& sums, int number, float scale) {
    const auto pair = [&](int i) {
      const float* two = sums[number / 2 * 4 + i] + number % 2 * 2;
      return narrow_pair<T>(scale * two[0], scale * two[1]);
    };
    return {pair(0), pair(1), pair(2), pair(3)};
  }

 private:
  // Where that byte of the first column lies. A panel has a cache line of each.
  static LOWRANK_DEVICE int place_of(int byte) {
    return byte / kCacheLineBytes * kBlockCols * kCacheLineBytes + byte % kCacheLineBytes;
  }
};

}  // namespace lowrank::backward
