#include "lowrank/core/shape.h"

#include <algorithm>

#include "lowrank/core/math.h"

namespace lowrank {
namespace {

// `matrix` has `outer` rows of `cols` columns.
Layout layout_of(const Matrix& matrix, int64_t outer, int64_t cols, bool column_major) {
  const auto on_chunk = [&](int64_t stride) {
    return stride * size_of(matrix.type) % kChunkBytes == 0;
  };
  Layout layout;
  layout.column_major = column_major;
  layout.line_stride = column_major ? matrix.col_stride : matrix.row_stride;
  layout.span = (outer - 1) * matrix.row_stride + (cols - 1) * matrix.col_stride + 1;
  layout.contiguous =
      column_major ? matrix.row_stride == 1 || outer == 1 : matrix.col_stride == 1 || cols == 1;
  layout.problems_aligned = reinterpret_cast<uintptr_t>(matrix.data) % kChunkBytes == 0 &&
                            std::ranges::all_of(matrix.batch_stride, on_chunk);
  layout.aligned = layout.problems_aligned && on_chunk(layout.line_stride);
  return layout;
}

bool is_column_major(const Matrix& matrix, int64_t outer, int64_t cols) {
  return matrix.row_stride == 1 && outer > 1 && (matrix.col_stride != 1 || cols == 1);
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
  const int64_t cols = problem.cols(phase);
  const Pair& largest = *std::ranges::max_element(problem.list, {}, &Pair::rank);
  Layout layout;
  layout.column_major = is_column_major(matrix_of(largest), rows, cols);
  for (const Pair& pair : problem.list) {
    if (pair.rank == 0) continue;
    const Layout own = layout_of(matrix_of(pair), phase == kDown ? pair.rank : rows,
                                 phase == kDown ? cols : pair.rank, layout.column_major);
    const int64_t bytes = pair.rank * size_of(problem.factor[phase].type);
    layout.contiguous &= own.contiguous;
    layout.aligned &=
        own.aligned && (phase == kDown || layout.column_major || bytes % kChunkBytes == 0);
    layout.line_stride |= own.line_stride;
  }
  return layout;
}

// Slices are only ever read by rows. Their span is the least of any.
Layout layout_of_slices(const Problem& problem, Phase phase) {
  const DType type = problem.factor[phase].type;
  Layout layout{.span = INT64_MAX};
  for (const Slice& slice : problem.slices) {
    const Pair::Factor& factor = slice.pair.factor[phase];
    const int64_t rank = slice.pair.rank;
    if (rank == 0) {
      layout.span = 0;
      continue;
    }
    const Matrix matrix{const_cast<void*>(factor.data),
                        factor.row_stride,
                        factor.col_stride,
                        {0, slice.pair_stride[phase]},
                        type};
    const Layout own = layout_of(matrix, phase == kDown ? rank : slice.rows,
                                 phase == kDown ? problem.m : rank, false);
    layout.contiguous &= own.contiguous;
    layout.aligned &= own.aligned && (phase == kDown || rank * size_of(type) % kChunkBytes == 0);
    layout.span = std::min(layout.span, own.span + std::max<int64_t>(0, problem.index.pairs - 1) *
                                                       slice.pair_stride[phase]);
  }
  return layout;
}

bool has_tidy_ranks(const Problem& problem, const Layout& up) {
  const auto is_tidy = [&](const Pair& pair, int64_t rows, int64_t pair_stride) {
    const int64_t stride = pair.factor[kUp].row_stride;
    const bool is_stack = problem.list.empty() && problem.index.pairs > 1;
    return pair.rank == 0 || (pair.rank % kRankMultiple == 0 && stride >= pair.rank &&
                              stride <= kMaxExtent && (!is_stack || pair_stride / stride >= rows));
  };
  if (!up.has_aligned_rows()) return false;
  if (problem.list.empty() && problem.slices.empty()) {
    const Matrix& a = problem.factor[kUp];
    return is_tidy({{{{}, {a.data, a.row_stride}}}, 1, problem.k}, problem.n, a.batch_stride[1]);
  }
  return std::ranges::all_of(problem.list, [&](const Pair& pair) { return is_tidy(pair, 0, 0); }) &&
         std::ranges::all_of(problem.slices, [&](const Slice& slice) {
           return is_tidy(slice.pair, slice.rows, slice.pair_stride[kUp]);
         });
}

}  // namespace

Layout layout_of(const Matrix& matrix, int64_t rows, int64_t cols) {
  return layout_of(matrix, rows, cols, is_column_major(matrix, rows, cols));
}

bool has_aligned_columns(const Matrix& matrix) {
  return matrix.data == nullptr ||
         (matrix.row_stride == 1 && layout_of(matrix, 1, 1, true).aligned);
}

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
  shape.pairs = problem.index.pairs;
  shape.is_list = !problem.list.empty();
  shape.index_repeat = problem.index.repeat;
  shape.has_runs = problem.index.has_runs;
  shape.has_true_ranks = problem.ranks.data != nullptr;
  shape.sums_slices = problem.sums_slices;
  shape.is_nonlinear = problem.nonlinearity.is_present;
  shape.has_norm = problem.nonlinearity.norm_weight.data != nullptr;
  shape.has_activation = problem.nonlinearity.activation != Activation::kNone;
  shape.has_middle = problem.middle.data != nullptr;
  shape.has_diagonal = problem.diagonal.data != nullptr || problem.shift != 0;
  shape.has_bias = problem.bias.data != nullptr;
  shape.saves = problem.saved.data != nullptr;
  shape.is_callers_y = problem.is_callers_y;
  shape.has_batched_factors = problem.has_batched_factors;
  shape.is_irregular = problem.is_irregular;
  shape.slices = std::ssize(problem.slices);
  shape.total_rank = problem.slices.empty() ? round_up(problem.k, kRankMultiple) : 0;
  shape.widest = problem.slices.empty() ? problem.n : 0;
  for (const Slice& slice : problem.slices) {
    shape.widest = std::max(shape.widest, slice.rows);
    shape.total_rank += round_up(slice.pair.rank, kRankMultiple);
  }
  shape.drops = problem.dropout.seed != nullptr;
  shape.has_add = problem.add.data != nullptr;
  const auto is_whole = [&](int64_t rows) {
    return rows * size_of(problem.y.type) % kChunkBytes == 0;
  };
  shape.aligned_result = has_aligned_columns(problem.y) && has_aligned_columns(problem.add) &&
                         is_whole(problem.n) &&
                         std::ranges::all_of(problem.slices, is_whole, &Slice::rows);
  shape.has_weight = problem.weight.data != nullptr;
  if (shape.has_weight) shape.weight = layout_of(problem.weight, problem.n, problem.m);
  if (shape.has_weight && problem.quantization.table != nullptr) {
    shape.weight_block = int64_t{1} << problem.quantization.block_log2;
    shape.weight.aligned &= problem.m % (2 * int64_t{kChunkBytes}) == 0;
  }
  for (const Phase phase : {kDown, kUp}) {
    const Matrix& factor = problem.factor[phase];
    const int64_t rows = problem.rows(phase);
    const int64_t cols = problem.cols(phase);
    shape.factor[phase] = shape.slices > 0       ? layout_of_slices(problem, phase)
                          : problem.list.empty() ? layout_of(factor, rows, cols)
                                                 : layout_of_list(problem, phase);
  }
  if (shape.indexed && problem.list.empty() && shape.slices == 0) {
    shape.factor[kDown].span += (shape.pairs - 1) * problem.factor[kDown].batch_stride[1];
  }
  shape.has_tidy_ranks = shape.has_weight && has_tidy_ranks(problem, shape.factor[kUp]);
  Matrix vectors = transposed(problem.x);
  if (problem.vectors == 1) vectors.row_stride = 0;
  shape.x = layout_of(vectors, problem.vectors, problem.m);
  shape.interleaved = !shape.indexed && problem.vectors > 1 && problem.x.col_stride == 1 &&
                      problem.x.row_stride >= problem.vectors &&
                      problem.x.row_stride <= kMaxInterleave;
  return shape.is_down_only() ? down_projection_of(shape) : shape;
}

