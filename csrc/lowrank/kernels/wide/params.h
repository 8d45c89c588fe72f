#pragma once

#include "lowrank/blocks/operand_params.h"
#include "lowrank/blocks/sm90_params.h"
#include "lowrank/kernels/wide/plan.h"

namespace lowrank::wide {

struct Params : TmaParams {
  int padded_rank = 0;
  Matrix result;          // Y, or in the down phase where T is saved, if it is.
  float* sums = nullptr;  // If a launch of its own applies the nonlinearity, T goes here first.
  Squares squares;
  EpilogueParams epilogue;
  Nonlinearity nonlinearity;
};

}  // namespace lowrank::wide
