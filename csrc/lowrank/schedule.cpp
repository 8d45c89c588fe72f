#include "lowrank/schedule.h"

#include <algorithm>

namespace lowrank {

int resident_blocks(const Device& device, int shared_bytes) {
  constexpr int kReservedBytes = 1024;  // The driver's share of each block.
  return std::clamp(device.shared_per_sm / (shared_bytes + kReservedBytes), 1, kBlocksPerSm);
}

Launches launches_of(const Shape& shape, const Plan& plan, const Device& device,
                     Schedule schedule) {
  const auto single = [](const Launch& launch) { return Launches{{launch}, 1}; };
  if (plan.family == Family::kSmallBatch) {
    const auto blocks = static_cast<int>(ceil_div<int64_t>(shape.batch, plan.packing.problems));
    return single({blocks, kSmallThreads, plan.packing.shared_bytes});
  }
  const Tiling& down = plan.tiling[kDown];
  const Tiling& up = plan.tiling[kUp];
  const int shared = std::max(down.shared_bytes, up.shared_bytes);
  if (plan.cluster > 0) {
    return single({round_up(up.tasks(), plan.cluster), kThreads, shared, kDown, kUp,
                   plan.cluster > 1 ? Barrier::kCluster : Barrier::kBlock});
  }
  const int blocks = std::max(down.tasks(), up.tasks());
  const int64_t capacity = int64_t{device.sms} * resident_blocks(device, shared);
  if (schedule == Schedule::kFused && device.cooperative &&
      plan.grid_z * plan.grid_y * blocks <= capacity) {
    return single({blocks, kThreads, shared, kDown, kUp, Barrier::kGrid});
  }
  // The shuffle kernel leaves the division of L1 to the driver. Equal requests get the same one,
  // without which the two kernels could not share an SM.
  const auto bytes = [&](const Tiling& tiling) {
    return plan.family == Family::kShuffle ? shared : tiling.shared_bytes;
  };
  return {{Launch{down.tasks(), kThreads, bytes(down), kDown, kDown, Barrier::kKernel},
           Launch{up.tasks(), kThreads, bytes(up), kUp, kUp, Barrier::kKernel}},
          2};
}

}  // namespace lowrank
