#pragma once

#include <cuda.h>

#include "lowrank/device/operand_params.h"
#include "lowrank/kernels/wide/plan.h"

namespace lowrank::wide {

// T lies in the workspace as a stage holds it: in swizzled panels, with a cache line of each vector.
struct Params {
  CUtensorMap factor;
  CUtensorMap x;
  Tiling tiling;
  int row_stride = 0;  // Of the factor.
  int padded_rank = 0;
  char* t = nullptr;
  Matrix result;  // Y, or in the down phase where T is saved, if it is.
  EpilogueParams epilogue;
};

}  // namespace lowrank::wide
