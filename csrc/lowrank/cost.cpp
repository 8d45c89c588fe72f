#include "lowrank/cost.h"

#include <algorithm>

#include "lowrank/tiling.h"

namespace lowrank {

Choice with_fixed_rules(const Shape& shape, Choice choice) {
  (void)shape;
  choice.prefetch_a_kib = choice.cluster > 0 ? 8192 : 0;
  return choice;
}

double kernel_microseconds(const Shape& shape, const Device& device, const Plan& plan) {
  const auto groups = static_cast<double>(busy_groups(shape, plan.group));
  double total = plan.cluster > 1 ? 0.4 : plan.cluster == 1 ? 0 : 1.0;
  for (const Phase phase : {kDown, kUp}) {
    const Tiling& tiling = plan.tiling[phase];
    const double blocks = groups * (plan.cluster > 0 ? round_up(plan.tiling[kUp].tasks(), plan.cluster) : tiling.tasks());
    const double bytes = double(tiling.segment) * (tiling.tile_rows * size_of(shape.factor_type) + plan.group * (phase == kDown ? size_of(shape.vector_type) : 4 * plan.tiling[kDown].splits.value));
    total += std::max(ceil_div<int64_t>(blocks, device.sms) * bytes / 50e3, blocks * bytes / 3e6) + blocks * 0.001;
    if (plan.family == Family::kShuffle) total += 0.2 * walk_work(tiling, shape.factor_type).rounds;
  }
  return total;
}

}  // namespace lowrank
