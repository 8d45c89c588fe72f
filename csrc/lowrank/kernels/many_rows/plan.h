// The many-rows family is for more than 16 half-precision vectors, at any rank and in any layout: x
// and y stream past the factors. One launch computes T = B X and the next Y = A T, both on the
// tensor cores.
#pragma once

#include <array>
#include <optional>

#include "lowrank/blocks/gemm_tiling.h"
#include "lowrank/blocks/vector_tiling.h"

namespace lowrank::many_rows {

// Beyond this many vectors a wide product is bound by arithmetic, where cuBLAS is quicker.
inline constexpr int kMaxLargeRankVectors = 128;

// A block of the up kernel for small ranks takes this many rows of A at a time.
inline constexpr int kSweepRows = kStripRows * kGemmWarps;

// Above rank 32, a strip that takes a register for each element, as it is loaded or widened, leaves
// that kernel no room for a second block.
constexpr int up_blocks_per_sm(DType factor, int64_t rank) {
  return rank <= kMaxSmallRank / 2 || factor == DType::kBFloat16 ? 2 : 1;
}

enum class Step : uint8_t {
  kSort,
  kDown,
  kDownWithDropout,
  kStagedDown,
  kSum,
  kSmallRankUp,
  kLargeRankUp,
  kStagedUp,  // It takes T in bfloat16.
  kSave,      // In place of the up phase, for B X alone.
};

struct Instance {
  Step step;
  int size;  // The most vectors in the window of a sort or of a warp, or ranks of a small-rank
             // product.
  DType factor = DType::kFloat32;
  DType x = DType::kFloat32;
};

// The one table of kernels. For each step and types, from the smallest to the largest.
inline constexpr auto kInstances = [] {
  using enum DType;
  return std::to_array<Instance>({
      {Step::kSum, 0},
      {Step::kSort, 1024},
      {Step::kSort, 4096},
      {Step::kDown, 32, kBFloat16, kBFloat16},
      {Step::kDown, 32, kFloat16, kFloat16},
      {Step::kDown, 32, kFloat32, kBFloat16},
      {Step::kDown, 32, kFloat32, kFloat16},
      {Step::kDownWithDropout, 32, kBFloat16, kBFloat16},
      {Step::kDownWithDropout, 32, kFloat16, kFloat16},
      {Step::kDownWithDropout, 32, kFloat32, kBFloat16},
      {Step::kDownWithDropout, 16, kFloat32, kFloat16},  // 32 would spill.
      {Step::kStagedDown, 32, kBFloat16, kBFloat16},
      {Step::kStagedDown, 64, kBFloat16, kBFloat16},
      {Step::kStagedDown, 128, kBFloat16, kBFloat16},
      {Step::kStagedDown, 32, kFloat16, kFloat16},
      {Step::kStagedDown, 64, kFloat16, kFloat16},
      {Step::kStagedDown, 128, kFloat16, kFloat16},
      {Step::kSmallRankUp, 16, kBFloat16, kBFloat16},
      {Step::kSmallRankUp, 32, kBFloat16, kBFloat16},
      {Step::kSmallRankUp, 64, kBFloat16, kBFloat16},
      {Step::kSmallRankUp, 16, kFloat16, kFloat16},
      {Step::kSmallRankUp, 32, kFloat16, kFloat16},
      {Step::kSmallRankUp, 64, kFloat16, kFloat16},
      {Step::kSmallRankUp, 16, kFloat32, kBFloat16},
      {Step::kSmallRankUp, 32, kFloat32, kBFloat16},
      {Step::kSmallRankUp, 64, kFloat32, kBFloat16},
      {Step::kSmallRankUp, 16, kFloat32, kFloat16},
      {Step::kSmallRankUp, 32, kFloat32, kFloat16},
      {Step::kSmallRankUp, 64, kFloat32, kFloat16},
      {Step::kLargeRankUp, 32, kBFloat16, kBFloat16},
      {Step::kLargeRankUp, 32, kFloat16, kFloat16},
      {Step::kLargeRankUp, 32, kFloat32, kBFloat16},
      {Step::kLargeRankUp, 32, kFloat32, kFloat16},
      {Step::kStagedUp, 32, kBFloat16, kBFloat16},
      {Step::kStagedUp, 64, kBFloat16, kBFloat16},
      {Step::kStagedUp, 128, kBFloat16, kBFloat16},
      {Step::kSave, 0, kBFloat16, kBFloat16},
      {Step::kSave, 0, kFloat16, kFloat16},
      {Step::kSave, 0, kFloat32, kBFloat16},
      {Step::kSave, 0, kFloat32, kFloat16},
  });
}();

inline constexpr int kSumInstance = 0;
static_assert(kInstances[kSumInstance].step == Step::kSum);

// By phase. The up kernel for small ranks has only tile_rows, in whole sweeps, and tile_vectors.
struct Config {
  Grouping grouping = Grouping::kRuns;
  int sort_window = 1024;
  std::array<GemmConfig, 2> gemm{};
};

struct Plan {
  std::array<GemmTiling, 2> tiling{};
  std::array<VectorTiling, 2> vectors{};
  std::array<int, 2> instance{};
  int sort_instance = 0;
  bool has_sum_launch = false;
  // In the workspace, after T.
  int64_t rounded_offset = 0;
  int64_t sort_offset = 0;
  int64_t workspace_bytes = 0;
  double microseconds = 0;
};

// Whether a step has a kernel for the shape's types, and can read its operands.
bool has_step(Step step, const Shape& shape);

// The bytes of T's parts that a block of the up kernel for small ranks would add up.
int64_t gathered_bytes(const Shape& shape, const Config& config, const Plan& plan);

// What the planner would use, the plan that follows from it if that fits the device, and the time
// that it expects.
Config default_config(const Shape& shape, const Device& device);
std::optional<Plan> plan_of(const Shape& shape, const Device& device, const Config& config);
double kernel_microseconds(const Shape& shape, const Device& device, const Config& config);

}  // namespace lowrank::many_rows
