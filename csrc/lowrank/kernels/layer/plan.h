// The layer family is a whole adapted layer, W X + A (B X), with a dense or a 4-bit W, for
// half-precision vectors in tiles of up to 64.
// A small launch computes T = B X. The next starts at once and streams W past X, while a few warps
// of each block wait for T and work out the adapter's term. So the adapter hides under W's bytes.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "lowrank/blocks/sm90_tiling.h"
#include "lowrank/blocks/vector_tiling.h"

namespace lowrank::layer {

// The threads of a block of the second launch. The warps that do not stream W are the adapter's.
inline constexpr int kDirectThreads = kGemmThreads + 4 * kWarpSize;
inline constexpr int kStagedThreads = 16 * kWarpSize;
inline constexpr int kTileVectors = 64;
inline constexpr int kMaxVectors = 1024;
inline constexpr int kMaxRank = 256;
inline constexpr int kGroupBytes = 48;
inline constexpr WarpShape kDownWarp{16, 16};
// In shared memory, for a 4-bit W: dequantizer.cuh has the layout.
inline constexpr int kTableBytes = (256 * kWarpSize + 256 + 4) * 4;

inline int64_t weight_row_bytes(const Shape& shape, int64_t elements) {
  return shape.is_quantized() ? elements / 2 : elements * size_of(shape.vector_type);
}

// W goes straight to registers, or on sm_90 through stages that TMA fills.
enum class Step : uint8_t { kDown, kDirect, kStaged };

struct Instance {
  Step step;
  DType factor;  // The type of the matrix that it multiplies: B, or W.
  DType x;
  WarpShape warp;
  bool quantized = false;

  bool operator==(const Instance&) const = default;
  constexpr TmaLoop loop() const {
    return {.type = x, .vectors = warp.vectors, .most_long_vectors = 32, .quantized = quantized};
  }
};

// The one table of kernels. Those that differ only in their vectors go from the fewest to the most.
inline constexpr auto kInstances = [] {
  using enum DType;
  return std::to_array<Instance>({
      {Step::kDown, kBFloat16, kBFloat16, kDownWarp},
      {Step::kDown, kFloat16, kFloat16, kDownWarp},
      {Step::kDown, kFloat32, kBFloat16, kDownWarp},
      {Step::kDown, kFloat32, kFloat16, kDownWarp},
      {Step::kDirect, kBFloat16, kBFloat16, {16, 8}},
      {Step::kDirect, kBFloat16, kBFloat16, {32, 8}},
      {Step::kDirect, kBFloat16, kBFloat16, {16, 16}},
      {Step::kDirect, kFloat16, kFloat16, {16, 8}},
      {Step::kDirect, kFloat16, kFloat16, {32, 8}},
      {Step::kDirect, kFloat16, kFloat16, {16, 16}},
      {Step::kStaged, kBFloat16, kBFloat16, {16, 32}},
      {Step::kStaged, kBFloat16, kBFloat16, {16, 64}},
      {Step::kStaged, kFloat16, kFloat16, {16, 32}},
      {Step::kStaged, kFloat16, kFloat16, {16, 64}},
      {Step::kDirect, kBFloat16, kBFloat16, {32, 8}, true},
      {Step::kDirect, kBFloat16, kBFloat16, {32, 16}, true},
      {Step::kDirect, kBFloat16, kBFloat16, {32, 32}, true},
      {Step::kDirect, kFloat16, kFloat16, {32, 8}, true},
      {Step::kDirect, kFloat16, kFloat16, {32, 16}, true},
      {Step::kDirect, kFloat16, kFloat16, {32, 32}, true},
      {Step::kStaged, kBFloat16, kBFloat16, {16, 8}, true},
      {Step::kStaged, kBFloat16, kBFloat16, {16, 32}, true},
      {Step::kStaged, kBFloat16, kBFloat16, {16, 64}, true},
      {Step::kStaged, kFloat16, kFloat16, {16, 8}, true},
      {Step::kStaged, kFloat16, kFloat16, {16, 32}, true},
      {Step::kStaged, kFloat16, kFloat16, {16, 64}, true},
  });
}();

struct Config {
  GemmConfig down;
  GemmConfig direct;
  TmaConfig staged{.stages = 0};  // With any stages, it takes the place of `direct`.
  int prefetch_bytes = 0;         // The first launch asks L2 for so much of each row of W.
};

// The work of a block's adapter warps.
struct AdapterTiling {
  int first_thread = 0;
  int threads = 0;
  int vectors = 0;  // Of the whole problem.
  int tile_vectors = 0;
  int bands = 0;
  int steps_log2 = 0;   // So many of mma's steps cover the largest rank.
  int summed_log2 = 0;  // It counts the slices, if they are summed.
  int summed_mask = 0;
  int run_groups = 1;       // A warp multiplies so many octets by the same rows of A.
  int distinct_groups = 1;  // Any later ones have the same A as one of these.
  // In shared memory, after the GEMM's: the adapter's term for each result, T, and where each group
  // of vectors has its A.
  int terms_offset = 0;
  int terms_pitch = 0;
  int t_offset = 0;
  int groups_offset = 0;
};

struct Plan {
  GemmTiling down;
  VectorTiling vectors;
  GemmTiling direct;
  TmaTiling staged;
  AdapterTiling adapter;
  int table_offset = 0;
  int down_instance = 0;
  int base_instance = 0;
  int prefetch_bytes = 0;
  int shared_bytes = 0;
  int64_t workspace_bytes = 0;
  static constexpr double microseconds = 0;  // No other family takes a weight.

  bool is_staged() const { return staged.stages > 0; }
};

// The plan that follows from a config, if that fits the device.
std::optional<Plan> plan_of(const Shape& shape, const Device& device, const Config& config);

// The first launch alone, which leaves most of each SM to another family's GEMM. It writes T
// straight to `saved`, whose rows must be aligned, and all ranks multiples of kRankMultiple.
std::optional<Plan> plan_of_down(const Shape& shape, const Device& device,
                                 const GemmConfig& config);

// The staged tiles that the planner chooses among, and its choice of all.
std::vector<TmaConfig> staged_candidates(const Shape& shape, const Device& device);
Config default_config(const Shape& shape, const Device& device);
GemmConfig down_config(const Shape& shape, const Device& device, bool in_one_part);

// The loads of a warp of the first launch come in rounds, each of which waits for memory.
struct DownWork {
  double rounds;
  double busy_share;  // Of the SMs.
};
DownWork work_of_down(const Shape& shape, const Device& device, const Plan& plan);

// For a staged plan and a dense W.
double kernel_microseconds(const Shape& shape, const Device& device, const Plan& plan);

// Whether it may be quicker than one call for the base layer and one for the adapter.
bool beats_two_calls(const Shape& shape, const Device& device, const Plan& plan);

}  // namespace lowrank::layer
