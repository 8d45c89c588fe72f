#pragma once

#include <optional>
#include <vector>

#include "lowrank/core/shape.h"

namespace lowrank {

// The first of those configs' plans that is expected to take the least time. The config's family
// has plan_of().
template <class Config>
auto quickest_plan(const Shape& shape, const Device& device, const std::vector<Config>& configs) {
  decltype(plan_of(shape, device, Config{})) best;
  for (const Config& config : configs) {
    const auto plan = plan_of(shape, device, config);
    if (plan && (!best || plan->microseconds < best->microseconds)) best = plan;
  }
  return best;
}

}  // namespace lowrank
