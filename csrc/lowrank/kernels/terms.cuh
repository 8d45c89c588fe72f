// The optional operands of the epilogue.
#pragma once

#include "lowrank/kernels/elements.cuh"

namespace lowrank {

template <class T>
LOWRANK_DEVICE Sum<T> scale_of(const Problem& problem, int64_t pair) {
  auto scale = static_cast<Sum<T>>(problem.scale);
  const Matrix& scales = problem.scales;
  if (scales.data == nullptr) return scale;
  // A scale may have any floating-point type, whatever the factors have.
  const int64_t offset = pair * scales.row_stride;
  if (scales.type != DType::kFloat64) return scale * read<float>(scales, offset);
  return scale * static_cast<Sum<T>>(read<double>(scales, offset));
}

// All that is added to one element of the scaled product.
template <class T>
LOWRANK_DEVICE Sum<T> terms_of(const Problem& problem, Place place, int row, int vector) {
  const auto element = [&](const Matrix& matrix, int col) {
    return matrix.data ? read<T>(matrix, place.offset(matrix, row, col)) : Sum<T>{0};
  };
  Sum<T> terms = element(problem.add, vector) + element(problem.bias, 0);
  if (problem.diagonal.data || problem.shift != 0) {
    terms += (element(problem.diagonal, 0) + static_cast<Sum<T>>(problem.shift)) *
             element(problem.x, vector);
  }
  return terms;
}

// B X is kept in the factors' type, but in float32 where float16 could overflow.
template <class T>
using Kept = std::conditional_t<std::is_same_v<T, Float16>, float, T>;

}  // namespace lowrank
