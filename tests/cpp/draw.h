// Seeded random choices.
#pragma once

#include <algorithm>
#include <cmath>
#include <random>
#include <vector>

#include "lowrank/core/dtype.h"

namespace lowrank::testing {

struct Draw {
  std::mt19937 random;

  int between(int least, int most) { return std::uniform_int_distribution(least, most)(random); }
  bool one_in(int count) { return between(1, count) == 1; }
  DType type() { return static_cast<DType>(between(0, kDTypes.size() - 1)); }
  DType half_type() { return one_in(2) ? DType::kBFloat16 : DType::kFloat16; }

  // Log-uniform, and a multiple of 8 half of the time.
  int size(int most) {
    const double exponent = std::uniform_real_distribution(0.0, std::log(most + 1.0))(random);
    const auto value = static_cast<int>(std::exp(exponent));
    return one_in(2) && most >= 8 ? (value + 7) / 8 * 8 : value;
  }

  // One of those limits, a neighbour of it, or now and then a good deal more.
  int around(const std::vector<int>& limits, int step = 1) {
    const int limit = one_of(limits);
    return std::max(step,
                    one_in(5) ? limit + limit / 4 / step * step : limit + step * between(-1, 1));
  }

  template <class T>
  const T& one_of(const std::vector<T>& all) {
    return all[between(0, static_cast<int>(all.size()) - 1)];
  }
};

}  // namespace lowrank::testing
