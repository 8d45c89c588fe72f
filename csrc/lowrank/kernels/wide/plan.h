// The wide family is for a rank above 16 and up to 1024 half-precision vectors, on sm_90. The
// factors are most of the bytes. One launch computes T = B X, and the next, which starts early and
// loads A meanwhile, Y = A T.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "lowrank/blocks/sm90_tiling.h"

namespace lowrank::wide {

// The one table of kernels. For each phase, type and kind of rows, from the smallest to the
// largest.
inline constexpr auto kInstances = [] {
  std::array<TmaLoop, 18> all{};
  auto* next = all.begin();
  for (const DType type : {DType::kBFloat16, DType::kFloat16}) {
    for (const int vectors : {32, 64, 128}) {
      *next++ = {type, vectors};
      *next++ = {type, vectors, true};
      *next++ = {type, vectors, true, Rows::kShifted};
    }
  }
  return all;
}();

// The down launch applies a nonlinearity to tiles of up to so many vectors, unless an activation
// follows a norm.
inline constexpr int kMaxNonlinearVectors = 64;

// A block of the up launch reads no more sums of squares, or a middle launch is quicker.
inline constexpr int kMaxSquares = 8192;

// For a norm: each vector has a sum of squares for each run of its ranks.
struct Squares {
  float* data = nullptr;
  int runs = 0;
  int run_log2 = 0;

  constexpr int pitch() const { return (runs + 3) & ~3; }
};

struct Config {
  std::array<TmaConfig, 2> tile{};  // By phase.
};

struct Plan {
  std::array<TmaTiling, 2> tiling{};
  std::array<int, 2> instance{};
  int padded_rank = 0;             // Zeros pad T to whole steps.
  bool has_middle_launch = false;  // For the nonlinearity.
  Squares squares;
  int64_t sums_offset = 0;  // In the workspace: the squares, or the sums for a middle launch.
  int64_t workspace_bytes = 0;
  double microseconds = 0;
};

// Those that have a launch.
inline std::span<const Phase> phases_of(const Shape& shape) {
  static constexpr std::array kBoth{kDown, kUp};
  return std::span(kBoth).first(shape.is_down_only() ? 1 : 2);
}

// The plan that follows from a config, if that fits the device.
std::optional<Plan> plan_of(const Shape& shape, const Device& device, const Config& config);

// For one launch: its kernel, its tiling, and the shared memory that it asks for.
int find_instance(const Shape& shape, Phase phase, int tile_vectors);
std::optional<TmaTiling> tiling_of(const Shape& shape, const Device& device, Phase phase,
                                   const TmaConfig& config);
int requested_bytes(const Device& device, Phase phase, const TmaTiling& tiling);

// The tiles that the planner chooses among, its choice, and the time that it expects.
std::vector<TmaConfig> candidates_for(const Shape& shape, const Device& device, Phase phase);
Config default_config(const Shape& shape, const Device& device);
double kernel_microseconds(const Shape& shape, const Device& device, const Plan& plan);

}  // namespace lowrank::wide
