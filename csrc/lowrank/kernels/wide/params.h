#pragma once

#include "lowrank/device/operand_params.h"
#include "lowrank/device/tma_params.h"
#include "lowrank/kernels/wide/plan.h"

namespace lowrank::wide {

struct Params : TmaParams {
  int padded_rank = 0;
  Matrix result;  // Y, or in the down phase where T is saved, if it is.
  EpilogueParams epilogue;
};

}  // namespace lowrank::wide
