// The geometry of blocks/gemm.cuh: a tile of a matrix's rows times a tile of vectors.
#pragma once

#include <algorithm>
#include <optional>
#include <string>

#include "lowrank/blocks/vector_tiling.h"
#include "lowrank/core/device.h"
#include "lowrank/core/math.h"

namespace lowrank {

inline constexpr int kGemmThreadsLog2 = 8;
inline constexpr int kGemmThreads = 1 << kGemmThreadsLog2;
inline constexpr int kGemmWarps = kGemmThreads / kWarpSize;
// mma takes a band of 16 rows and an octet of 8 vectors.
inline constexpr int kBand = 16;
inline constexpr int kOctet = 8;
// A warp of blocks/small_rank_up.cuh takes so many rows of A at a time.
inline constexpr int kStripRows = 32;
// What its T takes of shared memory.
constexpr int shared_down_bytes(int vectors, int ranks) {
  return round_up(vectors, kBand) * ranks * 4;
}
// It asks for `add` so many bands ahead, which take this much shared memory.
inline constexpr int kQueuedBands = 4;
inline constexpr int kQueueBytes = kQueuedBands * kBand * kStripRows * 2;
// Shared memory begins with an mbarrier, and then what blocks/vector_tiles.cuh needs. What follows
// is aligned as wgmma needs it.
inline constexpr int kGemmHeaderBytes = 1024;

// A stage holds this much of each of the matrix's rows. A shifted row spills into one more chunk.
inline constexpr int kStageRowBytes = 256;
inline constexpr int kMaxStagedRows = 128;
constexpr int stage_pitch(bool shifted) { return kStageRowBytes + (shifted ? kChunkBytes : 0); }
// What one wgmma multiplies.
inline constexpr int kWgmmaRows = 64;
inline constexpr int kWgmmaVectors = 32;

// What one warp multiplies. A kernel is compiled for one.
struct WarpShape {
  int rows;
  int vectors;

  bool operator==(const WarpShape&) const = default;
};

// Those of a matrix that the staged mainloop copies. Shifted rows may begin anywhere.
enum class Rows : uint8_t { kAligned, kShifted };

// The free parameters.
struct GemmConfig {
  int tile_rows = 32;     // A multiple of 8.
  int tile_vectors = 32;  // A power of 2, from 8 up.
  int split_k = 1;        // The blocks that share a tile, each with a run of its columns.
  int cluster = 1;        // As many of those as add up their sums in a cluster.
  int warp_rows = kBand;
  int stages = 0;  // From 2 to 4, or 0 for the direct mainloop.

  bool operator==(const GemmConfig&) const = default;
};

// The warps of a block share the tile's rows and vectors, and those that are left its columns.
struct GemmTiling {
  int tile_rows = 0;
  int tile_vectors = 0;
  int split_cols = 0;
  int share_rows = 0;  // One block of a cluster finishes so many.
  // In bytes. A stage holds the vectors' tile and then the matrix's. The warps' sums take the
  // stages' place. What a cluster sends may come at any time, and so lies after both.
  int stage_bytes = 0;
  int inbox_offset = 0;
  int shared_bytes = 0;
  uint8_t row_warps_log2 = 0;
  uint8_t vector_warps_log2 = 0;
  uint8_t col_warps_log2 = 0;
  uint8_t split_k_log2 = 0;
  uint8_t cluster_log2 = 0;
  uint8_t stages = 0;

  // The parts of each sum that the grid leaves.
  constexpr int partials() const { return 1 << (split_k_log2 - cluster_log2); }
  // Four more than a multiple of 8 spreads a warp's sums over all banks.
  constexpr int sums_pitch() const { return tile_rows + 4; }
};

// Two launches that overlap get this share of L1 as shared memory. The direct mainloop needs the
// rest for its loads in flight.
inline constexpr int kDirectSharedPercent = 40;
inline int shared_percent(const GemmTiling& first, const GemmTiling& second) {
  return first.stages > 0 || second.stages > 0 ? 100 : kDirectSharedPercent;
}

inline std::string describe(const GemmTiling& tiling) {
  return "tiles of " + std::to_string(tiling.tile_rows) + " rows x " +
         std::to_string(tiling.tile_vectors) + " vectors, split-K " +
         std::to_string(1 << tiling.split_k_log2) + (tiling.stages > 0 ? ", staged" : "");
}

// For rows of `cols` columns. Empty if it does not fit the block or the device.
inline std::optional<GemmTiling> make_gemm_tiling(const GemmConfig& config, WarpShape warp,
                                                  Rows staged, int64_t cols, const Device& device) {
  constexpr int kSplitMultiple = 64;  // So that a split begins on a cache line.
  GemmTiling tiling{.tile_rows = config.tile_rows,
                    .tile_vectors = config.tile_vectors,
                    .split_cols = static_cast<int>(
                        round_up<int64_t>(ceil_div<int64_t>(cols, config.split_k), kSplitMultiple)),
                    .share_rows = round_up(ceil_div(config.tile_rows, config.cluster), 8),
                    .row_warps_log2 = ceil_log2(ceil_div(config.tile_rows, warp.rows)),
                    .vector_warps_log2 = ceil_log2(ceil_div(config.tile_vectors, warp.vectors)),
                    .split_k_log2 = floor_log2(config.split_k),
                    .cluster_log2 = floor_log2(config.cluster)};
  if (config.stages > 0) {
    if (config.tile_rows > kMaxStagedRows || config.tile_vectors > warp.vectors)
      return std::nullopt;
    tiling.row_warps_log2 = std::max(tiling.row_warps_log2, floor_log2(kWgmmaRows / kBand));
    tiling.stages = static_cast<uint8_t>(config.stages);
    tiling.stage_bytes =
        round_up(warp.vectors * kStageRowBytes +
                     round_up(config.tile_rows, kBand) * stage_pitch(staged == Rows::kShifted),
                 kGemmHeaderBytes);
  }
  const int col_warps = kGemmWarps >> (tiling.row_warps_log2 + tiling.vector_warps_log2);
  if (col_warps == 0 || tiling.cluster_log2 > kMaxClusterLog2 ||
      device.usable_sms(tiling.cluster_log2) == 0)
    return std::nullopt;
  tiling.col_warps_log2 = floor_log2(col_warps);
  const int sums_bytes = col_warps * config.tile_vectors * tiling.sums_pitch() * 4;
  tiling.inbox_offset = kGemmHeaderBytes + std::max(sums_bytes, config.stages * tiling.stage_bytes);
  const int inbox_bytes = config.cluster * config.tile_vectors * tiling.share_rows * 4;
  tiling.shared_bytes = tiling.inbox_offset + (config.cluster > 1 ? inbox_bytes : 0);
  return tiling.shared_bytes <= device.shared_per_block ? std::optional(tiling) : std::nullopt;
}

}  // namespace lowrank
