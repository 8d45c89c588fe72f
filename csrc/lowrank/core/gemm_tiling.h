// The geometry of device/gemm.cuh: a tile of a factor's rows times up to 64 vectors.
#pragma once

#include <algorithm>
#include <optional>
#include <string>

#include "lowrank/core/device.h"
#include "lowrank/core/math.h"

namespace lowrank {

inline constexpr int kGemmThreadsLog2 = 8;
inline constexpr int kGemmThreads = 1 << kGemmThreadsLog2;
inline constexpr int kGemmStages = 4;
// A warp multiplies this many rows and this many columns at a step, by all of the tile's vectors.
inline constexpr int kWarpRows = 32;
inline constexpr int kStepCols = 16;
// mma takes vectors eight at a time.
inline constexpr int kOctet = 8;
inline constexpr int kMaxTileVectors = 64;
// Shared memory begins with an mbarrier, and then what device/vector_tiles.cuh needs.
inline constexpr int kGemmHeaderBytes = 1536;

// The free parameters.
struct GemmConfig {
  int tile_rows = kWarpRows;  // A multiple of 8, up to 256.
  int tile_vectors = 16;      // A multiple of 16.
  int stage_cols = 32;        // A power of 2, from 32 to 256.
  int split_k = 1;            // The blocks that share a tile, each with a run of its columns.
  int cluster = 1;            // As many of those as add up their sums in a cluster.

  bool operator==(const GemmConfig&) const = default;
};

struct GemmTiling {
  int tile_rows = 0;
  int tile_vectors = 0;
  int split_cols = 0;
  int share_rows = 0;  // That one block of a cluster finishes.
  // In bytes. A stage holds the factor's tile and then the vectors'. The stages' memory is used
  // again for the warps' sums. What a cluster sends may come at any time, and so lies after both.
  int stage_bytes = 0;
  int x_offset = 0;
  int inbox_offset = 0;
  int shared_bytes = 0;
  uint8_t stage_cols_log2 = 0;
  uint8_t row_warps_log2 = 0;
  uint8_t col_warps_log2 = 0;  // Split-K across warps.
  uint8_t split_k_log2 = 0;
  uint8_t cluster_log2 = 0;

  // The parts of each sum that the grid leaves.
  constexpr int partials() const { return 1 << (split_k_log2 - cluster_log2); }
  // Four more than a multiple of 8 spreads a warp's sums over all banks.
  constexpr int sums_pitch() const { return tile_rows + 4; }
};

inline std::string describe(const GemmTiling& tiling) {
  return "tiles of " + std::to_string(tiling.tile_rows) + " rows x " +
         std::to_string(tiling.tile_vectors) + " vectors, " +
         std::to_string(1 << tiling.stage_cols_log2) + " columns a stage, split-K " +
         std::to_string(1 << tiling.split_k_log2);
}

// For rows of `cols` columns, and elements of those sizes. Empty if it does not fit the device.
inline std::optional<GemmTiling> make_gemm_tiling(const GemmConfig& config, int64_t cols,
                                                  int factor_size, int x_size,
                                                  const Device& device) {
  constexpr int kWarpsLog2 = 3;
  constexpr int kSplitMultiple = 64;  // So that a split begins on a cache line.
  GemmTiling tiling{.tile_rows = config.tile_rows,
                    .tile_vectors = config.tile_vectors,
                    .split_cols = static_cast<int>(
                        round_up<int64_t>(ceil_div<int64_t>(cols, config.split_k), kSplitMultiple)),
                    .share_rows = round_up(ceil_div(config.tile_rows, config.cluster), 8),
                    .x_offset = config.tile_rows * config.stage_cols * factor_size,
                    .stage_cols_log2 = floor_log2(config.stage_cols),
                    .row_warps_log2 = ceil_log2(ceil_div(config.tile_rows, kWarpRows)),
                    .split_k_log2 = floor_log2(config.split_k),
                    .cluster_log2 = floor_log2(config.cluster)};
  tiling.col_warps_log2 = static_cast<uint8_t>(std::min<int>(
      kWarpsLog2 - tiling.row_warps_log2,
      floor_log2(std::clamp<int64_t>(cols, kStepCols, config.stage_cols) / kStepCols)));
  tiling.stage_bytes = tiling.x_offset + config.tile_vectors * config.stage_cols * x_size;
  const auto stages = static_cast<int>(std::min<int64_t>(
      kGemmStages,
      ceil_div<int64_t>(std::min<int64_t>(cols, tiling.split_cols), config.stage_cols)));
  const int sums_bytes = config.tile_vectors * tiling.sums_pitch() * 4 << tiling.col_warps_log2;
  tiling.inbox_offset = kGemmHeaderBytes + std::max(stages * tiling.stage_bytes, sums_bytes);
  const int inbox_bytes = config.cluster * config.tile_vectors * tiling.share_rows * 4;
  tiling.shared_bytes = tiling.inbox_offset + (config.cluster > 1 ? inbox_bytes : 0);
  if (tiling.shared_bytes > device.shared_per_block ||
      device.usable_sms(tiling.cluster_log2) == 0) {
    return std::nullopt;
  }
  return tiling;
}

}  // namespace lowrank
