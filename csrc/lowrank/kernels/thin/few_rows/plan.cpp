#include "lowrank/blocks/library_cost.h"
#include "lowrank/kernels/thin/few_rows/family.h"
#include "lowrank/kernels/thin/quickest.h"

namespace lowrank::few_rows {

std::optional<Plan> plan_of(const Shape& shape, const Device& device, const Config& config) {
  constexpr int kColsMultiple = kCacheLineBytes / 2;
  const std::optional<int> instance = find_thin_instance(shape, device);
  const uint8_t cluster_log2 = floor_log2(config.cluster);
  if (!instance || !shape.factor[kUp].has_aligned_rows() || shape.drops ||
      shape.vectors > kMaxVectors || device.usable_sms(cluster_log2) == 0 ||
      std::max<int64_t>(1, shape.slices) * config.cuts > kMaxParts) {
    return std::nullopt;
  }
  const int ranks = kInstances[*instance].ranks;
  const int size = size_of(shape.factor_type);
  const auto block_cols =
      round_up<int64_t>(ceil_div<int64_t>(shape.m, config.cluster), kColsMultiple);
  const auto block_rows = round_up<int64_t>(
      ceil_div<int64_t>(shape.widest, int64_t{config.cluster} * config.cuts), kWarpRows);
  // A warp reads as many rows of B as its kernel could have.
  const int64_t a_offset = kHeaderBytes + ranks * block_cols * size;
  const int64_t sums_offset = a_offset + block_rows * ranks * size;
  const int64_t t_bytes = int64_t{config.tile_vectors} * sums_pitch(ranks) * 4;
  const int64_t inbox_offset = sums_offset + (kWarps + 1) * t_bytes;
  const int64_t shared_bytes = inbox_offset + (config.cluster > 1 ? config.cluster * t_bytes : 0);
  const Slots slots = !shape.indexed                ? Slots::kTiles
                      : shape.pairs < shape.vectors ? Slots::kPairs
                                                    : Slots::kVectors;
  if (shared_bytes > device.shared_per_block || (config.loads_early && slots != Slots::kPairs))
    return std::nullopt;
  Plan plan{.tiling = {.block_cols = static_cast<int>(block_cols),
                       .a_offset = static_cast<int>(a_offset),
                       .sums_offset = static_cast<int>(sums_offset),
                       .inbox_offset = static_cast<int>(inbox_offset),
                       .tile_vectors = static_cast<uint8_t>(config.tile_vectors),
                       .cluster_log2 = cluster_log2,
                       .slots = slots,
                       .loads_early = config.loads_early},
            .instance = *instance,
            .part_rows = static_cast<int>(block_rows * config.cluster),
            .grid_y = static_cast<int>(shape.indexed
                                           ? std::min(shape.pairs + 1, shape.vectors)
                                           : ceil_div<int64_t>(shape.vectors, config.tile_vectors)),
            .shared_bytes = static_cast<int>(shared_bytes)};
  plan.microseconds = kernel_microseconds(shape, device, plan);
  return plan;
}

int64_t expected_parts(const Shape& shape, const Plan& plan) {
  const int64_t others = std::max<int64_t>(1, shape.slices - 1);
  return ceil_div<int64_t>(shape.widest, plan.part_rows) +
         others * ceil_div(shape.n - shape.widest, others * plan.part_rows);
}

std::optional<Plan> Family::plan(const Shape& shape, const Device& device) {
  // The gemv family is as quick for what one of its tiles holds.
  const bool is_one_tile = !shape.indexed && shape.slices == 0 &&
                           shape.vectors <= (shape.factor_type == shape.vector_type ? 16 : 4);
  if (is_one_tile || !suits_streaming(shape, device)) return std::nullopt;
  return quickest_plan(shape, device, candidates_for(shape, device));
}

}  // namespace lowrank::few_rows
