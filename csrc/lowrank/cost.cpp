#include "lowrank/cost.h"

#include <algorithm>

#include "lowrank/tiling.h"

namespace lowrank {

Choice with_fixed_rules(const Shape& shape, Choice choice) {
  (void)shape;
  choice.prefetch_b_kib = 2048;
  return choice;
}

double kernel_microseconds(const Shape& shape, const Device& device, const Plan& plan) {
  const auto groups = static_cast<double>(busy_groups(shape, plan.group));
  double total = 0;
  for (const Phase phase : {kDown, kUp}) {
    const Tiling& tiling = plan.tiling[phase];
    const double blocks = groups * tiling.tasks();
    const double bytes = double(tiling.segment) * (tiling.tile_rows * size_of(shape.factor_type) + plan.group * (phase == kDown ? size_of(shape.vector_type) : 4 << plan.tiling[kDown].splits_log2));
    total += std::max(ceil_div<int64_t>(blocks, device.sms) * bytes / 50e3, blocks * bytes / 3e6) + blocks * 0.001;
    const WalkWork w = walk_work(shape, plan, phase, tiling);
    total += (0.3 * w.rounds + 0.02 * w.words) * ceil_div<int64_t>(blocks, 2 * device.sms);
  }
  return total;
}

}  // namespace lowrank
