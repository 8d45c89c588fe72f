// A base layer's GEMM with the adapters' up projection inside it, on sm_90:
//
//   Y = W X + scale * A T + bias
//
// The launch before computes T = B X. Each A T is then a few more steps of the GEMM's mainloop,
// which saves reading and writing Y a second time. Only those steps wait for T.
//
// Here, unlike in Problem, a vector is a row of its tile, and a row of W or A gives a column.
#pragma once

#include <array>
#include <optional>

#include "lowrank/core/shape.h"
#include "lowrank/runtime/launch.h"

namespace lowrank::base_gemm {

inline constexpr int kMaxRank = 256;
inline constexpr int kMaxStackedPairs = kWarpSize;  // A lane looks after each.
inline constexpr int kMaxListedPairs = 16;          // The parameters hold a tensor map for each.
inline constexpr int kMaxBlockRows = 128;
inline constexpr int kMaxStages = 16;

struct Instance {
  DType type;
  int cols;  // Of a block's tile of Y.
  bool column_major = false;

  bool operator==(const Instance&) const = default;
};

// The one table of kernels. A column-major W is for the backward pass, which has many vectors.
inline constexpr auto kInstances = [] {
  std::array<Instance, 20> all{};
  auto* next = all.begin();
  for (const DType type : {DType::kBFloat16, DType::kFloat16}) {
    for (int cols = 32; cols <= 256; cols += 32) *next++ = {type, cols};
    for (const int cols : {128, 256}) *next++ = {type, cols, true};
  }
  return all;
}();

struct Config {
  int cols = 256;
  int stages = 4;
  // The two blocks of a cluster lie side by side, and each loads half of their X for both. Or else
  // they lie one above the other, and do so with W.
  bool shares_x = false;
};

// Shared memory:  [ header | stage 0 | stage 1 | ... | each warp's boxes of Y ]
// A stage:        [ a panel of X or T | a panel of W or A ], as blocks/sm90_tiling.h draws them
struct Tiling {
  int vectors = 0;
  int n = 0;
  int m = 0;
  int block_rows = 0;
  int math_warps = 0;
  int row_tiles = 0;  // These two count the clusters' tiles.
  int col_tiles = 0;
  int stages = 0;
  int matrix_offset = 0;
  int stage_bytes = 0;
  int boxes_offset = 0;
  bool shares_x = false;
};

struct Plan {
  Tiling tiling;
  int instance = 0;
  int clusters = 0;
  int shared_bytes = 0;
  // Unless it is 0, a launch before copies T and A to the workspace, as aligned rows of that rank.
  int packed_rank = 0;
  int64_t workspace_bytes = 0;
  double microseconds = 0;
  double base_microseconds = 0;  // Of those, for the steps with W.
};

// The plan that follows from a config, if that fits the shape and the device.
std::optional<Plan> plan_of(const Shape& shape, const Device& device, const Config& config);

// The quickest, if there is any. It leaves room on each SM for a block of the launch before, if
// that block's shared memory is given.
std::optional<Plan> quickest_plan(const Shape& shape, const Device& device,
                                  int shared_bytes_beside = 0);

// The problem's `saved` is T. With `starts_early`, the launch before is one of ours, which releases
// this one only once all else is ready.
void launch(const Problem& problem, const Plan& plan, bool starts_early, const Context& context);
std::string describe(const Plan& plan);
std::span<const Kernel> kernels();

}  // namespace lowrank::base_gemm
