#include "lowrank/choice.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "lowrank/cost.h"
#include "lowrank/tiling.h"

namespace lowrank {
namespace {

// Every block of the up phase reads every split, so more cost more than they gain.
constexpr int kMaxSplits = 128;
// A cluster repeats all of the down phase, which pays only while a block's share of B is small.
constexpr int64_t kMaxClusterShareBytes = int64_t{128} << 10;

void add_once(std::vector<int>& values, int value) {
  if (std::ranges::find(values, value) == values.end()) values.push_back(value);
}

// The tile heights that give from two blocks an SM down to a sixteenth of one, when each row tile
// is `tasks_per_tile` blocks.
std::vector<int> tile_heights(const Shape& shape, const Device& device, Family family, Phase phase,
                              int64_t tasks_per_tile) {
  const RowLimits limits = row_limits(shape, family, phase);
  const auto height = [&](int64_t tiles) {
    const int64_t rows = round_up<int64_t>(ceil_div(shape.rows(phase), tiles), limits.multiple);
    return static_cast<int>(std::clamp<int64_t>(rows, limits.multiple, limits.most));
  };
  std::vector<int> heights;
  for (int sixteenths = 16 * kBlocksPerSm; sixteenths > 0; sixteenths /= 2) {
    add_once(heights, height(std::max<int64_t>(1, device.sms * sixteenths / 16 / tasks_per_tile)));
  }
  // A tall staged tile may not fit in shared memory, and a warp's worth of rows always does.
  if (family != Family::kShuffle && heights.front() > kWarpRows) {
    add_once(heights, round_up(heights.front() / 2, limits.multiple));
    add_once(heights, kWarpRows);
  }
  return heights;
}

void place_groups(const Shape& shape, Plan& plan) {
  if (!shape.indexed) {
    plan.grid_y = static_cast<int>(ceil_div<int64_t>(shape.vectors, plan.group));
    plan.grid_z = shape.batch;
    return;
  }
  const int64_t window = std::min<int64_t>(shape.vectors, kIndexWindow);
  const int64_t slots = std::min(shape.pairs + 1, window);
  const int64_t turns = window / (plan.group * std::max<int64_t>(1, shape.pairs));
  plan.copies_log2 = floor_log2(std::max<int64_t>(1, turns));
  plan.grid_y = static_cast<int>(slots << plan.copies_log2);
  plan.grid_z = ceil_div<int64_t>(shape.vectors, kIndexWindow);
}

// Spare threads share the splits of a word, up to a warp of them.
uint8_t gather_log2(const Shape& shape, const Plan& plan) {
  const int64_t words = ceil_div<int64_t>(shape.k * sum_size_of(shape.factor_type), kWordBytes);
  const int items_log2 = ceil_log2(words) + ceil_log2(plan.group);
  const int wanted_log2 = ceil_log2(plan.tiling[kDown].splits.value) - 2;  // Four loads a thread.
  return static_cast<uint8_t>(std::clamp(std::min(kThreadsLog2 - items_log2, wanted_log2), 0, 5));
}

int prefetch_share(int64_t factor_bytes, int64_t limit_kib, int blocks) {
  constexpr int64_t kLineBytes = 128;
  constexpr int64_t kMostBytes = int64_t{256} << 10;
  const int64_t share = ceil_div<int64_t>(std::min(factor_bytes, limit_kib << 10), blocks);
  return static_cast<int>(std::min(round_up(share, kLineBytes), kMostBytes));
}

}  // namespace

Family tiled_family(const Shape& shape, const Device& device) {
  const int64_t longest = longest_shuffle_segment(shape);
  if (shape.vectors == 1 && !shape.indexed && shape.factor[kDown].contiguous &&
      shape.factor[kUp].contiguous && shape.k <= longest && shape.m <= longest * kMaxSplits) {
    return Family::kShuffle;
  }
  return size_of(shape.factor_type) == 2 && device.has_tensor_cores() ? Family::kTensorCore
                                                                      : Family::kRegisterTile;
}

int group_size(const Shape& shape, Family family) {
  if (family == Family::kShuffle) return 1;
  const int most = shape.factor_type == DType::kFloat64 ? kFewVectors : kManyVectors;
  return static_cast<int>(std::min<int64_t>(shape.vectors, most));
}

int64_t busy_groups(const Shape& shape, int group) {
  const int64_t turns = ceil_div<int64_t>(shape.vectors, group);
  return shape.indexed ? std::max(turns, std::min(shape.pairs, shape.vectors))
                       : turns * shape.batch;
}

std::vector<Choice> choices(const Shape& shape, const Device& device) {
  const Family family = tiled_family(shape, device);
  const int64_t groups = busy_groups(shape, group_size(shape, family));
  const std::vector<int> up_heights = tile_heights(shape, device, family, kUp, groups);
  std::vector<Choice> all;
  const auto add = [&](int cluster, int down_rows, int splits) {
    for (const int up_rows : up_heights) {
      all.push_back(with_fixed_rules(shape, {cluster, down_rows, splits, up_rows}));
    }
  };
  constexpr int kLeastSegmentBytes = 128;
  const int64_t most_splits =
      std::clamp<int64_t>(shape.m * size_of(shape.factor_type) / kLeastSegmentBytes, 1, kMaxSplits);
  const RowLimits limits = row_limits(shape, family, kDown);
  const int64_t least_splits = family == Family::kShuffle ? ceil_div<int64_t>(shape.m, longest_shuffle_segment(shape)) : 1;
  for (int splits = 1; splits <= most_splits; splits *= 2) {
    if (splits < 2 * least_splits || splits * groups <= int64_t{device.sms} * kBlocksPerSm) {
      for (const int rows : tile_heights(shape, device, family, kDown, splits * groups)) {
        add(0, rows, splits);
      }
    }
    if (splits <= device.max_cluster && shape.k <= limits.most &&
        shape.factor_bytes(kDown) <= splits * kMaxClusterShareBytes) {
      add(splits, round_up(std::max(1, static_cast<int>(shape.k)), limits.multiple), splits);
    }
  }
  return all;
}

std::optional<Plan> plan_of(const Shape& shape, const Device& device, const Choice& choice) {
  Plan plan;
  plan.family = tiled_family(shape, device);
  plan.cluster = choice.cluster;
  plan.group = group_size(shape, plan.family);
  plan.rank_pitch = round_up(static_cast<int>(shape.k), 8);
  place_groups(shape, plan);
  if (!lay_out_tiles(shape, device, choice, plan)) return std::nullopt;
  plan.gather_log2 = gather_log2(shape, plan);

  const Tiling& down = plan.tiling[kDown];
  const int blocks =
      plan.cluster > 0 ? round_up(plan.tiling[kUp].tasks(), plan.cluster) : down.tasks();
  plan.prefetch = {prefetch_share(shape.factor_bytes(kDown), choice.prefetch_b_kib, blocks),
                   prefetch_share(shape.factor_bytes(kUp), choice.prefetch_a_kib, blocks)};
  if (plan.cluster == 0) {
    plan.scratch_bytes = shape.batch * down.splits.value * shape.vectors * plan.rank_pitch *
                         sum_size_of(shape.factor_type);
  }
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

}  // namespace lowrank
