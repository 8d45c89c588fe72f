// All that the planner may know of a problem: no pointers, so equal shapes share one plan.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "lowrank/core/device.h"
#include "lowrank/core/math.h"
#include "lowrank/core/problem.h"

namespace lowrank {

// Vectors that are columns are read by chunks while their rows are no longer than this.
inline constexpr int kMaxInterleave = 64;

// A rank up to this is small: with many vectors, the bytes of x and y are then what counts.
inline constexpr int kMaxSmallRank = 64;

// An operand is a set of lines, each running along its most nearly contiguous dimension.
struct Layout {
  int64_t line_stride = 0;    // In elements. For a list, the bits of all its strides.
  int64_t span = 0;           // Elements from the first to the last of one matrix, or of B's stack.
  bool column_major = false;  // A line is a column of a factor, or one element of all vectors.
  bool contiguous = true;     // The elements of a line are adjacent.
  bool aligned = true;        // Every line starts on a chunk.
  bool problems_aligned = true;  // The matrix of every problem does.

  bool operator==(const Layout&) const = default;

  bool has_rows() const { return contiguous && !column_major; }
  bool has_aligned_rows() const { return has_rows() && aligned; }
};

struct Shape {
  int64_t n = 0;
  int64_t k = 0;
  int64_t m = 0;
  int64_t vectors = 1;
  int64_t batch = 1;
  int64_t pairs = 0;         // How many pairs an index chooses among.
  int64_t index_repeat = 1;  // The neighbouring vectors that share an entry of the index.
  int64_t slices = 0;
  int64_t widest = 0;        // The rows of the largest slice, or n without slices.
  int64_t total_rank = 0;    // It adds up the slices' ranks, each padded to kRankMultiple.
  int64_t weight_block = 0;  // The elements of a 4-bit weight that share a scale. 0 if it is dense.
  std::array<Layout, 2> factor{};
  Layout x;
  Layout weight;
  DType factor_type = DType::kFloat32;
  DType vector_type = DType::kFloat32;
  bool interleaved = false;  // X's rows are short runs of adjacent vectors.
  bool indexed = false;
  bool has_runs = false;  // As in Index.
  bool is_list = false;
  // Beside a weight: every rank is a multiple of kRankMultiple, and the rows of each A are aligned
  // and in order, without overlap.
  bool has_tidy_ranks = false;
  bool has_true_ranks = false;
  bool sums_slices = false;
  bool has_weight = false;
  bool has_add = false;
  // In Y and in `add`, each slice of a vector is whole, aligned chunks.
  bool aligned_result = false;
  bool drops = false;
  bool has_middle = false;
  bool is_nonlinear = false;
  bool has_norm = false;
  bool has_activation = false;
  bool has_diagonal = false;  // Or a `shift`.
  bool has_bias = false;
  bool saves = false;  // B X is wanted too.
  bool is_callers_y = false;
  bool has_batched_factors = false;
  bool is_irregular = false;
  bool flat_batch = true;  // One stride leads from each problem to the next.

  bool operator==(const Shape&) const = default;

  bool is_quantized() const { return weight_block > 0; }
  bool is_down_only() const { return n == 0 && saves; }
  // Whether this is only the low-rank product, of one A and B or of an index's choice.
  bool is_one_product() const { return !has_weight && !drops && slices == 0; }
  // Whether blocks/gemm.cuh can compute it.
  bool suits_gemm(const Device& device) const {
    return device.has_tensor_cores() && is_half(vector_type) && batch == 1 && !has_middle &&
           !has_diagonal;
  }
  bool takes_several_launches() const { return is_list && pairs > kPairsPerLaunch; }
  int64_t pairs_per_launch() const { return takes_several_launches() ? kPairsPerLaunch : pairs; }
  // The pairs in use, if an index spreads the vectors evenly.
  int64_t groups() const { return indexed ? std::min(pairs, ceil_div(vectors, index_repeat)) : 1; }
  int64_t rows(Phase phase) const { return phase == kDown ? k : widest; }
  int64_t cols(Phase phase) const { return phase == kDown ? m : k; }
  int64_t factor_bytes(Phase phase) const {
    return rows(phase) * cols(phase) * size_of(factor_type);
  }
};

// Only the device knows true ranks. Grids and costs are made for a quarter of the padded one.
inline int64_t expected_rank(const Shape& shape) {
  return shape.has_true_ranks ? std::min(shape.k, std::max<int64_t>(16, shape.k / 4)) : shape.k;
}

// Whether each column is contiguous and starts on a chunk. That holds of an absent matrix too.
bool has_aligned_columns(const Matrix& matrix);

// The layout of a matrix with so many rows and columns, along whichever of them is contiguous.
Layout layout_of(const Matrix& matrix, int64_t rows, int64_t cols);

Shape shape_of(const Problem& problem);

// The shapes of the problems that a route's steps leave. A new array is contiguous and aligned.
Shape down_projection_of(Shape shape);
Shape base_layer_of(const Shape& shape);
Shape without_weight(Shape shape);
Shape with_new_x(Shape shape);

}  // namespace lowrank
