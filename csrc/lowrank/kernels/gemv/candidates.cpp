#include "lowrank/kernels/gemv/candidates.h"

#include <algorithm>
#include <cmath>

#include "lowrank/blocks/nonlinearity_layout.h"
#include "lowrank/kernels/gemv/cost.h"
#include "lowrank/kernels/gemv/instances.h"
#include "lowrank/kernels/gemv/schedule.h"

namespace lowrank::gemv {
namespace {

// Every block of the up phase reads every part of B X, so more cost more than they gain.
constexpr int kMaxPartials = 128;
constexpr int kMaxClusterSplit = kWarps;  // As many parts as a tile's sums can have.
constexpr int kMinSplitBytes = 128;

Method method_for(const Shape& shape, const Device& device, int tile_vectors) {
  if (tile_vectors == 1) return Method::kOneVector;
  const bool half = size_of(shape.factor_type) == 2;
  return half && device.has_tensor_cores() ? Method::kTensorCore : Method::kRegisterTile;
}

// The most vectors that a kernel is compiled for, and half of that, which needs less shared memory.
// A quarter gains nothing. Small factors may be read again from L2 for each vector, since the
// kernel for one is the quickest.
std::vector<int> tile_vector_counts(const Shape& shape, const Device& device) {
  constexpr int64_t kMaxRereadBytes = int64_t{12} << 20;
  const int most = most_vectors(shape, device);
  const auto even = [&](int64_t limit) {
    return static_cast<int>(ceil_div(shape.vectors, ceil_div(shape.vectors, limit)));
  };
  std::vector<int> sizes;
  if (shape.indexed || shape.slices > 0) {
    if (most > 1 && (shape.vectors > 1 || shape.slices > 0)) {
      sizes.push_back(static_cast<int>(std::clamp<int64_t>(shape.vectors, 2, most)));
      if (sizes.back() > kManyVectors && shape.vectors <= kManyVectors * shape.groups())
        sizes.push_back(kManyVectors);
    }
    if (shape.slices > 0) return sizes;
  } else if (most > 1 && shape.vectors > 1) {
    sizes.push_back(even(most));
    if (most > kFewVectors && shape.vectors > most / 2) sizes.push_back(even(most / 2));
  }
  const int64_t rereads = shape.vectors - std::max<int64_t>(1, shape.pairs);
  const int64_t elements = std::max<int64_t>(1, (shape.n + shape.m) * shape.k);
  const bool rereads_little = rereads <= kMaxRereadBytes / size_of(shape.factor_type) / elements;
  if (is_last_resort(shape, device) || (shape.vectors <= kMaxVectors && rereads_little)) {
    sizes.push_back(1);
  }
  return sizes;
}

// Lists the tile configs of one phase of a set of candidates.
class TileLister {
 public:
  TileLister(const Shape& shape, const Device& device, int tile_vectors, Phase phase)
      : device_(device),
        phase_(phase),
        limits_(row_limits(shape, method_for(shape, device, tile_vectors), phase)),
        rows_(ceil_div<int64_t>(shape.rows(phase), 1 << limits_.period_log2)),
        line_bytes_(shape.cols(phase) * size_of(shape.factor_type)),
        tile_vectors_(tile_vectors),
        vector_tiles_(vector_tiles(shape, tile_vectors)),
        splittable_(phase == kDown || (!shape.indexed && shape.slices == 0 && !shape.has_norm)) {}

  // From four blocks an SM down to an eighth of one. The up phase can add up its splits only
  // within a cluster.
  std::vector<TileConfig> for_grid() && {
    constexpr int kEasyVectorBytes = 4 << 10;
    for (int splits = 1; splits <= 2 * kMaxPartials && can_split(splits); splits *= 2) {
      if (phase_ == kDown || splits == 1) add_for_grid(splits, ceil_div(splits, kMaxPartials));
      const int cluster_split = std::min(splits, kMaxClusterSplit);
      if (cluster_split > 1 && (phase_ == kDown || cluster_split == splits))
        add_for_grid(splits, cluster_split);
      const bool fills_device = splits * vector_tiles_ >= int64_t{device_.sms} * kBlocksPerSm;
      if (fills_device && line_bytes_ * tile_vectors_ <= int64_t{splits} * kEasyVectorBytes) break;
    }
    return std::move(tiles_);
  }

