// The passes on sm_90, for one pair. blockIdx.x is the column block.
#pragma once

#include "lowrank/blocks/epilogue.cuh"
#include "lowrank/kernels/backward/slab_products.cuh"

namespace lowrank::backward {

// One group of warps computes the parts of u, and the other dA. Either may not be wanted.
template <class T, int kRanks>
__global__ __launch_bounds__(kGemmThreads, 1) void staged_dy_pass_kernel(
    const __grid_constant__ StagedParams params) {
  if constexpr (tma::kAvailable) {
    const SlabRing ring(params);
    const int group = warp_group();
    if (group == 0 && params.product != nullptr) {
      const UProduct<T, kRanks> u(params);
      ring.for_each([&](int stage, int top) { u.store(params, stage, top); });
    } else if (group == 1 && params.gradient.data != nullptr) {
      GradientProduct<T, kRanks, 2> gradient;
      ring.for_each([&](int stage, int /*top*/) { gradient.add(params, stage, 0); });
      gradient.store(params, 0, scale_of<float>(params.epilogue, 0));
    } else {
      ring.for_each([](int /*stage*/, int /*top*/) {});
    }
  }
}

// Each group computes dB for its half of the column block, and dx if that is wanted.
template <class T, int kRanks>
__global__ __launch_bounds__(kGemmThreads, 1) void staged_x_pass_kernel(
    const __grid_constant__ StagedParams params) {
  if constexpr (tma::kAvailable) {
    using Dx = DxProduct<kRanks>;
    const SlabRing ring(params);
    const DropoutMask dropout(params.dropout);
    const int group = warp_group();
    const float scale = scale_of<float>(params.epilogue, 0) * params.dropout.scale;
    T* const dx = static_cast<T*>(params.product);
    if (dx != nullptr) Dx::load_factor(params);
    GradientProduct<T, kRanks, 1> gradient;
    ring.for_each([&](int stage, int top) {
      typename Dx::Sums sums = {};
      if (dx != nullptr) Dx::multiply(params, stage, sums);
      const auto store = [&](int number, uint4 mask) {
        const OwnChunk own(number);
        const int row = top + own.row;
        const int col = first_column() + own.col;
        const uint4 chunk = masked(Dx::template chunk<T>(sums, number, scale), mask);
        if (dx != nullptr && row < params.rows && col < params.cols)
          *reinterpret_cast<uint4*>(dx + times(row, params.cols) + col) = chunk;
      };
      if (params.dropout.seed != nullptr) {
        drop(params, dropout, stage, top, store);
      } else if (dx != nullptr) {
#pragma unroll
        for (int number = 0; number < OwnChunk::kCount; ++number)
          store(number, {~0U, ~0U, ~0U, ~0U});
      }
      gradient.add(params, stage, group);
    });
    gradient.store(params, group, scale);
  }
}

}  // namespace lowrank::backward
