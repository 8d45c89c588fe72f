#pragma once

#include "lowrank/blocks/operand_params.h"
#include "lowrank/kernels/thin/plan.h"

namespace lowrank::thin {

struct Params {
  Tiling tiling;
  int cols = 0;
  int saved_rows = 0;  // 0 if T is not saved.
  const char* x = nullptr;
  int64_t vector_bytes = 0;

  Matrix y;
  Dropout dropout;
  EpilogueParams epilogue;
  Matrix saved;
};

}  // namespace lowrank::thin