  // The down phase fills one cluster, and the up phase up to all that fit at once.
  std::vector<TileConfig> for_cluster_fused() && {
    for (int size_log2 = 0; size_log2 <= kMaxClusterLog2; ++size_log2) {
      const int size = 1 << size_log2;
      if (device_.clusters[size_log2] == 0) break;
      if (phase_ == kDown) {
        for (int splits = 1; splits <= size && can_split(splits); splits *= 2) {
          add(size / splits, splits, 1);
        }
      } else {
        add(size, 1, 1);
        add(device_.sms / size / vector_tiles_, 1, 1);
        add(device_.clusters[size_log2] / vector_tiles_ * size, 1, 1);
      }
    }
    return std::move(tiles_);
  }

 private:
  bool can_split(int splits) const {
    return splits == 1 || (splittable_ && line_bytes_ >= int64_t{splits} * kMinSplitBytes);
  }

  void add_for_grid(int splits, int cluster_split) {
    const int cluster_sms = device_.usable_sms(floor_log2(cluster_split));
    if (cluster_sms == 0) return;
    for (int eighths = 32; eighths > 0; eighths /= 2) {
      add(int64_t{device_.sms} * eighths / 8 / (splits * vector_tiles_), splits, cluster_split);
    }
    for (int per_sm = 1; per_sm <= kBlocksPerSm; ++per_sm) {
      add(int64_t{cluster_sms} * per_sm / (splits * vector_tiles_), splits, cluster_split);
    }
  }

  // About so many row tiles.
  void add(int64_t tiles, int splits, int cluster_split) {
    const int64_t wanted = ceil_div(rows_, std::max<int64_t>(1, tiles >> limits_.period_log2));
    const auto add_height = [&](int64_t rows) {
      const auto height = static_cast<int>(std::clamp<int64_t>(
          round_up<int64_t>(rows, limits_.multiple), limits_.multiple, limits_.most));
      const TileConfig tile{height, splits, cluster_split};
      if (std::ranges::find(tiles_, tile) == tiles_.end()) tiles_.push_back(tile);
    };
    add_height(wanted);
    // The sums of a tall tile may not fit in shared memory.
    if (wanted > limits_.most / 4) add_height(limits_.most / 4);
  }

