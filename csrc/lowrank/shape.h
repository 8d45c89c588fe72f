// All that the planner may know of a problem: no pointers, so equal shapes share one plan.
#pragma once

#include <array>
#include <cstdint>

#include "lowrank/problem.h"

namespace lowrank {

// The widest load, and the unit of every alignment here.
inline constexpr int kWordBytes = 16;

// Vectors that are columns are read by words while their rows are no longer than this.
inline constexpr int kMaxInterleave = 64;

// An operand is a set of lines, each running along its most nearly contiguous dimension.
struct Layout {
  int64_t line_stride = 0;   // In elements. For a list, the bits of all its strides.
  int64_t span = 0;          // Elements from the first to the last of one matrix, or of B's stack.
  bool depth_major = false;  // A line holds one depth (column-major), not one row or vector.
  bool contiguous = true;    // The elements of a line are adjacent.
  bool aligned = true;       // Every line starts on a word.
  bool problems_aligned = true;  // The matrix of every problem does.

  bool operator==(const Layout&) const = default;
};

struct Shape {
  int64_t n = 0;
  int64_t k = 0;
  int64_t m = 0;
  int64_t vectors = 1;
  int64_t batch = 1;
  int64_t pairs = 0;  // How many pairs an index chooses among, in one launch.
  std::array<Layout, 2> factor{};
  Layout x;
  DType factor_type = DType::kFloat32;
  DType vector_type = DType::kFloat32;
  bool interleaved = false;  // X's rows are short runs of adjacent vectors.
  bool indexed = false;
  bool flat_batch = true;  // One stride leads from each problem to the next.

  bool operator==(const Shape&) const = default;

  int64_t rows(Phase phase) const { return phase == kDown ? k : n; }
  int64_t depth(Phase phase) const { return phase == kDown ? m : k; }
  int64_t factor_bytes(Phase phase) const {
    return rows(phase) * depth(phase) * size_of(factor_type);
  }
};

// A list travels in the kernel's parameters, this many pairs a launch.
inline constexpr int kPairsPerLaunch = 32;

Shape shape_of(const Problem& problem);

}  // namespace lowrank
