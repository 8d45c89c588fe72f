#include "lowrank/choice.h"

#include <algorithm>
#include <cmath>

#include "lowrank/cost.h"
#include "lowrank/schedule.h"

namespace lowrank {
namespace {

// Every block of the up phase reads every part of B X, so more cost more than they gain.
constexpr int kMaxPartials = 128;
constexpr int kMaxPeers = kWarps;  // As many parts as a tile's sums can have.
constexpr int kLeastSegmentBytes = 128;

Family tiled_family(const Shape& shape, const Device& device, int group) {
  if (group == 1) return Family::kShuffle;
  const bool half = size_of(shape.factor_type) == 2;
  return half && device.has_tensor_cores() ? Family::kTensorCore : Family::kRegisterTile;
}

// The largest group that a kernel is compiled for, and half of it, which needs less shared memory.
// A quarter gains nothing. Small factors may be read again from L2 for each vector, since the
// kernel for one is the quickest.
std::vector<int> group_sizes(const Shape& shape, const Device& device) {
  constexpr int64_t kMostRereadBytes = int64_t{12} << 20;
  int most = kFewVectors;
  if (tiled_family(shape, device, most) == Family::kTensorCore) most = kTensorVectors;
  if (shape.factor_type == DType::kFloat32 && !shape.indexed) most = kManyVectors;
  const auto even = [&](int64_t limit) {
    return static_cast<int>(shape.indexed
                                ? std::min(shape.vectors, limit)
                                : ceil_div(shape.vectors, ceil_div(shape.vectors, limit)));
  };
  std::vector<int> sizes{even(most)};
  if (most > kFewVectors && shape.vectors > most / 2) sizes.push_back(even(most / 2));
  const int64_t rereads = shape.vectors - std::max<int64_t>(1, shape.pairs);
  const int64_t elements = std::max<int64_t>(1, (shape.n + shape.m) * shape.k);
  if (shape.vectors > 1 && shape.vectors <= kMostVectors &&
      rereads <= kMostRereadBytes / size_of(shape.factor_type) / elements) {
    sizes.push_back(1);
  }
  return sizes;
}

// Lists the cuts of one phase of a menu.
class Cutter {
 public:
  Cutter(const Shape& shape, const Device& device, int group, Phase phase)
      : device_(device),
        phase_(phase),
        limits_(row_limits(shape, tiled_family(shape, device, group), phase)),
        rows_(ceil_div<int64_t>(shape.rows(phase), 1 << limits_.period_log2)),
        line_bytes_(shape.depth(phase) * size_of(shape.factor_type)),
        group_(group),
        groups_(busy_groups(shape, group)),
        splittable_(phase == kDown || !shape.indexed) {}

  // From four blocks an SM down to an eighth of one. The up phase can add up its splits only
  // within a cluster.
  std::vector<Cut> for_grid() && {
    constexpr int kEasyVectorBytes = 4 << 10;
    for (int splits = 1; splits <= 2 * kMaxPartials && can_split(splits); splits *= 2) {
      if (phase_ == kDown || splits == 1) add_for_grid(splits, ceil_div(splits, kMaxPartials));
      const int peers = std::min(splits, kMaxPeers);
      if (peers > 1 && (phase_ == kDown || peers == splits)) add_for_grid(splits, peers);
      const bool fills_device = splits * groups_ >= int64_t{device_.sms} * kBlocksPerSm;
      if (fills_device && line_bytes_ * group_ <= int64_t{splits} * kEasyVectorBytes) break;
    }
    return std::move(cuts_);
  }

  // The down phase fills one cluster, and the up phase up to all that fit at once.
  std::vector<Cut> for_standalone() && {
    for (int size_log2 = 0; size_log2 <= kMaxClusterLog2; ++size_log2) {
      const int size = 1 << size_log2;
      if (device_.clusters[size_log2] == 0) break;
      if (phase_ == kDown) {
        for (int splits = 1; splits <= size && can_split(splits); splits *= 2) {
          add(size / splits, splits, 1);
        }
      } else {
        add(size, 1, 1);
        add(device_.sms / size / groups_, 1, 1);
        add(device_.clusters[size_log2] / groups_ * size, 1, 1);
      }
    }
    return std::move(cuts_);
  }

 private:
  bool can_split(int splits) const {
    return splits == 1 || (splittable_ && line_bytes_ >= int64_t{splits} * kLeastSegmentBytes);
  }

