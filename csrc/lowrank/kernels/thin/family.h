#pragma once

#include <optional>
#include <string>
#include <vector>

#include "lowrank/kernels/thin/plan.h"
#include "lowrank/runtime/launch.h"

namespace lowrank::thin {

struct Family {
  using Plan = thin::Plan;
  static std::optional<Plan> plan(const Shape& shape, const Device& device);
  static void launch(const Problem& problem, const Shape& shape, const Plan& plan,
                     const Context& context);
  static std::string describe(const Shape& shape, const Plan& plan, const Context& context);
  static std::span<const Kernel> kernels();
};

}  // namespace lowrank::thin
