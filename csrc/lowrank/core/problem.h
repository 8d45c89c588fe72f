// What to compute:
//   Y = add + bias + weight X + scale * A diag(middle) B X + (diag(diagonal) + shift I) X.
// The columns of X are the vectors. For `linear` they are the rows of x. With n = 0 and a `saved`,
// it is B X alone. With a nonlinearity, that stands in the place of diag(middle).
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

// One of several projections of X. Their results lie one below the other in Y, or are summed.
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
  bool has_runs = false;  // A hint: neighbouring entries are mostly equal, as an engine's are.
};

// In a workspace, the B X of each slice is padded to this many elements.
inline constexpr int64_t kRankMultiple = 8;

// How much of each pair of a stack counts: so many ranks, rounded up to kRankMultiple.
struct TrueRanks {
  const int32_t* data = nullptr;  // In device memory. Null if all ranks count.
  int64_t slice_stride = 0;
  int64_t pair_stride = 0;
};

// A weight of 4-bit codes. It is one run of bytes, row after row, with the high half of a byte
// first. Element i of the run is table[code] times the scale of block i >> block_log2.
//
// Nested scales are 8-bit codes themselves: that of block b is
// scale_table[scales[b]] * group_scales[b >> group_log2] + offset.
struct Quantization {
  const float* table = nullptr;  // Null for a dense weight.
  const void* scales = nullptr;
  const float* scale_table = nullptr;  // Null if the scales are plain floats.
  const float* group_scales = nullptr;
  Matrix offset;
  int block_log2 = 0;
  int group_log2 = 0;
};

enum class Activation : uint8_t { kNone, kRelu, kGelu, kSilu, kTanh, kSigmoid };

// What becomes of each vector t of B X before A is applied:
// activation(rms_norm(scale * t + bias, norm_weight, eps)).
struct Nonlinearity {
  bool is_present = false;
  Activation activation = Activation::kNone;
  float scale = 1;
  float eps = 0;
  Matrix bias;         // (k, 1)
  Matrix norm_weight;  // (k, 1). Without it there is no norm.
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
  Matrix weight;    // (n, m), of x's type, or the codes of `quantization`
  // (k, vectors): receives diag(middle) B X, for the backward pass or for a base GEMM. With slices,
  // it is only for B X alone and for ranks that are multiples of kRankMultiple, which it adds up.
  Matrix saved;
  Index index;
  TrueRanks ranks;
  Dropout dropout;
  Quantization quantization;
  Nonlinearity nonlinearity;
  std::span<const Pair> list;     // Host memory.
  std::span<const Slice> slices;  // Likewise. They stand in for `factor`.
  bool sums_slices = false;       // Each then has all rows of Y.
  bool is_callers_y = false;      // Or else it is new, and another array may take its place.
  bool has_batched_factors = false;
  // Its batch dimensions do not merge into two. Only the sizes above are then of any use.
  bool is_irregular = false;

  constexpr int64_t rows(Phase phase) const { return phase == kDown ? k : n; }
  constexpr int64_t cols(Phase phase) const { return phase == kDown ? m : k; }
  constexpr int64_t saved_rows() const {
    int64_t rows = slices.empty() ? k : 0;
    for (const Slice& slice : slices) rows += slice.pair.rank;
    return saved.data == nullptr ? 0 : rows;
  }
};

}  // namespace lowrank
