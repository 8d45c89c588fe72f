#pragma once

#include <cuda.h>

#include "lowrank/blocks/gemm_tiling.h"
#include "lowrank/blocks/operand_params.h"
#include "lowrank/kernels/base_gemm/base_gemm.h"

namespace lowrank::base_gemm {

inline constexpr int kStepCols = kCacheLineBytes / 2;
// Up to two groups of four warps multiply, with a band of the tile's rows for each warp. Of a third
// group, one warp loads X and W, and another T and A.
inline constexpr int kGroupWarps = kWgmmaRows / kBand;
inline constexpr int kLoadingWarp = 2 * kGroupWarps;
inline constexpr int kThreads = 3 * kGroupWarps * kWarpSize;
// Tiles up to this width leave the registers for a block of the launch before.
inline constexpr int kMaxOverlappingCols = 128;

// A warp stores its band of a tile through boxes of this width, with two places for them.
constexpr int box_cols(int cols) { return cols % kStepCols == 0 ? kStepCols : kStepCols / 2; }
constexpr int box_bytes(int cols) { return kBand * box_cols(cols) * 2; }
constexpr int boxes_per_warp(int cols) { return cols > kStepCols ? 2 : 1; }

// Those of a step with T and A. Unless the factors are bfloat16, T is float32.
constexpr int step_ranks(DType factor) {
  return factor == DType::kBFloat16 ? kStepCols : kStepCols / 2;
}

// The type in which a launch before packs T and A.
constexpr DType packed_type(DType factor) { return traits_of(factor).saved; }

// A slice's A, which may be a stack, or that of one pair of a list.
struct UpFactor {
  int rank = 0;
  float scale = 1;
  int first_col = 0;  // In Y.
  int cols = 0;
};

struct Params {
  CUtensorMap x;
  CUtensorMap weight;
  CUtensorMap y;
  // For each slice's T, and then for each of `factors`.
  std::array<CUtensorMap, 1 + kMaxListedPairs> maps;
  std::array<UpFactor, kMaxListedPairs> factors;
  Tiling tiling;
  int slices = 1;
  int map_count = 0;
  bool is_list = false;
  bool has_float32_factors = false;
  bool starts_early = false;
  IndexParams index;
  TrueRanks ranks;
  EpilogueParams epilogue;
};
static_assert(2 * kMaxSlices <= 1 + kMaxListedPairs);

}  // namespace lowrank::base_gemm
