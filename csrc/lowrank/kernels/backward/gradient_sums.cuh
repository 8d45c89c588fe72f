#pragma once

#include "lowrank/kernels/backward/params.h"
#include "lowrank/kernels/backward/slab.cuh"

namespace lowrank::backward {

// In the factor and in the gradient, a lane has this rank of each step and the next but one.
LOWRANK_DEVICE int lane_rank() { return quad_id() / 2 * 4 + quad_id() % 2; }

// A warp's 32 columns of a factor's gradient, for kSteps steps of ranks.
template <class T, int kSteps>
class GradientSums {
 public:
  // Takes that band of the slab, whose two chunks are given.
  LOWRANK_DEVICE void add(int band, const uint4* chunks, int steps) {
    Limbs<T, true> columns[4][2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint4& own = chunks[half];
      const uint4 turned{ptx::movmatrix(own.x), ptx::movmatrix(own.y), ptx::movmatrix(own.z),
                         ptx::movmatrix(own.w)};
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) columns[pair][half] = Limbs<T, true>::at(&turned, pair);
    }
#pragma unroll
    for (int step = 0; step < kSteps && step < steps; ++step) {
      Split rank_matrix[4];
      RankSlab(step).read(RankSlab::kRanksByRows, band, rank_matrix);
#pragma unroll
      for (int pair = 0; pair < 4; ++pair)
        mma_limbs<BFloat16>(sums_[step][pair], rank_matrix, columns[pair]);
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
