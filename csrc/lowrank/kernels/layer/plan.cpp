#include "lowrank/device/down_params.h"
#include "lowrank/kernels/layer/family.h"

namespace lowrank::layer {
namespace {

constexpr int kMostRank = 64;

int find_instance(bool down, DType factor, DType x, WarpShape warp, bool staged = false) {
  const auto* found = std::ranges::find_if(kInstances, [&](const Instance& one) {
    return one.down == down && one.factor == factor && one.x == x && one.warp == warp &&
           one.staged == staged;
  });
  return static_cast<int>(found - kInstances.begin());
}

bool can_compute(const Shape& shape, const Device& device) {
  return shape.has_weight && shape.suits_gemm(device) && shape.vectors <= kMostVectors &&
         shape.k <= kMostRank && shape.m > 0 && !shape.long_list && !shape.drops &&
         shape.weight.has_aligned_rows() && shape.x.has_aligned_rows();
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
            .vectors = make_vector_tiling(shape, grouping_without_sort(shape),
                                          down->tile_vectors, kSearchWindow),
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
  Config config;
  config.down = {16, 16, shape.indexed ? 2 : 8, 1, 16};
  const int vectors = std::max(kOctet, 1 << ceil_log2(shape.vectors));
  config.base =
      vectors > 16 ? GemmConfig{64, vectors, 1, 1, 32, 0, 4} : GemmConfig{16, vectors, 1, 1, 16};
  if (device.has_clusters() && shape.n < config.base.tile_rows * device.sms * 3 / 4)
    config.base.split_k = config.base.cluster = 2;
  return config;
}

std::optional<Plan> Family::plan(const Shape& shape, const Device& device) {
  if (!can_compute(shape, device)) return std::nullopt;
  return plan_of(shape, device, default_config(shape, device));
}

}  // namespace lowrank::layer
