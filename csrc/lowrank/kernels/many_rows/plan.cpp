#include "lowrank/device/down_params.h"
#include "lowrank/kernels/many_rows/family.h"

namespace lowrank::many_rows {
namespace {

bool can_compute(const Shape& shape, const Device& device) {
  // A chunk of x is one draw of the dropout's random bits.
  const bool whole_draws = shape.x.has_aligned_rows() && (shape.x.line_stride == shape.m || shape.vectors == 1);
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

// Empty if the staged mainloop is wanted, but cannot read the operands.
std::optional<Step> step_for(const Shape& shape, const Config& config, Phase phase) {
  const Layout& factor = shape.factor[phase];
  if (phase == kUp && shape.k <= kMostThinRank) return Step::kThinUp;
  const bool staged = config.gemm[phase].stages > 0;
  if (phase == kDown && shape.drops) return staged ? std::nullopt : std::optional(Step::kDownWithDropout);
  if (!staged) return phase == kDown ? Step::kDown : Step::kWideUp;
  if (phase == kDown) {
    const bool fits = factor.has_aligned_rows() && shape.x.has_aligned_rows();
    return fits ? std::optional(Step::kStagedDown) : std::nullopt;
  }
  const bool in_one_part = config.gemm[kDown].split_k == config.gemm[kDown].cluster;
  return factor.has_rows() && in_one_part ? std::optional(Step::kStagedUp) : std::nullopt;
}

// Shared memory holds the tile's T, as two bfloat16 terms.
std::optional<GemmTiling> thin_up_tiling(const GemmConfig& config, int ranks) {
  if (config.split_k > 1) return std::nullopt;
  return GemmTiling{
      .tile_rows = round_up(config.tile_rows, kStripRows),
      .tile_vectors = config.tile_vectors,
      .shared_bytes = kGemmHeaderBytes + round_up(config.tile_vectors, kBand) * ranks * 4,
      .prefetch = static_cast<uint8_t>(config.prefetch)};
}

}  // namespace

std::optional<Plan> plan_of(const Shape& shape, const Device& device, const Config& config) {
  if (!can_compute(shape, device)) return std::nullopt;
  const bool sorted = config.grouping == Grouping::kSorted;
  Plan plan;
  plan.sort_instance = find_instance(Step::kSort, shape, config.sort_window).value_or(0);
  for (const Phase phase : {kDown, kUp}) {
    const GemmConfig& gemm = config.gemm[phase];
    const std::optional<Step> step = step_for(shape, config, phase);
    const bool thin = step == Step::kThinUp;
    const std::optional<int> instance =
        step ? find_instance(*step, shape, thin ? shape.k : gemm.tile_vectors) : std::nullopt;
    if (!instance) return std::nullopt;
    plan.instance[phase] = *instance;
    const StagedOperands staged{size_of(shape.factor_type), step == Step::kStagedUp};
    const int size = kInstances[*instance].size;
    const auto tiling = thin ? thin_up_tiling(gemm, size)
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

Config default_config(const Shape& shape, const Device& device) {
  Config config;
  if (shape.indexed && shape.index_repeat < 16) {
    config.grouping = shape.vectors <= kSearchWindow ? Grouping::kSearch : Grouping::kSorted;
  }
  const int64_t group =
      shape.indexed ? shape.vectors / std::max<int64_t>(1, shape.pairs) : shape.vectors;
  const int tile_vectors = group > 512 ? 64 : 32;
  const int64_t tiles =
      std::max<int64_t>(shape.vectors / tile_vectors, std::max<int64_t>(1, shape.pairs));
  const int rows = static_cast<int>(std::clamp<int64_t>(round_up<int64_t>(shape.k, 8), 8, 64));
  const int64_t blocks = tiles * ceil_div<int64_t>(std::max<int64_t>(1, shape.k), rows);
  const int split =
      1 << floor_log2(std::clamp<int64_t>(std::min(2 * device.sms / blocks, shape.m / 256), 1, 8));
  const bool staged =
      rows > 16 && shape.factor[kDown].has_aligned_rows() && shape.x.has_aligned_rows();
  const bool wide = shape.k > kMostThinRank;
  const bool together = wide && !shape.indexed && device.has_clusters();
  config.gemm[kDown] = {rows, tile_vectors, split, together ? split : 1, 32, 0, staged ? 3 : 0};
  config.gemm[kUp] = {wide ? 64 : kStripRows, tile_vectors};
  if (together && shape.factor[kUp].has_rows() && is_half(shape.factor_type))
    config.gemm[kUp] = {64, tile_vectors, 2, 2, 32, 0, 3};
  return config;
}

std::optional<Plan> Family::plan(const Shape& shape, const Device& device) {
  const bool many =
      shape.vectors > 16 && (shape.k <= kMostThinRank || shape.vectors <= kMostWideVectors);
  if (!shape.suits_gemm(device) || shape.has_weight ||
      !(many || shape.indexed || shape.slices > 0)) {
    return std::nullopt;
  }
  return plan_of(shape, device, default_config(shape, device));
}

}  // namespace lowrank::many_rows
