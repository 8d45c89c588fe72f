// The layer family is a whole adapted layer, W X + A (B X), for up to 64 half-precision vectors.
// A small launch computes T = B X. The next starts at once and streams W past X, while a few warps
// of each block wait for T and work out the adapter's term. So the adapter hides under W's bytes.
#pragma once

#include <array>
#include <optional>

#include "lowrank/core/gemm_tiling.h"
#include "lowrank/core/vector_tiling.h"

namespace lowrank::layer {

inline constexpr int kAdapterWarps = 4;
inline constexpr int kAdapterThreads = kAdapterWarps * kWarpSize;
inline constexpr int kMostVectors = 64;
inline constexpr int kGroupBytes = 48;
inline constexpr WarpShape kDownWarp{16, 16};

struct Instance {
  bool down;
  DType factor;  // Of the matrix that it multiplies: B, or W.
  DType x;
  WarpShape warp;
  bool staged = false;
};

// The one table of kernels.
inline constexpr auto kInstances = [] {
  using enum DType;
  return std::to_array<Instance>({
      {true, kBFloat16, kBFloat16, kDownWarp},
      {true, kFloat16, kFloat16, kDownWarp},
      {true, kFloat32, kBFloat16, kDownWarp},
      {true, kFloat32, kFloat16, kDownWarp},
      {false, kBFloat16, kBFloat16, {16, 8}},
      {false, kBFloat16, kBFloat16, {32, 8}},
      {false, kBFloat16, kBFloat16, {16, 16}},
      {false, kBFloat16, kBFloat16, {16, 32}, true},
      {false, kBFloat16, kBFloat16, {16, 64}, true},
      {false, kFloat16, kFloat16, {16, 8}},
      {false, kFloat16, kFloat16, {32, 8}},
      {false, kFloat16, kFloat16, {16, 16}},
      {false, kFloat16, kFloat16, {16, 32}, true},
      {false, kFloat16, kFloat16, {16, 64}, true},
  });
}();

struct Config {
  GemmConfig down;
  GemmConfig base;
  int prefetch_bytes = 0;  // Of each row of W, which the first launch asks L2 for.
};

struct Plan {
  GemmTiling down;
  VectorTiling vectors;
  GemmTiling base;
  int down_instance = 0;
  int base_instance = 0;
  int prefetch_bytes = 0;
  // In shared memory, after the GEMM's: the adapter's term for each result, T, and where
  // each group of vectors has its A.
  int terms_offset = 0;
  int t_offset = 0;
  int groups_offset = 0;
  int shared_bytes = 0;
  int64_t workspace_bytes = 0;
  static constexpr double microseconds = 0;  // No other family takes a weight.
};

// What the planner would use, and the plan that follows from it, if that fits the device.
Config default_config(const Shape& shape, const Device& device);
std::optional<Plan> plan_of(const Shape& shape, const Device& device, const Config& config);

}  // namespace lowrank::layer
