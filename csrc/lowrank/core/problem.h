// What to compute:
//   Y = add + bias + weight X + scale * A diag(middle) B X + (diag(diagonal) + shift I) X.
// The columns of X are the vectors. For `linear` they are the rows of x. With n = 0 and a `saved`,
// it is B X alone.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "lowrank/core/dropout_mask.h"
#include "lowrank/core/dtype.h"

namespace lowrank {

// Kernels count rows, columns, vectors and pairs in 32 bits, and the bytes of a row too. This
// leaves room for both, and for rounding up to whole tiles. Offsets have 64 bits.
inline constexpr int64_t kMaxExtent = int64_t{1} << 27;
// A list travels in a kernel's parameters, this many pairs a launch.
inline constexpr int kPairsPerLaunch = 32;
inline constexpr int kMaxSlices = 8;

// A view of device memory, absent when `data` is null. Strides count elements and are not negative.
struct Matrix {
  void* data = nullptr;
  int64_t row_stride = 0;
  int64_t col_stride = 0;
  std::array<int64_t, 2> batch_stride{};
  DType type = DType::kFloat32;
};

constexpr Matrix transposed(const Matrix& matrix) {
  return {matrix.data, matrix.col_stride, matrix.row_stride, matrix.batch_stride, matrix.type};
}

// The two halves of the product, in the order in which they run: T = B X, then Y = A T.
enum Phase : uint8_t { kDown, kUp };

// One entry of a list of factors. A hole in the list has rank 0.
struct Pair {
  struct Factor {
    const void* data = nullptr;
    int64_t row_stride = 0;
    int64_t col_stride = 0;
  };
  std::array<Factor, 2> factor{};  // By phase: B, then A.
  double scale = 1;
  int64_t rank = 0;
};

// One of several projections of X, whose results lie one below the other in Y.
struct Slice {
  Pair pair;                             // With an index, the first of a stack.
  std::array<int64_t, 2> pair_stride{};  // By phase: from one factor of the stack to the next.
  int64_t rows = 0;                      // Its A has so many.
};

// Vector i uses the pair data[i / repeat * stride]. Without a list, the factors are stacks that
// step by batch_stride[1].
struct Index {
  const void* data = nullptr;
  int64_t stride = 1;
  int64_t repeat = 1;
  int64_t pairs = 0;
  bool is_64_bit = true;
};

// It masks X as the low-rank product sees it. Element i of vector j is number j * m + i of the
// mask.
struct Dropout {
  const int64_t* seed = nullptr;  // In device memory. Null without dropout.
  uint32_t threshold = 0;         // As in dropout_mask.h.
  float scale = 1;                // It multiplies what is kept.

  Dropout() = default;
  Dropout(const int64_t* seed, double probability)
      : seed(seed),
        threshold(dropout_threshold(probability)),
        scale(static_cast<float>(dropout_scale(probability))) {}
};

struct Problem {
  int64_t n = 0;
  int64_t k = 0;  // The largest rank, for a list or slices.
  int64_t m = 0;
  int64_t vectors = 1;
  std::array<int64_t, 2> batch{1, 1};
  std::array<Matrix, 2> factor{};  // By phase: B (k, m), then A (n, k).
  Matrix x;                        // (m, vectors)
  Matrix y;                        // (n, vectors), of x's type
  double scale = 1;
  double shift = 0;
  Matrix middle;    // (k, 1)
  Matrix diagonal;  // (n, 1)
  Matrix bias;      // (n, 1)
  Matrix add;       // (n, vectors); may be y itself
  Matrix scales;    // Multiplies `scale`: one row, or one for each pair.
  Matrix weight;    // (n, m), of x's type
  Matrix saved;     // (k, vectors): receives diag(middle) B X, for the backward pass.
  Index index;
  Dropout dropout;
  std::span<const Pair> list;     // Host memory.
  std::span<const Slice> slices;  // Likewise. They stand in for `factor`.
  bool is_callers_y = false;      // Or else it is new, and another array may take its place.
  bool has_batched_factors = false;
  // Its batch dimensions do not merge into two. Only the sizes above are then of any use.
  bool is_irregular = false;

  constexpr int64_t rows(Phase phase) const { return phase == kDown ? k : n; }
  constexpr int64_t cols(Phase phase) const { return phase == kDown ? m : k; }
  constexpr int64_t saved_rows() const { return saved.data == nullptr ? 0 : k; }
};

}  // namespace lowrank
