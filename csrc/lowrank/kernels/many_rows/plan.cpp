#include "lowrank/blocks/down_params.h"
#include "lowrank/blocks/library_cost.h"
#include "lowrank/kernels/many_rows/family.h"

namespace lowrank::many_rows {
namespace {

bool can_compute(const Shape& shape, const Device& device) {
  // A chunk of x is one draw of the dropout's random bits.
  const bool whole_draws = shape.x.has_aligned_rows() && shape.m * 2 % kChunkBytes == 0 &&
                           (shape.x.line_stride == shape.m || shape.vectors == 1);
  return shape.suits_gemm(device) && !shape.has_weight && (!shape.drops || whole_draws);
}

// The first that is large enough, or else the largest.
std::optional<int> find_instance(Step step, const Shape& shape, int64_t size) {
  std::optional<int> found;
  for (int row = 0; row < std::ssize(kInstances); ++row) {
    const Instance& one = kInstances[row];
    const bool types_fit = one.factor == shape.factor_type && one.x == shape.vector_type;
    if (one.step != step || (step != Step::kSort && !types_fit)) continue;
    found = row;
    if (one.size >= size) break;
  }
  return found;
}

Step step_for(const Shape& shape, const Config& config, Phase phase) {
  const bool staged = config.gemm[phase].stages > 0;
  if (phase == kDown)
    return staged ? Step::kStagedDown : shape.drops ? Step::kDownWithDropout : Step::kDown;
  if (shape.is_down_only()) return Step::kSave;
  return shape.k <= kMaxSmallRank ? Step::kSmallRankUp
         : staged                 ? Step::kStagedUp
                                  : Step::kLargeRankUp;
}

// Shared memory holds the tile's T, and then each warp's queue.
std::optional<GemmTiling> small_rank_up_tiling(const GemmConfig& config, int ranks) {
  if (config.split_k > 1) return std::nullopt;
  return GemmTiling{.tile_rows = round_up(config.tile_rows, kSweepRows),
                    .tile_vectors = config.tile_vectors,
                    .shared_bytes = kGemmHeaderBytes +
                                    shared_down_bytes(config.tile_vectors, ranks) +
                                    kGemmWarps * kQueueBytes};
}

}  // namespace

bool has_step(Step step, const Shape& shape) {
  const bool is_aligned = shape.factor[kDown].has_aligned_rows() && shape.x.has_aligned_rows();
  return find_instance(step, shape, 0) &&
         (step != Step::kStagedDown || (is_aligned && !shape.drops)) &&
         (step != Step::kStagedUp || shape.factor[kUp].has_rows());
}

std::optional<Plan> plan_of(const Shape& shape, const Device& device, const Config& config) {
  if (!can_compute(shape, device)) return std::nullopt;
  const bool sorted = config.grouping == Grouping::kSorted;
  Plan plan;
  plan.sort_instance = find_instance(Step::kSort, shape, config.sort_window).value_or(0);
  for (const Phase phase : {kDown, kUp}) {
    const GemmConfig& gemm = config.gemm[phase];
    const Step step = step_for(shape, config, phase);
    // T is rounded only once it is whole.
    if (!has_step(step, shape) || (step == Step::kStagedUp && plan.tiling[kDown].partials() > 1))
      return std::nullopt;
    const bool is_small = step == Step::kSmallRankUp || step == Step::kSave;
    plan.instance[phase] =
        find_instance(step, shape, is_small ? shape.k : gemm.tile_vectors).value_or(0);
    const Rows staged = step == Step::kStagedUp ? Rows::kShifted : Rows::kAligned;
    const int size = kInstances[plan.instance[phase]].size;
    const auto tiling =
        is_small ? small_rank_up_tiling(gemm, size)
                 : make_gemm_tiling(gemm, {kBand, size}, staged, shape.cols(phase), device);
    const VectorTiling vectors =
        make_vector_tiling(shape, config.grouping, gemm.tile_vectors,
                           sorted ? kInstances[plan.sort_instance].size : kSearchWindow);
    // Only a cluster can add up the splits of Y.
    if (!tiling || vectors.windows > kMaxGridYZ ||
        (gemm.cluster > 1 && !vectors.allows_clusters()) ||
        (phase == kUp && gemm.split_k != gemm.cluster) ||
        (sorted && gemm.tile_vectors != config.gemm[kDown].tile_vectors)) {
      return std::nullopt;
    }
    plan.tiling[phase] = *tiling;
    plan.vectors[phase] = vectors;
  }
  // More take a block longer than a launch of their own does.
  constexpr int64_t kMaxGatheredBytes = 96 << 10;
  plan.has_sum_launch =
      plan.tiling[kDown].partials() > 1 && !shape.is_down_only() &&
      (shape.k > kMaxSmallRank || gathered_bytes(shape, config, plan) > kMaxGatheredBytes);
  plan.rounded_offset = down_result_bytes(shape, plan.tiling[kDown]);
  plan.workspace_bytes = plan.sort_offset =
      plan.rounded_offset + (plan.tiling[kUp].stages > 0 ? plan.rounded_offset / 2 : 0);
  if (sorted) {
    const VectorTiling& vectors = plan.vectors[kDown];
    plan.workspace_bytes +=
        (shape.vectors + int64_t{vectors.windows} * SortedIndex::pitch(vectors)) * 4;
  }
  return plan;
}

std::optional<Plan> Family::plan(const Shape& shape, const Device& device) {
  if (!can_compute(shape, device)) return std::nullopt;
  // cuBLAS is as quick for a large rank, unless it must pad that or convert x.
  const bool is_odd = shape.factor_type == DType::kBFloat16 && device.has_wgmma() &&
                      shape.factor[kUp].has_rows() && !shape.factor[kUp].aligned &&
                      shape.factor[kDown].has_aligned_rows() && shape.x.has_aligned_rows();
  const bool takes_large_rank =
      shape.k > kMaxSmallRank &&
      (shape.vectors <= kMaxLargeRankVectors || (shape.is_down_only() && !is_odd)) &&
      (is_odd || shape.factor_type != shape.vector_type);
  if (!suits_streaming(shape, device) && !takes_large_rank) return std::nullopt;
  const Config config = default_config(shape, device);
  std::optional<Plan> plan = plan_of(shape, device, config);
  if (plan) plan->microseconds = kernel_microseconds(shape, device, config);
  return plan;
}

}  // namespace lowrank::many_rows
