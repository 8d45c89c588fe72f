// The geometry and the parameters of slab.cuh.
#pragma once

#include "lowrank/blocks/gemm_tiling.h"
#include "lowrank/core/backward_problem.h"

namespace lowrank {

// A warp takes 32 columns, and a block moves on by a slab of rows.
inline constexpr int kBlockCols = 32 * kGemmWarps;
inline constexpr int kSlabRows = 8 * kGemmWarps;
inline constexpr int kSlabBands = kSlabRows / kBand;
// What one mma covers of the rank.
inline constexpr int kRankStep = 16;
inline constexpr int kMaxRankSteps = kMaxSmallRank / kRankStep;
// Shared memory begins with each step of the rank matrix's slab, in two layouts.
inline constexpr int kStepBytes = 2 * kSlabRows * kRankStep * 4;
// With an index, blockIdx.z is its value plus this. The first and the last are out of range.
inline constexpr int kFirstPair = 2;

// blockIdx.y counts the blocks that share a pair's rows.
struct SlabParams {
  int rows = 0;
  int cols = 0;  // Whole chunks.
  int rank = 0;
  int pairs = 1;
  SortedEntries sorted;
  const char* streamed = nullptr;  // Its rows are aligned. If it is null, it reads as zeros.
  int64_t row_bytes = 0;
  Matrix rank_matrix;  // (rank, rows)
  Matrix factor;       // (cols, rank), or a stack of them.
};

}  // namespace lowrank
