#pragma once

#include <cuda.h>

#include "lowrank/blocks/operand_params.h"
#include "lowrank/blocks/sm90_tiling.h"
#include "lowrank/kernels/backward/backward.h"

namespace lowrank::backward {

// In shared memory, after the one step of ranks that a block of the pass over dy takes.
inline constexpr int kWarpPartsBytes = kGemmWarps * kSlabRows * kRankStep * 4;

inline constexpr int kSlabBytes = kSlabRows * kBlockCols * 2;

// The bytes of a row of the rank matrix in a stage. The padding spreads its rows over the banks.
constexpr int rank_row_bytes(int ranks, int size) { return ranks * size + kChunkBytes; }

// It streams dy beside t and A, or x beside u and B.
struct PassParams : SlabParams {
  // (cols, rank), with a part for each blockIdx.y, which batch_stride[0] steps to.
  Matrix gradient;
  void* product = nullptr;  // The parts of u, as [column block][row][product_pitch], or dx.
  int product_pitch = 0;
  Dropout dropout;
  EpilogueParams epilogue;  // Only its scales count.
};

struct StagedParams : PassParams {
  CUtensorMap streamed_map;
  CUtensorMap rank_map;
  StagedTiling tiling;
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
