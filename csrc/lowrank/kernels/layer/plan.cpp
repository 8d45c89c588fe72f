#include "lowrank/blocks/down_params.h"
#include "lowrank/kernels/layer/family.h"

namespace lowrank::layer {
namespace {

int find_instance(const Instance& instance) {
  return static_cast<int>(std::ranges::find(kInstances, instance) - kInstances.begin());
}

bool can_compute(const Shape& shape, const Device& device) {
  return shape.has_weight && shape.suits_gemm(device) && shape.vectors <= kMaxVectors &&
         shape.k <= kMaxRank && shape.m > 0 && !shape.long_list && !shape.drops && !shape.saves &&
         shape.weight.has_aligned_rows() && shape.x.has_aligned_rows();
}

// For a block that finishes so many rows, and whose GEMM takes the first threads and bytes.
void place_adapter(const Shape& shape, int rows, int first_thread, int all_threads, int gemm_bytes,
                   Plan& plan) {
  const auto vectors = static_cast<int>(shape.vectors);
  AdapterTiling& adapter = plan.adapter;
  adapter = {.first_thread = first_thread,
             .threads = all_threads - first_thread,
             .vectors = vectors,
             .bands = ceil_div(rows, kBand),
             .steps_log2 = ceil_log2(ceil_div<int64_t>(shape.k, kBand)),
             .terms_offset = gemm_bytes,
             .terms_pitch = round_up(rows, 8) + 4};  // It spreads a warp's terms over all banks.
  // Every warp gets one band and one run, if there are enough.
  const int runs = std::max(1, adapter.threads / kWarpSize / adapter.bands);
  if (!shape.indexed) adapter.run_groups = ceil_div(vectors, runs * kOctet);
  adapter.t_offset = gemm_bytes + vectors * adapter.terms_pitch * 4;
  adapter.groups_offset = adapter.t_offset + vectors * static_cast<int>(shape.total_rank) * 4;
  plan.shared_bytes = adapter.groups_offset + vectors * kGroupBytes;
}

// These two return whether the config fits.
bool plan_direct(const Shape& shape, const Device& device, const GemmConfig& config, Plan& plan) {
  const WarpShape warp{config.warp_rows, config.tile_vectors};
  plan.base_instance = find_instance({Step::kDirect, shape.vector_type, shape.vector_type, warp});
  const auto tiling = make_gemm_tiling(config, warp, Rows::kAligned, shape.m, device);
  if (!tiling || plan.base_instance == std::ssize(kInstances) || config.stages > 0 ||
      config.tile_vectors < shape.vectors || tiling->partials() > 1) {
    return false;
  }
  plan.direct = *tiling;
  place_adapter(shape, tiling->share_rows, kGemmThreads, kDirectThreads, tiling->shared_bytes,
                plan);
  return tiling->share_rows <= plan.adapter.threads;
}

bool plan_staged(const Shape& shape, const Device& device, const TmaConfig& config, Plan& plan) {
  if (!device.has_wgmma() || !suits_tma(shape.weight, shape.m) ||
      (shape.vectors > 1 && !suits_tma(shape.x, shape.m)) || !shape.aligned_result ||
      config.vectors < shape.vectors || config.vectors > kMaxVectors) {
    return false;
  }
  const Instance instance{Step::kStaged,
                          shape.vector_type,
                          shape.vector_type,
                          {kBand, round_up(config.vectors, kWgmmaVectors)}};
  plan.base_instance = find_instance(instance);
  const auto tiling =
      make_tma_tiling(config, instance.loop(), {shape.n, shape.m, shape.vectors}, device);
  if (!tiling) return false;
  plan.staged = *tiling;
  place_adapter(shape, std::min(1 << tiling->share_log2, tiling->tile_rows),
                tiling->threads + kWarpSize, kStagedThreads, tiling->shared_bytes, plan);
  return true;
}

}  // namespace

std::optional<Plan> plan_of(const Shape& shape, const Device& device, const Config& config) {
  if (!can_compute(shape, device) || config.down.stages > 0) return std::nullopt;
  const auto down = make_gemm_tiling(config.down, kDownWarp, Rows::kAligned, shape.m, device);
  if (!down) return std::nullopt;
  const int64_t row_bytes = shape.m * size_of(shape.vector_type) / kChunkBytes * kChunkBytes;
  Plan plan{.down = *down,
            .vectors = make_vector_tiling(shape, grouping_without_sort(shape), down->tile_vectors,
                                          kSearchWindow),
            .down_instance =
                find_instance({Step::kDown, shape.factor_type, shape.vector_type, kDownWarp}),
            .prefetch_bytes = static_cast<int>(std::min<int64_t>(config.prefetch_bytes, row_bytes)),
            .workspace_bytes = down_result_bytes(shape, *down)};
  const bool fits = config.staged.stages > 0 ? plan_staged(shape, device, config.staged, plan)
                                             : plan_direct(shape, device, config.direct, plan);
  return fits && plan.shared_bytes <= device.shared_per_block ? std::optional(plan) : std::nullopt;
}

std::optional<Plan> Family::plan(const Shape& shape, const Device& device) {
  if (!can_compute(shape, device)) return std::nullopt;
  const std::optional<Plan> plan = plan_of(shape, device, default_config(shape, device));
  return plan && beats_two_calls(shape, device, *plan) ? plan : std::nullopt;
}

}  // namespace lowrank::layer
