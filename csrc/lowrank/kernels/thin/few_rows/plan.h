// The few-rows family is a small-rank product in one launch, for a decode step: up to 256
// half-precision vectors, of which a few share each pair. A cluster serves one pair of one slice.
// Each of its blocks asks for its whole share of B and of A at once, and they add up T = B X
// through shared memory.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "lowrank/kernels/thin/instances.h"

namespace lowrank::few_rows {

inline constexpr int kThreadsLog2 = 8;
inline constexpr int kThreads = 1 << kThreadsLog2;
inline constexpr int kWarps = kThreads / kWarpSize;
// A thread has one entry of the index.
inline constexpr int kMaxVectors = kThreads;
// A warp takes up to two strips of A at a time.
inline constexpr int kWarpRows = 64;
inline constexpr int kMaxParts = 16;
// Shared memory begins with an mbarrier and the block's vectors.
inline constexpr int kHeaderBytes = 384;

inline constexpr const auto& kInstances = kThinInstances;

inline constexpr int kBlocksPerSm = 2;

// The free parameters.
struct Config {
  int tile_vectors = 16;  // Or 8. A pair with more takes several turns.
  int cluster = 1;
  // A slice is cut into parts of about the widest one's rows over this. Each computes T for itself.
  int cuts = 1;
  // Whether the factors are loaded before the index has said that they are in use.
  bool loads_early = false;

  bool operator==(const Config&) const = default;
};

// How blockIdx.y gives a block its vectors.
enum class Slots : uint8_t {
  kTiles,    // There is no index.
  kPairs,    // The last is for the vectors without one.
  kVectors,  // It serves that vector's pair, unless an earlier vector has the same.
};

struct Tiling {
  int block_cols = 0;  // A block reads so many columns of B.
  // In shared memory, after B.
  int a_offset = 0;
  int sums_offset = 0;
  int inbox_offset = 0;
  uint8_t tile_vectors = 0;
  uint8_t cluster_log2 = 0;
  Slots slots = Slots::kTiles;
  bool loads_early = false;
};

struct Plan {
  Tiling tiling;
  int instance = 0;
  int part_rows = 0;  // At most.
  int grid_y = 0;
  int shared_bytes = 0;
  double microseconds = 0;
  static constexpr int64_t workspace_bytes = 0;
};

// Empty unless the kernels can compute the shape in that way.
std::optional<Plan> plan_of(const Shape& shape, const Device& device, const Config& config);

// If the slices other than the widest are of one width.
int64_t expected_parts(const Shape& shape, const Plan& plan);

// The configs that the planner weighs, and the time that it expects of a plan.
std::vector<Config> candidates_for(const Shape& shape, const Device& device);
double kernel_microseconds(const Shape& shape, const Device& device, const Plan& plan);

}  // namespace lowrank::few_rows
