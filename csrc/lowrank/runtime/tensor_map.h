// What TMA needs to know of a matrix, usually of half-precision elements. It copies boxes, and
// fills what lies outside the matrix with zeros.
#pragma once

#include <cuda.h>

#include <cstdint>

namespace lowrank {

// Each row starts on a chunk.
struct MappedMatrix {
  void* data = nullptr;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t row_stride = 0;
};

// For boxes that are a cache line wide, with the 128-byte swizzle that wgmma reads.
CUtensorMap swizzled_map(const MappedMatrix& matrix, int box_rows);

CUtensorMap plain_map(const MappedMatrix& matrix, int box_rows, int box_cols);

// Elements of 4 bytes are float32, which TMA rounds to TF32.
struct MappedStack {
  MappedMatrix matrix;
  int element_bytes = 2;
  int64_t matrices = 1;
  int64_t matrix_stride = 0;
};

// For boxes with three coordinates, whose lines of 64 or 128 bytes are swizzled.
CUtensorMap stack_map(const MappedStack& stack, int box_rows, int line_bytes = 128);

}  // namespace lowrank