  const Device& device_;
  Phase phase_;
  RowLimits limits_;
  int64_t rows_;  // One period has so many.
  int64_t line_bytes_;
  int tile_vectors_;
  int64_t vector_tiles_;
  bool splittable_;
  std::vector<TileConfig> tiles_;
};

Plan plan_for_vectors(const Shape& shape, Method method, int tile_vectors, int partials) {
  Plan plan;
  plan.method = method;
  plan.tile_vectors = tile_vectors;
  plan.rank_pitch = round_up(static_cast<int>(shape.k), 8);
  plan.partials_log2 = floor_log2(partials);
  plan.grid_y = static_cast<int>(ceil_div<int64_t>(shape.vectors, tile_vectors));
  plan.grid_z = std::max(shape.batch, shape.slices);
  plan.workspace_bytes =
      plan.grid_z * shape.vectors * partials * plan.rank_pitch * acc_size_of(shape.factor_type);
  plan.grouped = tile_vectors > 1 && (shape.indexed || shape.slices > 0);
  if (plan.grouped) {
    plan.groups =
        make_vector_tiling(shape, grouping_without_sort(shape), tile_vectors, kSearchWindow);
    plan.grid_y = plan.groups.grid_y;
  }
  return plan;
}

// The first 2 MB of B gain 0.15 to 0.5 us, and more delay the loads that are waited for. Any
// prefetch of A loses, since the up phase's own loads are in flight by then. Only a B in one piece
// is fetched by its addresses, and a stack only if every pair may be in use.
int prefetch_bytes(const Shape& shape, const Plan& plan) {
  constexpr int64_t kMaxBytes = int64_t{2} << 20;
  constexpr int64_t kMaxShareBytes = int64_t{256} << 10;
  constexpr int64_t kMaxBlocks = 4096;
  const int64_t span_bytes = shape.factor[kDown].span * size_of(shape.factor_type);
  const int64_t blocks = int64_t{plan.blocks(kDown)} * plan.grid_y;
  if (span_bytes > 2 * shape.factor_bytes(kDown) * std::max<int64_t>(1, shape.pairs) ||
      shape.pairs > shape.vectors || shape.batch > 1 || blocks > kMaxBlocks) {
    return 0;
  }
  return static_cast<int>(std::min({span_bytes, kMaxBytes, kMaxShareBytes * blocks}) / kChunkBytes *
                          kChunkBytes);
}

// B X lands where the up phase reads it, unless it must first be summed or shifted.
bool make_cluster_fused(const Shape& shape, const Device& device, Plan& plan) {
  const Tiling& up = plan.tiling[kUp];
  const int acc_size = acc_size_of(shape.factor_type);
  plan.cluster_fused = true;
  plan.workspace_bytes = 0;
  // A block may send to itself only in a cluster of two or more.
  plan.cluster_log2 = ceil_log2(std::max(2, plan.tiling[kDown].tiles()));
  if (plan.partials_log2 == 0 && !up.unaligned) {
    plan.partials_offset = up.vectors_offset;
    plan.rank_pitch = up.vector_pitch / acc_size;
  } else {
    plan.partials_offset = plan.shared_bytes;
    plan.shared_bytes += plan.tile_vectors * plan.rank_pitch * acc_size << plan.partials_log2;
  }
  return plan.cluster_log2 <= kMaxClusterLog2 && device.clusters[plan.cluster_log2] > 0;
}

}  // namespace

int64_t vector_tiles(const Shape& shape, int tile_vectors) {
  return std::max(shape.groups(), ceil_div<int64_t>(shape.vectors, tile_vectors)) *
         std::max(shape.batch, shape.slices);
}

std::vector<Candidates> candidates_for(const Shape& shape, const Device& device) {
  // Beyond this, one cluster takes longer to read B than a second launch costs.
  constexpr int64_t kMaxClusterFusedBytes = int64_t{2} << 20;
  std::vector<Candidates> all;
  if (!shape.factor[kDown].contiguous || !shape.factor[kUp].contiguous ||
      most_vectors(shape, device) == 0) {
    return all;
  }
  // The model was not fitted to these, and the tensor cores' families take them.
  const auto is_odd = [&](Phase phase) {
    return is_unaligned(shape, phase) || shape.factor[phase].column_major;
  };
  const bool is_left_to_others =
      shape.indexed && device.has_tensor_cores() && (is_odd(kDown) || is_odd(kUp));
  for (const int tile_vectors : tile_vector_counts(shape, device)) {
    const auto lister = [&](Phase phase) { return TileLister(shape, device, tile_vectors, phase); };
    if (!is_left_to_others)
      all.push_back({tile_vectors, false, {lister(kDown).for_grid(), lister(kUp).for_grid()}});
    const Plan fused{.cluster_fused = true, .tile_vectors = tile_vectors};
    if (device.clusters[0] == 0 || shape.factor_bytes(kDown) > kMaxClusterFusedBytes ||
        !find_instance(shape, fused, kDown, kDown)) {
      continue;
    }
    all.push_back(
        {tile_vectors, true, {lister(kDown).for_cluster_fused(), lister(kUp).for_cluster_fused()}});
  }
  return all;
}

std::optional<Plan> plan_of(const Shape& shape, const Device& device, const Config& config) {
  const int partials = config.tile[kDown].splits / config.tile[kDown].cluster_split;
  Plan plan = plan_for_vectors(shape, method_for(shape, device, config.tile_vectors),
                               config.tile_vectors, partials);
  for (const Phase phase : {kDown, kUp}) {
    const int offset =
        config.cluster_fused && phase == kUp ? plan.shared_bytes : plan.header_bytes();
    const std::optional<Tiling> tiling =
        make_tiling(shape, device, plan, phase, config.tile[phase], offset);
    if (!tiling) return std::nullopt;
    plan.tiling[phase] = *tiling;
    plan.cluster_log2 = std::max(plan.cluster_log2, tiling->cluster_split_log2);
    plan.shared_bytes =
        std::max(plan.shared_bytes, round_up(shared_end(shape, plan, *tiling), kCacheLineBytes));
  }
  if (config.cluster_fused && !make_cluster_fused(shape, device, plan)) return std::nullopt;
  if (shape.is_nonlinear) {
    plan.nonlinearity_offset = round_up(plan.shared_bytes, kChunkBytes);
    plan.shared_bytes = plan.nonlinearity_offset + nonlinearity_bytes(plan.tiling[kUp].split_cols);
  }
  // The lanes that share the splits of a chunk are all of one warp and one vector.
  const int layers = gather_shape(plan.method == Method::kOneVector).layers;
  plan.gather_log2 = ceil_log2(ceil_div(partials, layers));
  if (1 << plan.gather_log2 > std::min(kWarpSize, kThreads >> ceil_log2(plan.tile_vectors)) ||
      plan.shared_bytes > device.shared_per_block || !find_instance(shape, plan, kDown, kDown) ||
      !find_instance(shape, plan, kUp, kUp)) {
    return std::nullopt;
  }
  plan.prefetch_bytes = prefetch_bytes(shape, plan);
  return plan;
}

Estimate descend(const Candidates& candidates, Estimate start,
                 const std::function<double(const Config&)>& cost) {
  for (const Phase phase : {kDown, kUp}) {
    for (Config config = start.config; const TileConfig& tile : candidates.tiles[phase]) {
      config.tile[phase] = tile;
      const double microseconds = cost(config);
      if (microseconds < start.microseconds) start = {config, microseconds};
    }
  }
  return start;
}

Estimate best_estimate(const Shape& shape, const Device& device, const Candidates& candidates) {
  const auto cost = [&](const Config& config) {
    const std::optional<Plan> plan = plan_of(shape, device, config);
    return plan ? kernel_microseconds(shape, device, *plan) : Estimate{}.microseconds;
  };
  // The descent needs a tile config of the up phase that fits.
  const Plan plan = plan_for_vectors(shape, method_for(shape, device, candidates.tile_vectors),
                                     candidates.tile_vectors, 1);
  const auto shared_bytes = [&](const TileConfig& tile) {
    const std::optional<Tiling> tiling = make_tiling(shape, device, plan, kUp, tile, 0);
    return tiling ? shared_end(shape, plan, *tiling) : std::numeric_limits<int>::max();
  };
  const TileConfig leanest = std::ranges::min(candidates.tiles[kUp], {}, shared_bytes);
  const Estimate start{
      {candidates.tile_vectors, candidates.cluster_fused, {candidates.tiles[kDown][0], leanest}}};
  return descend(candidates, descend(candidates, start, cost), cost);
}

std::optional<Config> best_config(const Shape& shape, const Device& device) {
  Estimate best;
  for (const Candidates& candidates : candidates_for(shape, device)) {
    best = std::ranges::min(best, best_estimate(shape, device, candidates), {},
                            &Estimate::microseconds);
  }
  return std::isfinite(best.microseconds) ? std::optional(best.config) : std::nullopt;
}

}  // namespace lowrank::gemv
