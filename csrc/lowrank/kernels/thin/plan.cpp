#include "lowrank/blocks/gemm_tiling.h"
#include "lowrank/blocks/library_cost.h"
#include "lowrank/blocks/vector_tiling.h"
#include "lowrank/kernels/thin/family.h"
#include "lowrank/kernels/thin/quickest.h"

namespace lowrank::thin {

bool counts_index(const Shape& shape) { return grouping_without_sort(shape) != Grouping::kRuns; }

int64_t run_length(const Shape& shape) {
  if (counts_index(shape))
    return ceil_div(shape.vectors, ceil_div<int64_t>(shape.vectors, kMaxWindow));
  return shape.indexed ? shape.index_repeat : shape.vectors;
}

std::optional<Plan> plan_of(const Shape& shape, const Device& device, const Config& config) {
  const uint8_t cluster_log2 = floor_log2(config.cluster);
  const std::optional<int> instance = find_thin_instance(shape, device);
  if (!instance || (counts_index(shape) && shape.pairs > kMaxPairs) ||
      device.usable_sms(cluster_log2) == 0)
    return std::nullopt;
  const int ranks = kInstances[*instance].ranks;
  const int cols = step_cols(shape.factor_type, ranks);
  const int col_warps =
      std::min(kWarps >> ceil_log2(ceil_div(config.tile_vectors, kWarpVectors)), cols / kWarpCols);
  const uint8_t row_warps_log2 = std::min<uint8_t>(
      ceil_log2(ceil_div<int64_t>(shape.widest, kStripRows)), floor_log2(kWarps) + cluster_log2);
  Plan plan{.tiling = {.vectors = static_cast<int>(shape.vectors),
                       .tile_vectors = Divisor(config.tile_vectors),
                       .run = static_cast<int>(run_length(shape)),
                       .factor_offset = config.tile_vectors * cols * 2,
                       .cluster_log2 = cluster_log2,
                       .col_warps_log2 = floor_log2(col_warps),
                       .row_warps_log2 = row_warps_log2,
                       .stages = static_cast<uint8_t>(config.stages),
                       .counts = counts_index(shape)},
            .instance = *instance};
  Tiling& tiling = plan.tiling;
  // A warp reads whole bands of vectors, and what lies past the last is the factor.
  tiling.stage_bytes = tiling.factor_offset + ranks * cols * size_of(shape.factor_type);
  const int stages_end = kHeaderBytes + config.stages * tiling.stage_bytes;
  const int t_bytes = config.tile_vectors * sums_pitch(ranks) * 4;
  tiling.t_offset =
      kHeaderBytes + std::max(col_warps * t_bytes, shape.has_add ? kWarps * kQueueBytes : 0);
  tiling.inbox_offset =
      std::max(stages_end, tiling.t_offset + shared_down_bytes(config.tile_vectors, ranks));
  plan.shared_bytes = tiling.inbox_offset + (cluster_log2 > 0 ? t_bytes : 0);

  int64_t tiles = 0;
  if (tiling.counts) {
    plan.windows = ceil_div(tiling.vectors, tiling.run);
    tiles = most_tiles(shape, tiling.run, config.tile_vectors);
  } else {
    tiling.tiles_per_run = ceil_div(tiling.run, config.tile_vectors);
    tiles = int64_t{ceil_div(tiling.vectors, tiling.run)} * tiling.tiles_per_run;
  }
  plan.grid_y = static_cast<int>(tiles);
  const bool fits = std::max<int64_t>(tiles, plan.windows) <= kMaxGridYZ &&
                    plan.shared_bytes <= device.shared_per_block;
  plan.microseconds = kernel_microseconds(shape, device, plan);
  return fits ? std::optional(plan) : std::nullopt;
}

std::optional<Plan> Family::plan(const Shape& shape, const Device& device) {
  if (shape.vectors <= kWarpVectors / 2 || !suits_streaming(shape, device)) return std::nullopt;
  return quickest_plan(shape, device, candidates_for(shape, device));
}

}  // namespace lowrank::thin
