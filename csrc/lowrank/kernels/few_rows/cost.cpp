// The planner's choice among the configs.

#include "lowrank/core/library_cost.h"
#include "lowrank/kernels/few_rows/plan.h"

namespace lowrank::few_rows {

std::vector<Config> candidates_for(const Shape& shape, const Device& device) {
  std::vector<Config> all;
  for (const int vectors : {16, 8}) {
    // An index gives some pairs more than their share.
    if (vectors == 8 && shape.indexed && shape.vectors > std::max<int64_t>(8, 5 * shape.groups()))
      continue;
    for (int cluster = 1; cluster <= 1 << kMaxClusterLog2; cluster *= 2) {
      for (const int cuts : {1, 2, 4, 8}) {
        for (const bool early : {false, true}) {
          const Config config{vectors, cluster, cuts, early};
          if (plan_of(shape, device, config)) all.push_back(config);
        }
      }
    }
  }
  return all;
}

// The constants are microseconds, fitted to an H100.
double kernel_microseconds(const Shape& shape, const Device& device, const Plan& plan) {
  const Tiling& tiling = plan.tiling;
  const int64_t groups = shape.indexed ? std::max<int64_t>(1, shape.groups()) : plan.grid_y;
  const int64_t group = ceil_div(shape.vectors, groups);
  const auto turns = static_cast<double>(ceil_div<int64_t>(group, tiling.tile_vectors));
  const int64_t clusters = groups * expected_parts(shape, plan);
  const int64_t per_sm =
      ceil_div<int64_t>(clusters, device.usable_sms(tiling.cluster_log2) >> tiling.cluster_log2);
  const int resident = std::clamp(device.blocks_per_sm(plan.shared_bytes), 1, kBlocksPerSm);
  const double waves = static_cast<double>(ceil_div<int64_t>(per_sm, resident)) * turns;
  const double turns_of_sm = static_cast<double>(per_sm) * turns;

  // A warp's strips, of which those that it must split into terms take longer.
  const double strips = (ceil_div(tiling.block_cols, kThreads) +
                         ceil_div(plan.part_rows >> tiling.cluster_log2, kThreads)) *
                        (shape.factor_type == DType::kBFloat16 ? 1 : 1.5);
  const double steps = kInstances[plan.instance].ranks / 16.0;
  const auto sums_sent = static_cast<double>(std::min<int64_t>(group, tiling.tile_vectors) * shape.k
                                             << tiling.cluster_log2);
  const double index = !shape.indexed ? 0 : tiling.loads_early ? 0.25 : 0.32;
  return 2.07 + index + floor_microseconds(shape, device) +
         waves * (1.95 + 0.045 * strips * (steps + 1)) +
         turns_of_sm * (0.026 * strips * steps + 0.16 * sums_sent / 1024);
}

}  // namespace lowrank::few_rows
