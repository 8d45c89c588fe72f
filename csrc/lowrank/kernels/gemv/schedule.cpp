#include "lowrank/kernels/gemv/schedule.h"

#include <algorithm>

#include "lowrank/kernels/gemv/instances.h"

namespace lowrank::gemv {

int resident_blocks(const Device& device, const Plan& plan) {
  return std::clamp(device.blocks_per_sm(plan.shared_bytes), 1,
                    plan.cluster_fused ? 1 : large_blocks_per_sm(device.has_tensor_cores()));
}

Launches launches_of(const Shape& shape, const Plan& plan, const Context& context) {
  const Device& device = context.device;
  const bool dependent = device.has_dependent_launch();
  const bool starts_early = dependent && context.eager;
  const int cluster = 1 << plan.cluster_log2;
  if (plan.cluster_fused) {
    return {{Launch{plan.blocks(kUp), kDown, kDown, cluster, starts_early}}, 1};
  }
  const int blocks = round_up(std::max(plan.blocks(kDown), plan.blocks(kUp)), cluster);
  const int capacity = device.usable_sms(plan.cluster_log2) * resident_blocks(device, plan);
  if (context.schedule == Schedule::kCooperative && device.cooperative &&
      plan.grid_z * plan.grid_y * blocks <= capacity && find_instance(shape, plan, kDown, kUp)) {
    return {{Launch{blocks, kDown, kUp, cluster, starts_early, true}}, 1};
  }
  const auto only = [&](Phase phase) {
    const int cluster_split = 1 << plan.tiling[phase].cluster_split_log2;
    return Launch{plan.blocks(phase), phase, phase, cluster_split, dependent};
  };
  return {{only(kDown), only(kUp)}, 2};
}

}  // namespace lowrank::gemv
