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
  constexpr int64_t kLongRow = 3072;
  const int64_t bands = ceil_div<int64_t>(shape.n, kBand);
  const int64_t slots = 2 * int64_t{device.sms};
  // A second wave of short tiles would mostly wait for its first loads.
  if (vectors == kOctet && bands > slots && (bands <= 2 * slots || shape.m < kLongRow)) {
    return {bands <= 2 * slots ? 2 * kBand : 4 * kBand, vectors, 1, 1, 2 * kBand};
  }
  const int64_t wanted = std::min(slots * 3 / 4 / bands, shape.m / 1024);
  int split = power_of_2_within(wanted, 1, 8);
  while (device.usable_sms(floor_log2(split)) == 0) split /= 2;
  return {kBand, vectors, split, split};
}

// It has to be done long before W is, so it spreads over the whole GPU.
GemmConfig down_config(const Shape& shape, const Device& device) {
  const int64_t tiles =
      std::max(shape.groups(), ceil_div<int64_t>(shape.vectors, kDownWarp.vectors)) *
      std::max<int64_t>(1, ceil_div<int64_t>(shape.total_rank, kBand));
  const int split = power_of_2_within(std::min(2 * device.sms / tiles, shape.m / 128), 1, 8);
  // Every block of the second launch adds up the parts of T, unless a cluster has.
  const bool few_sums = shape.vectors * shape.k <= 2 * kAdapterThreads;
  const bool together = !few_sums && device.usable_sms(floor_log2(split)) > 0;
  return {kBand, kDownWarp.vectors, split, together ? split : 1};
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
  const auto down = make_gemm_tiling(config.down, kDownWarp, {}, shape.m, device);
  const auto base = make_gemm_tiling(config.base, warp, {}, shape.m, device);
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
  plan.shared_bytes = plan.t_offset + vectors * static_cast<int>(shape.total_rank) * 4;
  return plan.shared_bytes <= device.shared_per_block ? std::optional(plan) : std::nullopt;
}

Config default_config(const Shape& shape, const Device& device) {
  constexpr int kPrefetchBytes = 2 << 20;  // What DRAM delivers while the second launch starts.
  const int vectors = std::max(kOctet, 1 << ceil_log2(shape.vectors));
  Config config{down_config(shape, device), direct_config(shape, device, vectors),
                power_of_2_within(kPrefetchBytes / shape.n, kCacheLineBytes, 1024)};
  const bool is_small = shape.n <= 2 * kBand * device.sms && shape.m <= 8192;
  if (vectors > kBand || (vectors == kBand && !is_small && device.has_wgmma())) {
    // The terms and T come on top.
    const auto spare = static_cast<int>(shape.vectors * (kMaxStagedRows + shape.total_rank) * 4);
    config.base = even_staged_config(shape.n, shape.m, 1, vectors, {},
                                     device.shared_per_block - spare, device)
                      .value_or(config.base);
  }
  return config;
}

std::optional<Plan> Family::plan(const Shape& shape, const Device& device) {
  // cuBLAS and then the adapter are expected to be quicker where a block has next to nothing to
  // read, and where the staged mainloop would have to do without wgmma.
  const bool has_short_rows = shape.m < 512 && shape.n > int64_t{kMaxStagedRows} * device.sms;
  if (!can_compute(shape, device) || has_short_rows ||
      (shape.vectors > kBand && !device.has_wgmma())) {
    return std::nullopt;
  }
  return plan_of(shape, device, default_config(shape, device));
}

}  // namespace lowrank::layer
