// The planner's choice among the configs.

#include "lowrank/blocks/library_cost.h"
#include "lowrank/blocks/tuning.h"
#include "lowrank/kernels/thin/few_rows/plan.h"

namespace lowrank::few_rows {

namespace {

// In microseconds, unless they are shares or say otherwise.
struct Costs {
  double launch;
  double index;
  double index_under_loads;
  double wave;
  double strip_of_wave;  // For each 16 ranks, and once more.
  double strip_of_sm;    // For each 16 ranks.
  double thousand_sums_sent;
  double float32_strip;  // How many times as long it takes.
};

constexpr Tuning<Costs> kTunings[] = {{90,
                                       "H100",
                                       {.launch = 2.07,
                                        .index = 0.32,
                                        .index_under_loads = 0.25,
                                        .wave = 1.95,
                                        .strip_of_wave = 0.045,
                                        .strip_of_sm = 0.026,
                                        .thousand_sums_sent = 0.16,
                                        .float32_strip = 1.5}}};

}  // namespace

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

double kernel_microseconds(const Shape& shape, const Device& device, const Plan& plan) {
  const Costs& costs = tuned_for(device, kTunings);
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

  const double strips = (ceil_div(tiling.block_cols, kThreads) +
                         ceil_div(plan.part_rows >> tiling.cluster_log2, kThreads)) *
                        (is_half(shape.factor_type) ? 1 : costs.float32_strip);
  const double steps = kInstances[plan.instance].ranks / 16.0;
  const auto sums_sent = static_cast<double>(std::min<int64_t>(group, tiling.tile_vectors) * shape.k
                                             << tiling.cluster_log2);
  const double index = !shape.indexed       ? 0
                       : tiling.loads_early ? costs.index_under_loads
                                            : costs.index;
  return costs.launch + index + floor_microseconds(shape, device) +
         waves * (costs.wave + costs.strip_of_wave * strips * (steps + 1)) +
         turns_of_sm *
             (costs.strip_of_sm * strips * steps + costs.thousand_sums_sent * sums_sent / 1024);
}

}  // namespace lowrank::few_rows
