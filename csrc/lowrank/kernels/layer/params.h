#pragma once

#include "lowrank/device/down_params.h"
#include "lowrank/device/operand_params.h"
#include "lowrank/kernels/layer/plan.h"

namespace lowrank::layer {

// W, whose rows are aligned.
struct Weight {
  const char* data = nullptr;
  int64_t row_bytes = 0;
  int rows = 0;
  int prefetch_rows = 0;
  int prefetch_bytes = 0;  // Of a row.
};

struct Params {
  GemmTiling tiling;
  Weight weight;
  const char* x = nullptr;
  int64_t vector_bytes = 0;
  int cols = 0;
  int vectors = 0;
  int steps_log2 = 0;  // Of 16 ranks, that cover the largest.
  int terms_offset = 0;
  int t_offset = 0;
  int groups_offset = 0;
  DownResult t;
  Matrix y;
  EpilogueParams epilogue;
};

}  // namespace lowrank::layer
