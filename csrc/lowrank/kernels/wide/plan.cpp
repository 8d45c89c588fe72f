#include "lowrank/core/library_cost.h"
#include "lowrank/kernels/wide/family.h"

namespace lowrank::wide {

bool can_compute(const Shape& shape, const Device& device) {
  const auto suits_tma = [](const Layout& layout, int64_t cols) {
    return layout.has_rows() && layout.problems_aligned && layout.line_stride >= cols &&
           layout.line_stride <= kMaxExtent / kBoxes;
  };
  const auto& [b, a] = shape.factor;
  return device.has_wgmma() && shape.suits_gemm(device) && shape.is_one_product() &&
         !shape.indexed && shape.factor_type == shape.vector_type && suits_tma(b, shape.m) &&
         suits_tma(shape.x, shape.m) && suits_tma(a, shape.k) && b.aligned && shape.x.aligned &&
         shape.aligned_result;
}

int find_instance(const Shape& shape, Phase phase, int tile_vectors) {
  const Rows rows = shape.factor[phase].aligned ? Rows::kAligned : Rows::kShifted;
  const auto* found = std::ranges::find_if(kInstances, [&](const Instance& one) {
    return one.phase == phase && one.type == shape.factor_type && one.rows == rows &&
           one.vectors >= tile_vectors;
  });
  return static_cast<int>(found - kInstances.begin());
}

std::optional<Tiling> tiling_of(const Shape& shape, const Device& device, Phase phase,
                                const TileConfig& config) {
  const Instance& instance = kInstances.at(find_instance(shape, phase, config.vectors));
  const int step = instance.step_cols();
  Tiling tiling{.rows = static_cast<int>(shape.rows(phase)),
                .cols = static_cast<int>(shape.cols(phase)),
                .vectors = static_cast<int>(shape.vectors),
                .tile_rows = config.rows,
                .tile_vectors = config.vectors,
                .steps = static_cast<int>(ceil_div<int64_t>(shape.cols(phase), step)),
                .threads = ceil_div(config.rows, kWgmmaRows) * kGroupThreads,
                .split_log2 = floor_log2(config.split_k),
                .share_log2 = std::max<int>(1, ceil_log2(ceil_div(config.rows, config.split_k))),
                .factor_offset = config.vectors * step * instance.vector_size(),
                .box_pitch =
                    round_up(config.rows / kBoxes * instance.shifted_pitch(), kCacheLineBytes)};
  tiling.stages = std::min(config.stages, ceil_div(tiling.steps, config.split_k));
  tiling.stage_bytes =
      tiling.factor_offset +
      (instance.rows == Rows::kShifted ? kBoxes * tiling.box_pitch : config.rows * step * 2);
  // wgmma reads past a panel's last vector, and the sums that come of that are dropped.
  const int overreach = (instance.vectors - config.vectors) * kCacheLineBytes;
  const int stages_end = kGemmHeaderBytes + tiling.stages * tiling.stage_bytes +
                         std::max(0, tiling.factor_offset + overreach - tiling.stage_bytes);
  tiling.part_bytes = config.vectors * int{sizeof(float)} << tiling.share_log2;
  const int inbox_bytes = config.split_k > 1 ? config.split_k * tiling.part_bytes : 0;
  const bool has_room = device.blocks_per_sm(stages_end + inbox_bytes) >=
                        std::min(2, device.blocks_per_sm(stages_end));
  tiling.inbox_offset = has_room ? stages_end : kGemmHeaderBytes;
  tiling.shared_bytes = std::max(stages_end, tiling.inbox_offset + inbox_bytes);
  const bool fits = tiling.shared_bytes <= device.shared_per_block &&
                    device.usable_sms(tiling.split_log2) > 0 && config.split_k <= tiling.steps &&
                    tiling.vector_tiles() <= kMaxGridYZ;
  return fits ? std::optional(tiling) : std::nullopt;
}

std::optional<Plan> plan_of(const Shape& shape, const Device& device, const Config& config) {
  if (!can_compute(shape, device)) return std::nullopt;
  Plan plan;
  for (const Phase phase : {kDown, kUp}) {
    const std::optional<Tiling> tiling = tiling_of(shape, device, phase, config.tile[phase]);
    if (!tiling) return std::nullopt;
    plan.tiling[phase] = *tiling;
    plan.instance[phase] = find_instance(shape, phase, tiling->tile_vectors);
  }
  plan.flags = config.flags;
  if (config.flags & 4)
    plan.tiling[kUp].shared_bytes =
        std::max(plan.tiling[kUp].shared_bytes, device.shared_per_sm / 2);
  const Instance& up = kInstances[plan.instance[kUp]];
  plan.padded_rank = plan.tiling[kUp].steps * up.step_cols();
  plan.workspace_bytes = plan.padded_rank * shape.vectors * up.vector_size();
  plan.microseconds = kernel_microseconds(shape, device, plan);
  return plan;
}

std::optional<Plan> Family::plan(const Shape& shape, const Device& device) {
  if (!can_compute(shape, device) || shape.k <= kMostThinRank || shape.vectors <= 4)
    return std::nullopt;
  return plan_of(shape, device, default_config(shape, device));
}

}  // namespace lowrank::wide
