#pragma once

#include "lowrank/blocks/down_params.h"
#include "lowrank/blocks/operand_params.h"
#include "lowrank/blocks/vector_tiling.h"

namespace lowrank::many_rows {

struct UpParams {
  GemmTiling tiling;
  bool whole_chunks = false;  // Every tile's rows of Y and of `add` are whole, aligned chunks.
  DownResult t;
  Matrix y;
  Matrix saved;
  int saved_rows = 0;
  EpilogueParams epilogue;
};

struct TileParams {
  VectorTiling vectors;
  SortedIndex sorted;
};

// The kernels that sort an index. They have a source file of their own, since CUB is slow to
// compile.
template <int kWindow>
const void* sort_kernel_handle();

inline constexpr int kSortItems = 4;  // A thread sorts so many.
// For CUB, and then for the last key of each thread.
constexpr int sort_shared_bytes(int window) { return window * 12; }

}  // namespace lowrank::many_rows
