// What to compute:  Y = add + bias + scale * A diag(middle) B X + (diag(diagonal) + shift I) X.
#pragma once

#include <array>
#include <cstdint>
#include <span>

namespace lowrank {

enum class DType : uint8_t { kFloat32, kBFloat16, kFloat16, kFloat64 };

constexpr int size_of(DType type) {
  return type == DType::kFloat64 ? 8 : type == DType::kFloat32 ? 4 : 2;
}

// The size of the type in which products of `type` are summed.
constexpr int sum_size_of(DType type) { return type == DType::kFloat64 ? 8 : 4; }

// A view of device memory, absent when `data` is null. Strides count elements and are not negative.
struct Matrix {
  void* data = nullptr;
  int64_t row_stride = 0;
  int64_t col_stride = 0;
  std::array<int64_t, 2> batch_stride{};
  DType type = DType::kFloat32;
};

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

// Vector i uses the pair data[i / repeat * stride]. Without a list, the factors are stacks that
// step by batch_stride[1].
struct Index {
  const void* data = nullptr;
  int64_t stride = 1;
  int64_t repeat = 1;
  int64_t pairs = 0;
  bool is_64_bit = true;
};

struct Problem {
  int64_t n = 0;
  int64_t k = 0;  // The largest rank, for a list.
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
  Matrix kept;      // (k, vectors): receives diag(middle) B X, for the backward pass.
  Index index;
  std::span<const Pair> list;  // Host memory.

  constexpr int64_t rows(Phase phase) const { return phase == kDown ? k : n; }
  constexpr int64_t depth(Phase phase) const { return phase == kDown ? m : k; }
};

}  // namespace lowrank
