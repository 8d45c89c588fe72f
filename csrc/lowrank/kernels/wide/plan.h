// The wide family is for a large rank and up to a few hundred half-precision vectors, on sm_90. The
// factors are most of the bytes. One launch computes T = B X, and the next, which starts early and
// loads A meanwhile, Y = A T. TMA moves the operands and wgmma multiplies them, so that a block
// needs very few instructions.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "lowrank/core/gemm_tiling.h"
#include "lowrank/core/shape.h"

namespace lowrank::wide {

// Each stage has a named barrier, and the block has one more.
inline constexpr int kMostStages = 14;
inline constexpr int kGroupThreads = 4 * kWarpSize;  // That share a wgmma.
inline constexpr int kMostTileRows = 2 * kWgmmaRows;

// TMA needs rows that start on a chunk. Rows that are 8 apart start at the same place within one,
// so a tile of other rows is copied as 8 boxes, each with one more chunk a row.
inline constexpr int kBoxes = 8;

struct Instance {
  Phase phase;
  DType type;
  int vectors;  // That one wgmma multiplies.
  Rows rows = Rows::kAligned;

  // Of an element of the vectors. Beside float16 factors T is TF32, which has float32's range.
  constexpr int vector_size() const { return phase == kUp && type == DType::kFloat16 ? 4 : 2; }
  // The columns of a stage, as many as the registers hold beside the sums.
  constexpr int step_cols() const { return vectors > 64 || vector_size() == 4 ? 64 : 128; }
  // A panel has a cache line of each vector.
  constexpr int panel_cols() const { return kCacheLineBytes / vector_size(); }
  constexpr int shifted_pitch() const { return 2 * step_cols() + kChunkBytes; }
};

// The one table of kernels. For each phase, type and kind of rows, from the smallest to the largest.
inline constexpr auto kInstances = [] {
  std::array<Instance, 18> all{};
  auto* next = all.begin();
  for (const DType type : {DType::kBFloat16, DType::kFloat16}) {
    for (const int vectors : {32, 64, 128}) {
      *next++ = {kDown, type, vectors};
      *next++ = {kUp, type, vectors};
      *next++ = {kUp, type, vectors, Rows::kShifted};
    }
  }
  return all;
}();

// The free parameters of one launch.
struct TileConfig {
  int rows = kWgmmaRows;  // Of the factor. A multiple of 8.
  int vectors = 32;       // Likewise.
  int split_k = 1;        // The blocks of a cluster share a tile, each with a run of its columns.
  int stages = 2;
};

struct Config {
  std::array<TileConfig, 2> tile{};  // By phase.
  int flags = 0;
};

// Shared memory holds the mbarriers, and then the stages. A stage holds panels of the vectors, and
// then the factor. The inbox receives the sums that a block is to add up. It lies after the stages
// if there is room, and else takes their place.
struct Tiling {
  int rows = 0;
  int cols = 0;
  int vectors = 0;
  int tile_rows = 0;
  int tile_vectors = 0;
  int steps = 0;  // Of the whole cluster.
  int stages = 0;
  int threads = 0;  // That multiply.
  int split_log2 = 0;
  int share_log2 = 0;  // Of the rows that one block of a cluster finishes.
  // In bytes.
  int factor_offset = 0;
  int box_pitch = 0;
  int stage_bytes = 0;
  int inbox_offset = 0;
  int part_bytes = 0;  // Of one block's sums in the inbox.
  int shared_bytes = 0;

  constexpr bool inbox_is_in_stages() const { return inbox_offset == kGemmHeaderBytes; }
  constexpr int row_tiles() const { return ceil_div(rows, tile_rows); }
  constexpr int vector_tiles() const { return ceil_div(vectors, tile_vectors); }
};

struct Plan {
  std::array<Tiling, 2> tiling{};
  std::array<int, 2> instance{};
  int flags = 0;
  int padded_rank = 0;  // Zeros pad T to whole steps.
  int64_t workspace_bytes = 0;
  double microseconds = 0;
};

bool can_compute(const Shape& shape, const Device& device);

// The plan that follows from a config, if that fits the device.
std::optional<Plan> plan_of(const Shape& shape, const Device& device, const Config& config);

// The tiles that the planner chooses among, its choice, and the time that it expects.
std::vector<TileConfig> candidates_for(const Shape& shape, const Device& device, Phase phase);
Config default_config(const Shape& shape, const Device& device);
double kernel_microseconds(const Shape& shape, const Device& device, const Plan& plan);

// Of one launch.
int find_instance(const Shape& shape, Phase phase, int tile_vectors);
std::optional<Tiling> tiling_of(const Shape& shape, const Device& device, Phase phase,
                                const TileConfig& config);

}  // namespace lowrank::wide