  void add_for_grid(int splits, int peers) {
    const int cluster_sms = usable_sms(device_, floor_log2(peers));
    if (cluster_sms == 0) return;
    for (int eighths = 32; eighths > 0; eighths /= 2) {
      add(int64_t{device_.sms} * eighths / 8 / (splits * groups_), splits, peers);
    }
    for (int per_sm = 1; per_sm <= kBlocksPerSm; ++per_sm) {
      add(int64_t{cluster_sms} * per_sm / (splits * groups_), splits, peers);
    }
  }

  // About so many row tiles.
  void add(int64_t tiles, int splits, int peers) {
    const int64_t wanted = ceil_div(rows_, std::max<int64_t>(1, tiles >> limits_.period_log2));
    const auto add_height = [&](int64_t rows) {
      const auto height = static_cast<int>(std::clamp<int64_t>(
          round_up<int64_t>(rows, limits_.multiple), limits_.multiple, limits_.most));
      const Cut cut{height, splits, peers};
      if (std::ranges::find(cuts_, cut) == cuts_.end()) cuts_.push_back(cut);
    };
    add_height(wanted);
    // The sums of a tall tile may not fit in shared memory.
    if (wanted > limits_.most / 4) add_height(limits_.most / 4);
  }

  const Device& device_;
  Phase phase_;
  RowLimits limits_;
  int64_t rows_;  // Of one period.
  int64_t line_bytes_;
  int group_;
  int64_t groups_;
  bool splittable_;
  std::vector<Cut> cuts_;
};

Plan grouped_plan(const Shape& shape, Family family, int group, int partials) {
  Plan plan;
  plan.family = family;
  plan.group = group;
  plan.rank_pitch = round_up(static_cast<int>(shape.k), 8);
  plan.partials_log2 = floor_log2(partials);
  plan.scratch_bytes =
      shape.batch * shape.vectors * partials * plan.rank_pitch * sum_size_of(shape.factor_type);
  if (!shape.indexed || family == Family::kShuffle) {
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
  const int64_t blocks = int64_t{plan.blocks(kDown)} * plan.grid_y;
  if (span_bytes > 2 * shape.factor_bytes(kDown) * std::max<int64_t>(1, shape.pairs) ||
      shape.pairs > shape.vectors || plan.grid_z > 1 || blocks > kMostBlocks) {
    return 0;
  }
  return static_cast<int>(std::min({span_bytes, kMostBytes, kMostShareBytes * blocks}) /
                          kWordBytes * kWordBytes);
}

// B X lands where the up phase reads it, unless it must first be summed or shifted.
bool make_standalone(const Shape& shape, const Device& device, Plan& plan) {
  const Tiling& up = plan.tiling[kUp];
  const int sum_size = sum_size_of(shape.factor_type);
  plan.standalone = true;
  plan.scratch_bytes = 0;
  // A block may send to itself only in a cluster of two or more.
  plan.cluster_log2 = ceil_log2(std::max(2, plan.tiling[kDown].tasks()));
  if (plan.partials_log2 == 0 && !up.ragged) {
    plan.partials_offset = up.vectors_offset;
    plan.rank_pitch = up.vector_pitch / sum_size;
  } else {
    plan.partials_offset = plan.shared_bytes;
    plan.shared_bytes += plan.group * plan.rank_pitch * sum_size << plan.partials_log2;
  }
  return plan.cluster_log2 <= kMaxClusterLog2 && device.clusters[plan.cluster_log2] > 0;
}

}  // namespace

int64_t busy_groups(const Shape& shape, int group) {
  const int64_t turns = ceil_div<int64_t>(shape.vectors, group);
  return shape.indexed ? std::max(turns, std::min(shape.pairs, shape.vectors))
                       : turns * shape.batch;
}

std::vector<Menu> menus(const Shape& shape, const Device& device) {
  // Beyond this, one cluster takes longer to read B than a second launch costs.
  constexpr int64_t kMostStandaloneBytes = int64_t{2} << 20;
  std::vector<Menu> all;
  if (!shape.factor[kDown].contiguous || !shape.factor[kUp].contiguous ||
      (shape.indexed && shape.factor_type == DType::kFloat64)) {
    return all;
  }
  for (const int group : group_sizes(shape, device)) {
    const auto cutter = [&](Phase phase) { return Cutter(shape, device, group, phase); };
    all.push_back({group, false, {cutter(kDown).for_grid(), cutter(kUp).for_grid()}});
    if (device.clusters[0] == 0 || shape.factor_bytes(kDown) > kMostStandaloneBytes) continue;
    all.push_back({group, true, {cutter(kDown).for_standalone(), cutter(kUp).for_standalone()}});
  }
  return all;
}

std::optional<Plan> plan_of(const Shape& shape, const Device& device, const Choice& choice) {
  const int partials = choice.cut[kDown].splits / choice.cut[kDown].peers;
  Plan plan =
      grouped_plan(shape, tiled_family(shape, device, choice.group), choice.group, partials);
  for (const Phase phase : {kDown, kUp}) {
    const int offset = choice.standalone && phase == kUp ? plan.shared_bytes : kHeaderBytes;
    const std::optional<Tiling> tiling =
        tile(shape, device, plan, phase, choice.cut[phase], offset);
    if (!tiling) return std::nullopt;
    plan.tiling[phase] = *tiling;
    plan.cluster_log2 = std::max(plan.cluster_log2, tiling->peers_log2);
    plan.shared_bytes =
        std::max(plan.shared_bytes, round_up(shared_end(shape, plan, *tiling), kLineBytes));
  }
  if (choice.standalone && !make_standalone(shape, device, plan)) return std::nullopt;
  // The lanes that share the splits of a word are all of one warp and one vector.
  const int layers = gather_shape(plan.family == Family::kShuffle).layers;
  plan.gather_log2 = ceil_log2(ceil_div(partials, layers));
  if (1 << plan.gather_log2 > std::min(kWarpSize, kThreads >> ceil_log2(plan.group)) ||
      plan.shared_bytes > device.shared_per_block) {
    return std::nullopt;
  }
  plan.prefetch_bytes = prefetch_bytes(shape, plan);
  return plan;
}

Offer descend(const Menu& menu, Offer start, const std::function<double(const Choice&)>& cost) {
  for (const Phase phase : {kDown, kUp}) {
    for (Choice choice = start.choice; const Cut& cut : menu.cuts[phase]) {
      choice.cut[phase] = cut;
      const double microseconds = cost(choice);
      if (microseconds < start.microseconds) start = {choice, microseconds};
    }
  }
  return start;
}

Offer best_offer(const Shape& shape, const Device& device, const Menu& menu) {
  const auto cost = [&](const Choice& choice) {
    const std::optional<Plan> plan = plan_of(shape, device, choice);
    return plan ? kernel_microseconds(shape, device, *plan) : Offer{}.microseconds;
  };
  // The descent needs a cut of the up phase that fits.
  const Plan plan = grouped_plan(shape, tiled_family(shape, device, menu.group), menu.group, 1);
  const auto shared_bytes = [&](const Cut& cut) {
    const std::optional<Tiling> tiling = tile(shape, device, plan, kUp, cut, 0);
    return tiling ? shared_end(shape, plan, *tiling) : std::numeric_limits<int>::max();
  };
  const Cut leanest = std::ranges::min(menu.cuts[kUp], {}, shared_bytes);
  const Offer start{{menu.group, menu.standalone, {menu.cuts[kDown][0], leanest}}};
  return descend(menu, descend(menu, start, cost), cost);
}

std::optional<Choice> best_choice(const Shape& shape, const Device& device) {
  Offer best;
  for (const Menu& menu : menus(shape, device)) {
    best = std::ranges::min(best, best_offer(shape, device, menu), {}, &Offer::microseconds);
  }
  return std::isfinite(best.microseconds) ? std::optional(best.choice) : std::nullopt;
}

Plan generic_plan(const Shape& shape) {
  Plan plan = grouped_plan(shape, Family::kGeneric, kFewVectors, 1);
  for (const Phase phase : {kDown, kUp}) {
    Tiling& tiling = plan.tiling[phase];
    tiling.tile_rows = static_cast<int16_t>(phase == kDown ? kWarps : 8 * kWarps);
    tiling.row_tiles =
        std::max(1, ceil_div<int>(static_cast<int>(shape.rows(phase)), tiling.tile_rows));
    tiling.segment = static_cast<int>(shape.depth(phase));
  }
  plan.shared_bytes = kHeaderBytes;
  return plan;
}

}  // namespace lowrank
