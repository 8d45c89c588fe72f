// The layer family is a whole adapted layer, W X + A (B X), for up to 64 half-precision vectors.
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
inline constexpr int kMaxVectors = 64;
inline constexpr int kMaxRank = 256;
inline constexpr int kGroupBytes = 48;
inline constexpr WarpShape kDownWarp{16, 16};

// W goes straight to registers, or on sm_90 through stages that TMA fills.
enum class Step : uint8_t { kDown, kDirect, kStaged };

struct Instance {
  Step step;
  DType factor;  // The type of the matrix that it multiplies: B, or W.
  DType x;
  WarpShape warp;

  bool operator==(const Instance&) const = default;
  constexpr TmaLoop loop() const {
    return {.type = x, .vectors = warp.vectors, .most_long_vectors = 32};
  }
};

// The one table of kernels.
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
  int vectors = 0;
  int bands = 0;
  int run_groups = 1;  // A warp multiplies so many octets by the same rows of A.
  int steps_log2 = 0;  // So many steps of 16 cover the largest rank.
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

// The staged tiles that the planner chooses among, and its choice of all.
std::vector<TmaConfig> staged_candidates(const Shape& shape, const Device& device);
Config default_config(const Shape& shape, const Device& device);

// Whether it is expected to be quicker than cuBLAS and then a call for the adapter.
bool beats_two_calls(const Shape& shape, const Device& device, const Plan& plan);

}  // namespace lowrank::layer
