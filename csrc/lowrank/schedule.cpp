#include "lowrank/schedule.h"

#include <algorithm>

namespace lowrank {

int resident_blocks(const Device& device, int shared_bytes) {
  constexpr int kReservedBytes = 1024;  // The driver's share of each block.
  return std::clamp(device.shared_per_sm / (shared_bytes + kReservedBytes), 1, kBlocksPerSm);
}

Launches launches_of(const Shape& shape, const Plan& plan, const Device& device,
                     Schedule schedule) {
  const bool dependent = device.has_dependent_launch();
  // In a graph, after a plain kernel, a dependent launch costs 0.2 us and gains nothing. Among
  // eager calls it hides the gap between launches.
  const bool starts_early = dependent && schedule == Schedule::kFused;
  if (plan.family == Family::kSmallBatch) {
    const auto blocks = static_cast<int>(ceil_div<int64_t>(shape.batch, plan.packing.problems));
    return {
        {Launch{blocks, kSmallThreads, plan.packing.shared_bytes, kDown, kUp, false, starts_early}},
        1};
  }
  const Tiling& down = plan.tiling[kDown];
  const Tiling& up = plan.tiling[kUp];
  // Two kernels share an SM only if the driver gives both the same division of L1, so both ask
  // for the larger amount of shared memory.
  const int shared = std::max(down.shared_bytes, up.shared_bytes);
  const int blocks = std::max(down.tasks(), up.tasks());
  const int64_t capacity = int64_t{device.sms} * resident_blocks(device, shared);
  if (schedule == Schedule::kFused && device.cooperative &&
      plan.grid_z * plan.grid_y * blocks <= capacity) {
    return {{Launch{blocks, kThreads, shared, kDown, kUp, true, starts_early}}, 1};
  }
  return {{Launch{down.tasks(), kThreads, shared, kDown, kDown, false, starts_early},
           Launch{up.tasks(), kThreads, shared, kUp, kUp, false, dependent}},
          2};
}

}  // namespace lowrank
