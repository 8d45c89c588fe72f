// A power of 2 that brings the largest of some float32 values to the top of float16's range.
#pragma once

#include "lowrank/blocks/elements.cuh"

namespace lowrank {

struct Float16Scale {
  static constexpr int kBias = 127;
  static constexpr int kTop = 14;  // The exponent that the largest value gets.

  int exponent = kTop + 1;  // Of the largest value, and biased.

  LOWRANK_DEVICE void fit(float value) {
    exponent = max(exponent, static_cast<int>(__float_as_uint(fabsf(value)) >> 23));
  }

  LOWRANK_DEVICE float factor() const {
    return __uint_as_float((2 * kBias + kTop - exponent) << 23);
  }
  LOWRANK_DEVICE float inverse() const { return __uint_as_float((exponent - kTop) << 23); }
};

}  // namespace lowrank
