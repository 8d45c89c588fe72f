#include "lowrank/choice.h"

#include <algorithm>
#include <limits>

#include "lowrank/cost.h"
#include "lowrank/tiling.h"

namespace lowrank {
namespace {

// Every block of the up phase reads every split, so more cost more than they gain.
constexpr int kMaxSplits = 128;

Family tiled_family(const Shape& shape, const Device& device) {
  if (shape.vectors == 1 && !shape.indexed) return Family::kShuffle;
  const bool half = size_of(shape.factor_type) == 2;
  return half && device.has_tensor_cores() ? Family::kTensorCore : Family::kRegisterTile;
}

// The largest group that a kernel is compiled for, and half of it, which needs less shared memory.
std::vector<int> group_sizes(const Shape& shape, Family family) {
  int most = kFewVectors;
  if (family == Family::kTensorCore) most = kTensorVectors;
  if (shape.factor_type == DType::kFloat32 && !shape.indexed) most = kManyVectors;
  const auto even = [&](int64_t limit) {
    return static_cast<int>(shape.indexed
                                ? std::min(shape.vectors, limit)
                                : ceil_div(shape.vectors, ceil_div(shape.vectors, limit)));
  };
  if (most == kFewVectors || shape.vectors <= most / 2) return {even(most)};
  return {even(most), even(most / 2)};
}

// The tile heights that give from four blocks an SM down to an eighth of one, when each row tile is
// `tasks_per_tile` blocks.
std::vector<int> tile_heights(const Shape& shape, const Device& device, Family family, Phase phase,
                              int64_t tasks_per_tile) {
  const RowLimits limits = row_limits(shape, family, phase);
  const int64_t rows = ceil_div<int64_t>(shape.rows(phase), 1 << limits.period_log2);
  std::vector<int> heights;
  const auto add = [&](int64_t wanted) {
    const auto height = static_cast<int>(std::clamp<int64_t>(
        round_up<int64_t>(wanted, limits.multiple), limits.multiple, limits.most));
    if (std::ranges::find(heights, height) == heights.end()) heights.push_back(height);
  };
  for (int eighths = 32; eighths > 0; eighths /= 2) {
    const int64_t tiles = device.sms * eighths / 8 / tasks_per_tile >> limits.period_log2;
    add(ceil_div(rows, std::max<int64_t>(1, tiles)));
  }
  // The sums of a tall tile may not fit in shared memory.
  if (heights.front() > limits.most / 4) add(std::min<int64_t>(rows, limits.most / 4));
  return heights;
}

Plan grouped_plan(const Shape& shape, Family family, int group, int splits) {
  Plan plan;
  plan.family = family;
  plan.group = group;
  plan.rank_pitch = round_up(static_cast<int>(shape.k), 8);
  plan.scratch_bytes =
      shape.batch * shape.vectors * splits * plan.rank_pitch * sum_size_of(shape.factor_type);
  if (!shape.indexed) {
    plan.grid_y = static_cast<int>(ceil_div<int64_t>(shape.vectors, group));
    plan.grid_z = shape.batch;
    return plan;
  }
  const int64_t window = std::min<int64_t>(shape.vectors, kIndexWindow);
  const int64_t slots = std::min(shape.pairs + 1, window);
  const int64_t turns = window / (group * std::max<int64_t>(1, shape.pairs));
  plan.copies_log2 = floor_log2(std::max<int64_t>(1, turns));
  plan.grid_y = static_cast<int>(slots << plan.copies_log2);
  plan.grid_z = ceil_div<int64_t>(shape.vectors, kIndexWindow);
  return plan;
}

// The first 2 MB of B gain 0.15 to 0.5 us, and more delay the loads that are waited for. Any
// prefetch of A loses, since the up phase's own loads are in flight by then. Only a B in one piece
// is fetched by its addresses, and a stack only if every pair may be in use.
int prefetch_bytes(const Shape& shape, const Plan& plan) {
  constexpr int64_t kMostBytes = int64_t{2} << 20;
  constexpr int64_t kMostShareBytes = int64_t{256} << 10;
  constexpr int64_t kMostBlocks = 4096;
  const int64_t span_bytes = shape.factor[kDown].span * size_of(shape.factor_type);
  const int64_t blocks = int64_t{plan.tiling[kDown].tasks()} * plan.grid_y;
  if (span_bytes > 2 * shape.factor_bytes(kDown) * std::max<int64_t>(1, shape.pairs) ||
      shape.pairs > shape.vectors || plan.grid_z > 1 || blocks > kMostBlocks) {
    return 0;
  }
  return static_cast<int>(std::min({span_bytes, kMostBytes, kMostShareBytes * blocks}) /
                          kWordBytes * kWordBytes);
}

}  // namespace

int64_t busy_groups(const Shape& shape, int group) {
  const int64_t turns = ceil_div<int64_t>(shape.vectors, group);
  return shape.indexed ? std::max(turns, std::min(shape.pairs, shape.vectors))
                       : turns * shape.batch;
}

std::vector<Choice> choices(const Shape& shape, const Device& device) {
  std::vector<Choice> all;
  if (!shape.factor[kDown].contiguous || !shape.factor[kUp].contiguous ||
      (shape.indexed && shape.factor_type == DType::kFloat64)) {
    return all;
  }
  const Family family = tiled_family(shape, device);
  const int64_t bytes = shape.m * size_of(shape.factor_type);
  constexpr int kLeastSegmentBytes = 128;
  constexpr int kEasyVectorBytes = 16 << 10;
  for (const int group : group_sizes(shape, family)) {
    const int64_t groups = busy_groups(shape, group);
    const std::vector<int> up_heights = tile_heights(shape, device, family, kUp, groups);
    for (int splits = 1; splits <= kMaxSplits; splits *= 2) {
      for (const int down_rows : tile_heights(shape, device, family, kDown, splits * groups)) {
        for (const int up_rows : up_heights) {
          all.push_back({group, down_rows, splits, up_rows});
        }
      }
      const bool fills_device = splits * groups >= int64_t{device.sms} * kBlocksPerSm;
      if (bytes < int64_t{2} * splits * kLeastSegmentBytes) break;
      if (fills_device && bytes * group <= int64_t{splits} * kEasyVectorBytes) break;
    }
  }
  return all;
}

std::optional<Plan> plan_of(const Shape& shape, const Device& device, const Choice& choice) {
  Plan plan = grouped_plan(shape, tiled_family(shape, device), choice.group, choice.splits);
  const auto down = tile(shape, device, plan, kDown, choice.down_rows, choice.splits);
  const auto up = tile(shape, device, plan, kUp, choice.up_rows, 1);
  if (!down || !up) return std::nullopt;
  plan.tiling = {*down, *up};
  // The lanes that share the splits of a word are all of one warp and one vector.
  const int layers = gather_shape(plan.family == Family::kShuffle).layers;
  plan.gather_log2 = ceil_log2(ceil_div(choice.splits, layers));
  if (1 << plan.gather_log2 > std::min(kWarpSize, kThreads >> ceil_log2(plan.group)))
    return std::nullopt;
  plan.prefetch_bytes = prefetch_bytes(shape, plan);
  return plan;
}

std::optional<Choice> best_choice(const Shape& shape, const Device& device) {
  std::optional<Choice> best;
  double least = std::numeric_limits<double>::infinity();
  for (const Choice& choice : choices(shape, device)) {
    const std::optional<Plan> plan = plan_of(shape, device, choice);
    if (!plan) continue;
    const double cost = kernel_microseconds(shape, device, *plan);
    if (cost < least) {
      least = cost;
      best = choice;
    }
  }
  return best;
}

Plan generic_plan(const Shape& shape) {
  Plan plan = grouped_plan(shape, Family::kGeneric, kFewVectors, 1);
  for (const Phase phase : {kDown, kUp}) {
    Tiling& tiling = plan.tiling[phase];
    tiling.tile_rows = static_cast<int16_t>(phase == kDown ? kWarps : 8 * kWarps);
    tiling.row_tiles =
        std::max(1, ceil_div<int>(static_cast<int>(shape.rows(phase)), tiling.tile_rows));
    tiling.segment = static_cast<int>(shape.depth(phase));
    tiling.shared_bytes = kGroupListBytes;
  }
  return plan;
}

}  // namespace lowrank
