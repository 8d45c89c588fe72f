// What the backward pass of y = weight x + scale * A B dropout(x) is to compute, for half-precision
// vectors, and all that its planner may know of that.
#pragma once

#include "lowrank/core/shape.h"

namespace lowrank {

// The entries of an index, sorted. Without one, all vectors use the first pair.
struct SortedEntries {
  const int64_t* order = nullptr;
  const int64_t* starts = nullptr;  // In `order`, of each value from -1 up to `pairs`.
  int repeat = 1;                   // The vectors of an entry.
};

// As in Problem, the vectors are the columns of a Matrix. What no wanted gradient is computed from
// may be absent.
struct BackwardProblem {
  int64_t n = 0;
  int64_t k = 0;
  int64_t m = 0;
  int64_t vectors = 0;
  int64_t pairs = 1;
  std::array<Matrix, 2> factor{};  // By phase. Stacks step by batch_stride[1].
  Matrix weight;
  Matrix dy;
  Matrix x;
  Matrix t;  // B dropout(x), of any type but float64.
  double scale = 1;
  Matrix scales;
  Dropout dropout;
  bool indexed = false;
  SortedEntries sorted;  // Only a launch needs it.
  // The results are contiguous, and null where they are not wanted.
  std::array<void*, 2> gradient{};  // They have the factors' type.
  void* dx = nullptr;
};

struct BackwardShape {
  int64_t n = 0;
  int64_t k = 0;
  int64_t m = 0;
  int64_t vectors = 0;
  int64_t pairs = 1;
  // With a row for each vector.
  Layout dy;
  Layout x;
  Layout t;
  Layout transposed_weight;
  DType factor_type = DType::kFloat32;
  DType vector_type = DType::kFloat32;
  DType t_type = DType::kFloat32;
  bool indexed = false;
  bool drops = false;
  bool has_weight = false;
  std::array<bool, 2> wants_gradient{};  // By phase.
  bool wants_dx = false;

  bool operator==(const BackwardShape&) const = default;

  bool passes_x() const { return wants_gradient[kDown] || wants_dx; }
};

inline BackwardShape shape_of(const BackwardProblem& problem) {
  const auto rows_of = [&](const Matrix& vectors, int64_t length) {
    return vectors.data == nullptr ? Layout{.line_stride = length}
                                   : layout_of(transposed(vectors), problem.vectors, length);
  };
  return {.n = problem.n,
          .k = problem.k,
          .m = problem.m,
          .vectors = problem.vectors,
          .pairs = problem.pairs,
          .dy = rows_of(problem.dy, problem.n),
          .x = rows_of(problem.x, problem.m),
          .t = rows_of(problem.t, problem.k),
          .transposed_weight = layout_of(transposed(problem.weight), problem.m, problem.n),
          .factor_type = problem.factor[kUp].type,
          .vector_type = problem.dy.type,
          .t_type = problem.t.type,
          .indexed = problem.indexed,
          .drops = problem.dropout.seed != nullptr,
          .has_weight = problem.weight.data != nullptr,
          .wants_gradient = {problem.gradient[kDown] != nullptr, problem.gradient[kUp] != nullptr},
          .wants_dx = problem.dx != nullptr};
}

}  // namespace lowrank
