#include "lowrank/device/down_params.h"
#include "lowrank/kernels/layer/family.h"

namespace lowrank::layer {
namespace {

int find_instance(bool down, DType factor, DType x, WarpShape warp, bool staged = false) {
  const auto* found = std::ranges::find_if(kInstances, [&](const Instance& one) {
    return one.down == down && one.factor == factor && one.x == x && one.warp == warp &&
           one.staged == staged;
  });
  return static_cast<int>(found - kInstances.begin());
}

bool can_compute(const Shape& shape, const Device& device) {
  return shape.has_weight && shape.suits_gemm(device) && shape.vectors <= kMostVectors &&
         shape.k <= kMostThinRank && shape.m > 0 && !shape.long_list && !shape.drops &&
         shape.weight.has_aligned_rows() && shape.x.has_aligned_rows();
}

// With few vectors, x is cheap to read again, and so a block has few rows and all of their columns.
GemmConfig direct_config(const Shape& shape, const Device& device, int vectors) {
  constexpr int64_t kShortRow = 2048;
  const int64_t bands = ceil_div<int64_t>(shape.n, kBand);
  const int64_t slots = 2 * int64_t{device.sms};
  // A second wave of tiles with short rows would mostly wait for its first loads.
  const bool is_tall = bands > 2 * slots;
  const bool has_short_rows = bands > slots ? shape.m <= 2 * kShortRow : shape.m <= kShortRow;
  if (vectors == kOctet && bands > device.sms && has_short_rows)
    return {is_tall ? 4 * kBand : 2 * kBand, vectors, 1, 1, 2 * kBand};
  // Only long rows are worth splitting until every slot has a block.
  const int64_t blocks = shape.m > 4 * kShortRow ? slots : slots * 3 / 4;
  const int64_t wanted = std::min(blocks / bands, shape.m / 1024);
  int split = power_of_2_within(wanted, 1, 8);
  while (device.usable_sms(floor_log2(split)) == 0) split /= 2;
  return {kBand, vectors, split, split};
}

// The one that leaves its busiest SM the fewest bytes to load.
std::optional<GemmConfig> staged_config(const Shape& shape, const Device& device, int vectors) {
  // What an SM could load while it starts a tile, and while a cluster adds up its sums.
  constexpr int64_t kStartBytes = 48 << 10;
  constexpr int64_t kExchangeBytes = 32 << 10;
  // A stage of fewer rows takes as long, since it waits as often.
  constexpr int kLeastCountedRows = 56;
  const int64_t adapter_bytes =
      shape.vectors * ((kMaxStagedRows + shape.total_rank) * 4 + kGroupBytes);
  std::optional<GemmConfig> best;
  int64_t least = INT64_MAX;
  const auto weigh = [&](const GemmConfig& config, const GemmTiling& tiling) {
    const int64_t waves =
        ceil_div<int64_t>(ceil_div<int64_t>(shape.n, config.tile_rows) * config.split_k,
                          device.usable_sms(tiling.cluster_log2));
    // The vectors come from L2, a little faster than W does.
    const int col_bytes = 2 * std::max(config.tile_rows, kLeastCountedRows) + 3 * vectors / 2;
    const int64_t exchange =
        config.split_k > 1 ? kExchangeBytes + int64_t{4} * config.tile_rows * vectors : 0;
    const int64_t bytes =
        waves * (col_bytes * ceil_div<int64_t>(shape.m, config.split_k) + kStartBytes + exchange);
    if (bytes >= least || tiling.shared_bytes + adapter_bytes > device.shared_per_block) return;
    best = config;
    least = bytes;
  };
  for_each_staged_config(shape.m, vectors, Rows::kAligned, 8, device, weigh);
  return best;
}

int64_t rank_and_vector_tiles(const Shape& shape) {
  return std::max(shape.groups(), ceil_div<int64_t>(shape.vectors, kDownWarp.vectors)) *
         std::max<int64_t>(1, ceil_div<int64_t>(shape.total_rank, kBand));
}

// It has to be done long before W is, so it spreads over the GPU, but leaves room for W's blocks.
GemmConfig down_config(const Shape& shape, const Device& device) {
  const int64_t tiles = rank_and_vector_tiles(shape);
  const int split =
      power_of_2_within(std::min(device.sms / tiles, shape.m / 256), 1, shape.m >= 8192 ? 16 : 8);
  // Without a cluster, every block of the second launch adds up the parts of T.
  const int cluster =
      device.usable_sms(floor_log2(std::min(split, 8))) > 0 ? std::min(split, 8) : 1;
  const bool is_sparse = 4 * tiles * split <= device.sms;
  return {is_sparse ? kBand / 2 : kBand, kDownWarp.vectors, split, cluster};
}

double weight_bytes(const Shape& shape) {
  return static_cast<double>(shape.n * shape.m * size_of(shape.vector_type));
}

// On an H100, a block's adapter warps take about a microsecond for 16 mma, loads included, and
// longer for long float32 rows. A separate call for the adapter adds at least 5.
bool adapter_outlasts_weight(const Shape& shape, const Device& device) {
  const int64_t groups = std::max(shape.groups(), ceil_div<int64_t>(shape.vectors, kOctet));
  const int64_t products = ceil_div<int64_t>(shape.n, int64_t{kBand} * device.sms) * groups
                           << ceil_log2(ceil_div<int64_t>(shape.k, kBand));
  const double slower =
      shape.factor_type == DType::kFloat32 && shape.k > kMostThinRank / 2 ? 1.5 : 1;
  return slower * static_cast<double>(products) / 16 >
         device.microseconds_to_move(weight_bytes(shape)) + 5;
}

}  // namespace

std::optional<Plan> plan_of(const Shape& shape, const Device& device, const Config& config) {
  if (!can_compute(shape, device) || config.base.tile_vectors < shape.vectors ||
      config.down.stages > 0)
    return std::nullopt;
  const int size = size_of(shape.vector_type);
  const WarpShape warp = config.base.stages > 0
                             ? WarpShape{kBand, std::max(config.base.tile_vectors, kWgmmaVectors)}
                             : WarpShape{config.base.warp_rows, config.base.tile_vectors};
  const int base_instance =
      find_instance(false, shape.vector_type, shape.vector_type, warp, config.base.stages > 0);
  const auto down = make_gemm_tiling(config.down, kDownWarp, Rows::kAligned, shape.m, device);
  const auto base = make_gemm_tiling(config.base, warp, Rows::kAligned, shape.m, device);
  if (!down || !base || base_instance == std::ssize(kInstances) || base->partials() > 1 ||
      base->share_rows > kAdapterThreads) {
    return std::nullopt;
  }

  const auto vectors = static_cast<int>(shape.vectors);
  Plan plan{.down = *down,
            .vectors = make_vector_tiling(shape, grouping_without_sort(shape), down->tile_vectors,
                                          kSearchWindow),
            .base = *base,
            .down_instance = find_instance(true, shape.factor_type, shape.vector_type, kDownWarp),
            .base_instance = base_instance,
            .prefetch_bytes = static_cast<int>(std::min<int64_t>(
                config.prefetch_bytes, shape.m * size / kChunkBytes * kChunkBytes)),
            .terms_offset = base->shared_bytes,
            .t_offset = base->shared_bytes + vectors * base->share_rows * 4,
            .workspace_bytes = down_result_bytes(shape, *down)};
  plan.groups_offset = plan.t_offset + vectors * static_cast<int>(shape.total_rank) * 4;
  plan.shared_bytes = plan.groups_offset + vectors * kGroupBytes;
  // Where the first launch is in the way, two blocks would go to one SM and leave another idle.
  const int64_t blocks = ceil_div<int64_t>(shape.n, base->tile_rows) << base->split_k_log2;
  if (base->stages > 0 && blocks <= device.usable_sms(base->cluster_log2)) {
    plan.shared_bytes = std::max(plan.shared_bytes, device.shared_per_sm / 2);
  }
  return plan.shared_bytes <= device.shared_per_block ? std::optional(plan) : std::nullopt;
}

Config default_config(const Shape& shape, const Device& device) {
  // A small W leaves DRAM idle anyway, and a prefetch would only delay B.
  constexpr double kLeastPrefetchedBytes = 20e6;
  const int vectors = std::max(kOctet, 1 << ceil_log2(shape.vectors));
  // An eighth of each row. The staged mainloop needs less, since it asks for several steps at once.
  const int prefetch_bytes =
      power_of_2_within(shape.m / (vectors > kBand ? 8 : 4), 256, vectors > kBand ? 512 : 2048);
  Config config{down_config(shape, device), direct_config(shape, device, vectors),
                weight_bytes(shape) >= kLeastPrefetchedBytes ? prefetch_bytes : 0};
  const bool is_small = shape.n <= int64_t{2} * kBand * device.sms && shape.m <= 8192;
  if (vectors > kBand || (vectors == kBand && !is_small && device.has_wgmma())) {
    config.base = staged_config(shape, device, vectors).value_or(config.base);
  }
  return config;
}

std::optional<Plan> Family::plan(const Shape& shape, const Device& device) {
  // cuBLAS and then the adapter are expected to be quicker where a block has next to nothing to
  // read, where there are too many adapters to hide, and where the staged mainloop would have to do
  // without wgmma.
  const bool has_short_rows = shape.m < 512 && shape.n > int64_t{kMaxStagedRows} * device.sms;
  if (!can_compute(shape, device) || has_short_rows || adapter_outlasts_weight(shape, device) ||
      (shape.vectors > kBand && !device.has_wgmma())) {
    return std::nullopt;
  }
  return plan_of(shape, device, default_config(shape, device));
}

}  // namespace lowrank::layer
