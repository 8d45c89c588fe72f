// What the kernels of kernels/thin/strips.cuh are compiled for.
#pragma once

#include <algorithm>
#include <array>
#include <optional>

#include "lowrank/core/shape.h"

namespace lowrank {

struct ThinInstance {
  DType factor;
  DType x;
  int ranks;  // At most.
};

// For each pair of types, from the smallest to the largest.
inline constexpr auto kThinInstances = [] {
  using enum DType;
  return std::to_array<ThinInstance>({
      {kBFloat16, kBFloat16, 16},
      {kBFloat16, kBFloat16, 32},
      {kBFloat16, kBFloat16, 64},
      {kFloat16, kFloat16, 16},
      {kFloat16, kFloat16, 32},
      {kFloat16, kFloat16, 64},
      {kFloat32, kBFloat16, 16},
      {kFloat32, kBFloat16, 32},
      {kFloat32, kBFloat16, 64},
      {kFloat32, kFloat16, 16},
      {kFloat32, kFloat16, 32},
      {kFloat32, kFloat16, 64},
  });
}();

// The floats between two vectors' sums in shared memory. It spreads a warp's sums over all banks.
constexpr int sums_pitch(int ranks) { return ranks + 8; }

// The row of that table. Empty unless all operands but A are rows of whole, aligned chunks, and one
// launch takes all pairs.
inline std::optional<int> find_thin_instance(const Shape& shape, const Device& device) {
  const auto* found = std::ranges::find_if(kThinInstances, [&](const ThinInstance& one) {
    return one.factor == shape.factor_type && one.x == shape.vector_type && one.ranks >= shape.k;
  });
  const bool is_aligned = shape.x.has_aligned_rows() && shape.factor[kDown].has_aligned_rows() &&
                          shape.aligned_result &&
                          shape.m * size_of(shape.vector_type) % kChunkBytes == 0;
  if (found == kThinInstances.end() || !is_aligned || !shape.suits_gemm(device) || shape.m == 0 ||
      shape.has_weight || shape.takes_several_launches()) {
    return std::nullopt;
  }
  return static_cast<int>(found - kThinInstances.begin());
}

}  // namespace lowrank
