#include "lowrank/shape.h"

#include <algorithm>

namespace lowrank {
namespace {

// `matrix` has `outer` rows of `depth` columns.
Layout layout_of(const Matrix& matrix, int64_t outer, int64_t depth, bool depth_major) {
  const auto on_word = [&](int64_t stride) {
    return stride * size_of(matrix.type) % kWordBytes == 0;
  };
  Layout layout;
  layout.depth_major = depth_major;
  layout.line_stride = depth_major ? matrix.col_stride : matrix.row_stride;
  layout.span = (outer - 1) * matrix.row_stride + (depth - 1) * matrix.col_stride + 1;
  layout.contiguous =
      depth_major ? matrix.row_stride == 1 || outer == 1 : matrix.col_stride == 1 || depth == 1;
  layout.problems_aligned = reinterpret_cast<uintptr_t>(matrix.data) % kWordBytes == 0 &&
                            std::ranges::all_of(matrix.batch_stride, on_word);
  layout.aligned = layout.problems_aligned && on_word(layout.line_stride);
  return layout;
}

bool is_depth_major(const Matrix& matrix, int64_t outer, int64_t depth) {
  return matrix.row_stride == 1 && outer > 1 && (matrix.col_stride != 1 || depth == 1);
}

// The pair of the largest rank sets the orientation. If another lies the other way, the list is not
// contiguous.
Layout layout_of_list(const Problem& problem, Phase phase) {
  const auto matrix_of = [&](const Pair& pair) {
    const Pair::Factor& factor = pair.factor[phase];
    return Matrix{const_cast<void*>(factor.data),
                  factor.row_stride,
                  factor.col_stride,
                  {},
                  problem.factor[phase].type};
  };
  const int64_t rows = problem.rows(phase);
  const int64_t depth = problem.depth(phase);
  const Pair& largest = *std::ranges::max_element(problem.list, {}, &Pair::rank);
  Layout layout;
  layout.depth_major = is_depth_major(matrix_of(largest), rows, depth);
  for (const Pair& pair : problem.list) {
    if (pair.rank == 0) continue;
    const Layout own = layout_of(matrix_of(pair), phase == kDown ? pair.rank : rows,
                                 phase == kDown ? depth : pair.rank, layout.depth_major);
    const int64_t bytes = pair.rank * size_of(problem.factor[phase].type);
    layout.contiguous &= own.contiguous;
    layout.aligned &=
        own.aligned && (phase == kDown || layout.depth_major || bytes % kWordBytes == 0);
    layout.line_stride |= own.line_stride;
  }
  return layout;
}

}  // namespace

Shape shape_of(const Problem& problem) {
  Shape shape;
  shape.n = problem.n;
  shape.k = problem.k;
  shape.m = problem.m;
  shape.vectors = problem.vectors;
  shape.batch = problem.batch[0] * problem.batch[1];
  shape.flat_batch = problem.batch[0] == 1;
  shape.factor_type = problem.factor[kDown].type;
  shape.vector_type = problem.x.type;
  shape.indexed = problem.index.data != nullptr;
  shape.pairs = problem.list.empty() ? problem.index.pairs
                                     : std::min<int64_t>(problem.index.pairs, kPairsPerLaunch);
  for (const Phase phase : {kDown, kUp}) {
    const Matrix& factor = problem.factor[phase];
    const int64_t rows = problem.rows(phase);
    const int64_t depth = problem.depth(phase);
    shape.factor[phase] = problem.list.empty()
                              ? layout_of(factor, rows, depth, is_depth_major(factor, rows, depth))
                              : layout_of_list(problem, phase);
  }
  if (shape.indexed && problem.list.empty()) {
    shape.factor[kDown].span += (shape.pairs - 1) * problem.factor[kDown].batch_stride[1];
  }
  Matrix vectors = problem.x;
  std::swap(vectors.row_stride, vectors.col_stride);
  if (problem.vectors == 1) vectors.row_stride = 0;
  shape.x = layout_of(vectors, problem.vectors, problem.m,
                      is_depth_major(vectors, problem.vectors, problem.m));
  shape.interleaved = !shape.indexed && problem.vectors > 1 && problem.x.col_stride == 1 &&
                      problem.x.row_stride >= problem.vectors &&
                      problem.x.row_stride <= kMaxInterleave;
  return shape;
}

}  // namespace lowrank
