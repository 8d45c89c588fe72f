#include "lowrank/schedule.h"

#include <algorithm>

namespace lowrank {

int usable_sms(const Device& device, int cluster_log2) {
  return cluster_log2 == 0 ? device.sms : device.clusters[cluster_log2] << cluster_log2;
}

int resident_blocks(const Device& device, const Plan& plan) {
  constexpr int kReservedBytes = 1024;  // The driver's share of each block.
  return std::clamp(device.shared_per_sm / (plan.shared_bytes + kReservedBytes), 1,
                    plan.standalone ? 1 : kBlocksPerSm);
}

Launches launches_of(const Shape& shape, const Plan& plan, const Device& device,
                     Schedule schedule) {
  const bool dependent = device.has_dependent_launch();
  // Among eager calls a dependent launch hides the gap between launches. In a graph, after a plain
  // kernel, it costs a single launch 0.2 us, but gains as much for the first of two.
  const bool starts_early = dependent && schedule == Schedule::kFused;
  if (plan.family == Family::kSmallBatch) {
    const auto blocks = static_cast<int>(ceil_div<int64_t>(shape.batch, plan.packing.problems));
    return {{Launch{blocks, kSmallThreads, kDown, kUp, 1, starts_early}}, 1};
  }
  const int cluster = 1 << plan.cluster_log2;
  if (plan.standalone) {
    return {{Launch{plan.blocks(kUp), kThreads, kDown, kDown, cluster, starts_early, false, 2}}, 1};
  }
  const int blocks = round_up(std::max(plan.blocks(kDown), plan.blocks(kUp)), cluster);
  const int capacity = usable_sms(device, plan.cluster_log2) * resident_blocks(device, plan);
  if (schedule == Schedule::kFused && device.cooperative &&
      plan.grid_z * plan.grid_y * blocks <= capacity) {
    return {{Launch{blocks, kThreads, kDown, kUp, cluster, starts_early, true}}, 1};
  }
  const auto only = [&](Phase phase) {
    const int peers = 1 << plan.tiling[phase].peers_log2;
    return Launch{plan.blocks(phase), kThreads, phase, phase, peers, dependent};
  };
  return {{only(kDown), only(kUp)}, 2};
}

}  // namespace lowrank
