// The thin family is a product of rank up to 64 with many half-precision vectors, in one launch. A
// cluster takes a tile of vectors that share a pair. Its blocks share the columns of B, add up
// T = B X through their shared memory, and then share the rows of A.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "lowrank/blocks/vector_tiling.h"
#include "lowrank/kernels/thin/instances.h"

namespace lowrank::thin {

inline constexpr int kThreadsLog2 = 9;
inline constexpr int kThreads = 1 << kThreadsLog2;
inline constexpr int kWarps = kThreads / kWarpSize;
// What a warp takes at a time of the down phase.
inline constexpr int kWarpVectors = 32;
inline constexpr int kWarpCols = 32;
inline constexpr int kMaxStages = 4;
// A block counts the entries of each pair in a window of the index, with a thread for each pair.
inline constexpr int kMaxPairs = kThreads - 1;
inline constexpr int kMaxWindow = 8 * kThreads;
// Shared memory begins with the mbarriers and the block's tile.
inline constexpr int kHeaderBytes = 4096;

inline constexpr const auto& kInstances = kThinInstances;

// The columns of B in one stage.
constexpr int step_cols(DType factor, int ranks) {
  return ranks * size_of(factor) > kCacheLineBytes ? 128 : 256;
}

// The free parameters.
struct Config {
  int tile_vectors = 16;    // A multiple of 8.
  int cluster = 1;          // A power of 2.
  int stages = kMaxStages;  // From 2 up.

  bool operator==(const Config&) const = default;
};

struct Tiling {
  int vectors = 0;
  Divisor tile_vectors;
  // With `counts`, blockIdx.z is a window of that many vectors. Otherwise runs of that many
  // neighbours share a pair.
  int run = 0;
  int tiles_per_run = 0;
  // In bytes. A stage holds its part of X, and then its part of B. The warps' sums take the
  // place of the stages, and the queues of `add` that of the sums.
  int factor_offset = 0;
  int stage_bytes = 0;
  int t_offset = 0;
  int inbox_offset = 0;
  uint8_t cluster_log2 = 0;
  uint8_t col_warps_log2 = 0;
  // So many of a cluster's warps share the rows of A. Any others take other vectors.
  uint8_t row_warps_log2 = 0;
  uint8_t stages = 0;
  bool counts = false;
};

struct Plan {
  Tiling tiling;
  int instance = 0;
  int grid_y = 0;
  int windows = 1;
  int shared_bytes = 0;
  double microseconds = 0;
  static constexpr int64_t workspace_bytes = 0;
};

// Empty unless the kernels can compute the shape in that way.
std::optional<Plan> plan_of(const Shape& shape, const Device& device, const Config& config);

// The configs that the planner weighs, and the time that it expects of a plan.
std::vector<Config> candidates_for(const Shape& shape, const Device& device);
double kernel_microseconds(const Shape& shape, const Device& device, const Plan& plan);

// Tiling::counts and Tiling::run.
bool counts_index(const Shape& shape);
int64_t run_length(const Shape& shape);

}  // namespace lowrank::thin
