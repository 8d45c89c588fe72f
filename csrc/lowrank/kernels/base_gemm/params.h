#pragma once

#include <cuda.h>

#include "lowrank/core/shape.h"
#include "lowrank/kernels/base_gemm/base_gemm.h"

namespace lowrank::base_gemm {

// A block computes kBlockRows x kTileSize of Y. The two blocks of a cluster lie one above the
// other, and each loads half of their tile of W for both.
inline constexpr int kTileSize = 256;
inline constexpr int kBlockRows = kTileSize / 2;
inline constexpr int kStepCols = kCacheLineBytes / 2;
inline constexpr int kWarpRows = 16;
inline constexpr int kMathWarps = kBlockRows / kWarpRows;
inline constexpr int kThreads = (kMathWarps + 1) * kWarpSize;

// Shared memory holds the stages, two boxes of Y for each warp, and the mbarriers.
inline constexpr int kStages = 4;
inline constexpr int kHalfTileBytes = kBlockRows * kCacheLineBytes;
inline constexpr int kStageBytes = 3 * kHalfTileBytes;
inline constexpr int kBoxBytes = kWarpRows * kCacheLineBytes;
inline constexpr int kBoxesOffset = kStages * kStageBytes;
inline constexpr int kBarriersOffset = kBoxesOffset + 2 * kMathWarps * kBoxBytes;
inline constexpr int kSharedBytes = kBarriersOffset + 2 * kStages * 8;

struct Params {
  CUtensorMap x;
  CUtensorMap weight;
  CUtensorMap packed_t;
  CUtensorMap packed_a;
  CUtensorMap y;
  int row_tiles = 0;
  int col_tiles = 0;
  int steps = 0;
  int packed_steps = 0;
};

// A packed row is T's high, low and high limbs, or A's high, high and low limbs, and then a chunk
// for the bias. A bfloat16 A has no low limb. Beside it, T goes without one too where that
// saves whole steps.
constexpr int packed_limbs(DType a, int64_t rank) {
  return a != DType::kBFloat16 ? 3 : 2 * rank <= kStepCols ? 2 : 1;
}

}  // namespace lowrank::base_gemm
