// Copies half-precision matrices into larger ones with aligned rows, for cuBLAS. It is one launch
// at the memory's speed, where ATen fills, and then copies element by element.
#pragma once

#include "lowrank/core/problem.h"
#include "lowrank/runtime/launch.h"

namespace lowrank::pad {

struct Copy {
  Matrix from;
  int rows = 0;
  int cols = 0;
  void* to = nullptr;  // Contiguous. Zeros fill what `from` lacks.
  int to_rows = 0;
  int to_cols = 0;  // Whole chunks.
};

void launch(const std::array<Copy, 2>& copies, const Context& context);

}  // namespace lowrank::pad
