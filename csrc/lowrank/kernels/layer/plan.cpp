#include "lowrank/blocks/down_params.h"
#include "lowrank/kernels/layer/family.h"

namespace lowrank::layer {
namespace {

// The first with room for those vectors, or else one past the last.
int find_instance(const Instance& wanted) {
  const auto* found = std::ranges::find_if(kInstances, [&](Instance one) {
    one.warp.vectors = std::min(one.warp.vectors, wanted.warp.vectors);
    return one == wanted;
  });
  return static_cast<int>(found - kInstances.begin());
}

// The kernels count a 4-bit weight's runs of 32 elements in 32 bits, and each has one scale.
bool can_read_weight(const Shape& shape) {
  return shape.weight.has_aligned_rows() &&
         (!shape.is_quantized() ||
          (shape.weight_block >= 32 && shape.n * shape.m < int64_t{1} << 36));
}

bool can_project_down(const Shape& shape, const Device& device) {
  return shape.suits_gemm(device) && shape.vectors <= kMaxVectors && shape.k <= kMaxRank &&
         shape.m > 0 && !shape.takes_several_launches() && !shape.drops &&
         shape.x.has_aligned_rows();
}

bool can_compute(const Shape& shape, const Device& device) {
  return shape.has_weight && can_read_weight(shape) && can_project_down(shape, device);
}

// With only what the first launch needs.
std::optional<Plan> plan_first_launch(const Shape& shape, const Device& device,
                                      const GemmConfig& config) {
  const auto down = make_gemm_tiling(config, kDownWarp, Rows::kAligned, shape.m, device);
  if (!down || config.stages > 0) return std::nullopt;
  const Plan plan{.down = *down,
                  .vectors = make_vector_tiling(shape, grouping_without_sort(shape),
                                                down->tile_vectors, kSearchWindow),
                  .down_instance = find_instance(
                      {Step::kDown, shape.factor_type, shape.vector_type, kDownWarp})};
  return down->cluster_log2 == 0 || plan.vectors.allows_clusters() ? std::optional(plan)
                                                                   : std::nullopt;
}

// For a block that finishes so many rows, and whose GEMM takes the first threads and bytes.
void place_adapter(const Shape& shape, int rows, int tile_vectors, int first_thread,
                   int all_threads, int gemm_bytes, Plan& plan) {
  const auto vectors = static_cast<int>(std::min<int64_t>(shape.vectors, tile_vectors));
  AdapterTiling& adapter = plan.adapter;
  adapter = {.first_thread = first_thread,
             .threads = all_threads - first_thread,
             .vectors = static_cast<int>(shape.vectors),
             .tile_vectors = vectors,
             .bands = ceil_div(rows, kBand),
             .steps_log2 = ceil_log2(std::max<int64_t>(1, ceil_div<int64_t>(shape.k, kBand))),
             .summed_log2 = shape.sums_slices ? ceil_log2(shape.slices) : 0,
             .terms_offset = gemm_bytes,
             .terms_pitch = round_up(rows, 8) + 4};  // It spreads a warp's terms over all banks.
  adapter.summed_mask = (1 << adapter.summed_log2) - 1;
  // Every warp gets one band and one run, if there are enough.
  const int runs = std::max(1, adapter.threads / kWarpSize / adapter.bands);
  if (!shape.indexed) adapter.run_groups = ceil_div(vectors, runs * kOctet);
  adapter.distinct_groups = shape.indexed ? vectors : 1 << adapter.summed_log2;
  adapter.t_offset = gemm_bytes + vectors * adapter.terms_pitch * 4;
  adapter.groups_offset = adapter.t_offset + vectors * static_cast<int>(shape.total_rank) * 4;
  plan.table_offset =
      adapter.groups_offset +
      kGroupBytes * (shape.indexed ? vectors : ceil_div(vectors, kOctet) << adapter.summed_log2);
  plan.shared_bytes = plan.table_offset + (shape.is_quantized() ? kTableBytes : 0);
}

// These two return whether the config fits.
bool plan_direct(const Shape& shape, const Device& device, const GemmConfig& config, Plan& plan) {
  // A 4-bit weight's tile may have two warps side by side.
  const WarpShape warp{config.warp_rows, std::min(config.tile_vectors, kTileVectors / 2)};
  plan.base_instance = find_instance(
      {Step::kDirect, shape.vector_type, shape.vector_type, warp, shape.is_quantized()});
  if (plan.base_instance == std::ssize(kInstances) ||
      (!shape.is_quantized() && shape.vectors > config.tile_vectors)) {
    return false;
  }
  const auto tiling = make_gemm_tiling(config, kInstances[plan.base_instance].warp, Rows::kAligned,
                                       shape.m, device);
  if (!tiling || config.stages > 0 || config.tile_vectors > kTileVectors || tiling->partials() > 1)
    return false;
  plan.direct = *tiling;
  place_adapter(shape, tiling->share_rows, config.tile_vectors, kGemmThreads, kDirectThreads,
                tiling->shared_bytes, plan);
  return tiling->share_rows <= plan.adapter.threads;
}

bool plan_staged(const Shape& shape, const Device& device, const TmaConfig& config, Plan& plan) {
  const bool has_scale_for_each_panel = shape.weight_block >= 64 && shape.m % 64 == 0;
  if (!device.has_wgmma() || !suits_tma(shape.weight, shape.m) ||
      (shape.vectors > 1 && !suits_tma(shape.x, shape.m)) || !shape.aligned_result ||
      config.vectors > kTileVectors || (shape.is_quantized() && !has_scale_for_each_panel)) {
    return false;
  }
  plan.base_instance = find_instance({Step::kStaged,
                                      shape.vector_type,
                                      shape.vector_type,
                                      {kBand, config.vectors},
                                      shape.is_quantized()});
  const auto tiling = make_tma_tiling(config, kInstances.at(plan.base_instance).loop(),
                                      {shape.n, shape.m, shape.vectors}, device);
  if (!tiling) return false;
  plan.staged = *tiling;
  place_adapter(shape, std::min(1 << tiling->share_log2, tiling->tile_rows), config.vectors,
                tiling->threads + kWarpSize, kStagedThreads, tiling->shared_bytes, plan);
  return true;
}

}  // namespace

std::optional<Plan> plan_of(const Shape& shape, const Device& device, const Config& config) {
  if (!can_compute(shape, device)) return std::nullopt;
  std::optional<Plan> plan = plan_first_launch(shape, device, config.down);
  if (!plan) return std::nullopt;
  const int64_t row_bytes = weight_row_bytes(shape, shape.m) / kChunkBytes * kChunkBytes;
  plan->prefetch_bytes = static_cast<int>(std::min<int64_t>(config.prefetch_bytes, row_bytes));
  plan->workspace_bytes = down_result_bytes(shape, plan->down);
  const bool fits = config.staged.stages > 0 ? plan_staged(shape, device, config.staged, *plan)
                                             : plan_direct(shape, device, config.direct, *plan);
  return fits && plan->shared_bytes <= device.shared_per_block ? plan : std::nullopt;
}

std::optional<Plan> plan_of_down(const Shape& shape, const Device& device,
                                 const GemmConfig& config) {
  if (!can_project_down(shape, device) || config.cluster < config.split_k) return std::nullopt;
  return plan_first_launch(shape, device, config);
}

std::optional<Plan> Family::plan(const Shape& shape, const Device& device) {
  if (!can_compute(shape, device)) return std::nullopt;
  const std::optional<Plan> plan = plan_of(shape, device, default_config(shape, device));
  return plan && beats_two_calls(shape, device, *plan) ? plan : std::nullopt;
}

}  // namespace lowrank::layer
