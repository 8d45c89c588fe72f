// A warp's share of a staged half-precision tile, on the tensor cores. The factor is the 16-row
// operand and the vectors are the 8 columns.
#pragma once

#include "lowrank/kernels/reduce.cuh"
#include "lowrank/kernels/staging.cuh"

namespace lowrank {

template <class T>
class TensorCoreTile {
 public:
  using Element = T;

  // X has T's type in the down phase and is float32 in the up phase.
  template <class X>
  LOWRANK_DEVICE void multiply(const SharedMatrix& factor, const SharedMatrix& x, int depth,
                               const WarpShare& share) {
#pragma unroll 1
    for (int at = share.part * kDepthStep; at < depth; at += share.parts * kDepthStep) {
      uint4 slab[kSlabs];
#pragma unroll
      for (int s = 0; s < kSlabs; ++s) {
        if (s == 0 || share.rows > s * 16) {
          slab[s] = fragment(factor, share.row + s * 16, share.rows - s * 16, at, depth - at);
        }
      }
      if constexpr (std::is_same_v<X, T>) {
        multiply_halves(slab, fragment(x, 0, share.vectors, at, depth - at), share);
      } else {
        multiply_tf32(slab, x, at, depth - at, share);
      }
    }
  }

  LOWRANK_DEVICE void store(const TileSums<float>& sums, const WarpShare& share) {
#pragma unroll
    for (int i = 0; i < kSlabs * kHalves * 4; ++i) {
      const int slab = i / 8;
      const int half = i / 4 % 2;
      const int row = slab * 16 + i % 4 / 2 * 8 + lane_id() / 4;
      const int vector = half * 8 + lane_id() % 4 * 2 + i % 2;
      if (row < share.rows && vector < share.vectors) {
        sums.at(share.part, vector, share.row + row) = sum_[slab][half][i % 4];
      }
    }
  }

 private:
  static constexpr int kSlabs = kWarpRows / 16;
  static constexpr int kHalves = 2;  // Of the 16 vectors.

  // A 16 x 16 piece, as mma wants its first operand: a lane holds two neighbouring depths of the
  // rows lane / 4 and 8 more, and the same 8 deeper. With 8 rows or fewer, they are read twice.
  static LOWRANK_DEVICE uint4 fragment(const SharedMatrix& matrix, int row, int rows, int at,
                                       int left) {
    const int lane = lane_id();
    const int lower = rows > 8 ? 8 : 0;
    const int pair = lane % 4 * 2;
    uint4 piece;
    if (!matrix.aligned) {
      const auto two = [&](int down, int deeper) {
        const int r = row + lane / 4 + down;
        const int d = at + pair + deeper;
        return matrix.at<uint16_t>(r, d) | uint32_t{matrix.at<uint16_t>(r, d + 1)} << 16;
      };
      piece = {two(0, 0), two(lower, 0), two(0, 8), two(lower, 8)};
    } else if (matrix.depth_major) {
      piece = ptx::load_matrices<true>(
          &matrix.at<T>(row + (lane & lower), at + lane / 16 * 8 + lane % 8));
    } else {
      piece = ptx::load_matrices<false>(
          &matrix.at<T>(row + (lane & lower) + lane % 8, at + lane / 16 * 8));
    }
    if (left < kDepthStep) {
      const uint32_t near = first_bytes((left - pair) * 2);
      const uint32_t far = first_bytes((left - pair - 8) * 2);
      piece = {piece.x & near, piece.y & near, piece.z & far, piece.w & far};
    }
    return piece;
  }

  LOWRANK_DEVICE void multiply_halves(const uint4 (&slab)[kSlabs], uint4 x,
                                      const WarpShare& share) {
#pragma unroll
    for (int s = 0; s < kSlabs; ++s) {
      if (s > 0 && share.rows <= s * 16) break;
      ptx::mma<T>(sum_[s][0], slab[s], x.x, x.z);
      if (share.vectors > 8) ptx::mma<T>(sum_[s][1], slab[s], x.y, x.w);
    }
  }

  // TF32 holds both half types exactly and has float32's range, so B X cannot overflow here. The
  // order of the depths within a step is free, as long as both operands agree.
  LOWRANK_DEVICE void multiply_tf32(const uint4 (&slab)[kSlabs], const SharedMatrix& x, int at,
                                    int left, const WarpShare& share) {
    const int pair = lane_id() % 4 * 2;
    uint32_t weight[kHalves][4];
#pragma unroll
    for (int i = 0; i < 2 * kHalves; ++i) {
      const int half = i / 2;
      const int deeper = pair + i % 2 * 8;
      if (half > 0 && share.vectors <= 8) break;
      const float2 two = x.at<float2>(half * 8 + lane_id() / 4, at + deeper);
      weight[half][i % 2 * 2] = ptx::round_to_tf32(deeper < left ? two.x : 0);
      weight[half][i % 2 * 2 + 1] = ptx::round_to_tf32(deeper + 1 < left ? two.y : 0);
    }
#pragma unroll
    for (int i = 0; i < 2 * kSlabs; ++i) {
      const int s = i / 2;
      const int step = i % 2;
      if (s > 0 && share.rows <= s * 16) break;
      const float2 upper = widen_pair<T>(step == 0 ? slab[s].x : slab[s].z);
      const float2 lower = widen_pair<T>(step == 0 ? slab[s].y : slab[s].w);
      const float values[] = {upper.x, lower.x, upper.y, lower.y};
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        if (half > 0 && share.vectors <= 8) break;
        ptx::mma<ptx::Tf32>(sum_[s][half], pack(values), weight[half][2 * step],
                            weight[half][2 * step + 1]);
      }
    }
  }

  float sum_[kSlabs][kHalves][4] = {};
};

}  // namespace lowrank
