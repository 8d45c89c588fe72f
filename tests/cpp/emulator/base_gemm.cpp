// Stands in for base_gemm's launch, whose TMA stores and copies to several blocks are not emulated.
// It lets the tests follow the routes that have that step.
#include "lowrank/kernels/base_gemm/base_gemm.h"

#include "lowrank/blocks/elements.cuh"

namespace lowrank::base_gemm {

void launch(const Operands& operands, const Plan& /*plan*/, const Context& /*context*/) {
  const auto dot = [](const Matrix& left, int64_t i, const Matrix& right, int64_t j,
                      int64_t count) {
    float sum = 0;
    for (int64_t col = 0; col < count; ++col) {
      sum += read<float>(left, BatchCoord{}.offset(left, i, col)) *
             read<float>(right, BatchCoord{}.offset(right, j, col));
    }
    return sum;
  };
  const auto& [vectors, n, k, m, x, weight, t, a, bias, scale, y] = operands;
  for (int64_t i = 0; i < vectors * n; ++i) {
    const float own = bias.data != nullptr ? read<float>(bias, i % n * bias.row_stride) : 0;
    write<float>({.data = y, .type = x.type}, i,
                 dot(x, i / n, weight, i % n, m) + own +
                     static_cast<float>(scale) * dot(t, i / n, a, i % n, k));
  }
}

}  // namespace lowrank::base_gemm
