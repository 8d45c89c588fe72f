#pragma once

#include "lowrank/core/gemm_tiling.h"
#include "lowrank/device/operand_params.h"
#include "lowrank/kernels/backward/backward.h"

namespace lowrank::backward {

// A warp takes 32 columns, and a block moves on by a slab of rows.
inline constexpr int kStripCols = 32 * kGemmWarps;
inline constexpr int kSlabRows = 8 * kGemmWarps;
inline constexpr int kSlabBands = kSlabRows / kBand;
// What one mma covers of the rank. A block of the pass over dy takes only so much of it.
inline constexpr int kRankStep = 16;
// With an index, blockIdx.z is its value plus this. The first and the last are out of range.
inline constexpr int kFirstPair = 2;

// Shared memory has a slab of t or of u in two layouts, and then each warp's part of u.
inline constexpr int kStepBytes = 2 * kSlabRows * kRankStep * 4;
inline constexpr int kWarpPartsBytes = kGemmWarps * kSlabRows * kRankStep * 4;

struct PassParams {
  int rows = 0;
  int cols = 0;
  int rank = 0;
  int pairs = 0;
  SortedRows sorted;
  const char* streamed = nullptr;  // dy or x.
  int64_t row_bytes = 0;
  Matrix thin;  // t or u, as (rank, rows).
  // As (cols, rank). The gradient has a part for each blockIdx.y, which batch_stride[0] steps to.
  Matrix factor;
  Matrix gradient;
  void* product = nullptr;  // The parts of u, as [strip][row][padded rank], or dx.
  Dropout dropout;
  EpilogueParams epilogue;  // Only its scales count.
};

// Float32 arrays, one after the other, that are added element by element.
struct Sum {
  const float* parts = nullptr;
  int64_t size = 0;  // A multiple of 4.
  int count = 0;
  Matrix total;
};

using Sums = std::array<Sum, 2>;

}  // namespace lowrank::backward
