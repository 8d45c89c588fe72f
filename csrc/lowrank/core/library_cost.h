// What PyTorch would take, for the planners to compare with.
#pragma once

#include <algorithm>

#include "lowrank/core/shape.h"

namespace lowrank {

// For two cuBLAS calls: near the least that they take, since their time varies widely by shape.
// The constants are from an H100.
inline double library_microseconds(const Shape& shape, const Device& device) {
  const auto real = [](int64_t value) { return static_cast<double>(value); };
  const int size = size_of(shape.factor_type);
  const double elements = real(shape.batch) * real(shape.n + shape.m);
  const double at_peak =
      device.microseconds_to_move(elements * real(shape.k + shape.vectors) * size);
  // Two launches, of which a long B's is split and then summed.
  const double launches = 4.5 + 2.5 * std::min(1.0, real(shape.m) / 4096);
  if (size == 4) {  // No tensor cores, and a cast at each end for half-precision vectors.
    constexpr double kFlopsPerSmMicrosecond = 380e3;
    const double flops = 2 * elements * real(shape.k * shape.vectors);
    return 1.2 * (launches + at_peak / 0.6 + flops / (kFlopsPerSmMicrosecond * device.sms)) +
           (shape.vector_type == shape.factor_type ? 0 : 4);
  }
  const bool aligned = size == 8 || (shape.factor[kDown].aligned && shape.factor[kUp].aligned);
  const double fixup = shape.factor_type == DType::kFloat16 ? 2.7 : 0;
  return (launches + at_peak / 0.865) * (aligned ? 1 : 1.3) + fixup;
}

}  // namespace lowrank