Shape down_projection_of(Shape shape) {
  shape.n = shape.widest = 0;
  shape.saves = shape.aligned_result = true;
  shape.has_add = shape.has_bias = shape.is_callers_y = false;
  // No A is read, but cuBLAS is as slow to write rows of an odd rank as to read them.
  shape.factor[kUp] = {.aligned = shape.k % kRankMultiple == 0};
  return without_weight(shape);
}

// With its bias and `add`, and factors of rank 0.
Shape base_layer_of(const Shape& shape) {
  return {.n = shape.n,
          .m = shape.m,
          .vectors = shape.vectors,
          .widest = shape.n,
          .weight_block = shape.weight_block,
          .x = shape.x,
          .weight = shape.weight,
          .factor_type = shape.factor_type,
          .vector_type = shape.vector_type,
          .has_weight = true,
          .has_add = shape.has_add,
          .aligned_result = shape.aligned_result,
          .has_bias = shape.has_bias};
}

Shape without_weight(Shape shape) {
  shape.has_weight = shape.has_tidy_ranks = false;
  shape.weight = {};
  shape.weight_block = 0;
  return shape;
}

Shape with_new_x(Shape shape) {
  const Matrix rows{nullptr, shape.vectors > 1 ? shape.m : 0, 1, {}, shape.vector_type};
  shape.x = layout_of(rows, shape.vectors, shape.m);
  shape.interleaved = false;
  return shape;
}

}  // namespace lowrank
