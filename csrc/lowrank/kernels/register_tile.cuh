// A warp's share of a staged tile, on the ordinary cores. Each lane sums 4 rows x kVectors vectors
// over every fourth depth, so one read of shared memory feeds several multiplications.
#pragma once

#include "lowrank/kernels/reduce.cuh"
#include "lowrank/kernels/staging.cuh"

namespace lowrank {

template <class T, int kVectors>
class RegisterTile {
 public:
  using Element = T;

  template <class X>
  LOWRANK_DEVICE void multiply(const SharedMatrix& factor, const SharedMatrix& x, int depth,
                               const WarpShare& share) {
    if (share.rows > kWarpRows / 2) return multiply_rows<X, kRows>(factor, x, depth, share);
    multiply_rows<X, kRows / 2>(factor, x, depth, share);
  }

  LOWRANK_DEVICE void store(const TileSums<Sum<T>>& sums, const WarpShare& share) {
    // The butterfly leaves each of the kRows lanes with one row.
    const int row = lane_id() / kRows + (lane_id() % 2 * 2 + lane_id() / 2 % 2) * kRowStep;
#pragma unroll
    for (int j = 0; j < kVectors; ++j) {
      if (j % kRun == 0 && j >= share.vectors) break;
      butterfly<kRows>(sum_[j], 1, kRows, [&](int, Sum<T> total) {
        if (row < share.rows && j < share.vectors) sums.at(share.part, j, share.row + row) = total;
      });
    }
  }

 private:
  static constexpr int kRows = 4;  // Also the lanes that share a row.
  static constexpr int kRowStep = kWarpRows / kRows;
  static constexpr int kRun = 4;  // Vectors that are skipped together, by a branch.

  // Rows and vectors past the end read the image's padding. Their sums are dropped.
  template <class X, int kUsed>
  LOWRANK_DEVICE void multiply_rows(const SharedMatrix& factor, const SharedMatrix& x, int depth,
                                    const WarpShare& share) {
    constexpr int kUnroll = kVectors > kRun ? 1 : 4;
    const int row = share.row + lane_id() / kRows;
#pragma unroll kUnroll
    for (int at = share.part * kRows + lane_id() % kRows; at < depth; at += share.parts * kRows) {
      Sum<T> values[kUsed];
#pragma unroll
      for (int i = 0; i < kUsed; ++i) {
        values[i] = static_cast<Sum<T>>(factor.at<T>(row + i * kRowStep, at));
      }
#pragma unroll
      for (int j = 0; j < kVectors; ++j) {
        if (j > 0 && j % kRun == 0 && j >= share.vectors) break;
        const auto weight = static_cast<Sum<T>>(x.at<X>(j, at));
#pragma unroll
        for (int i = 0; i < kUsed; ++i) sum_[j][i] += values[i] * weight;
      }
    }
  }

  Sum<T> sum_[kVectors][kRows] = {};
};

}  // namespace lowrank
