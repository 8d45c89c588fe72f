#pragma once

#include <optional>
#include <string>

#include "lowrank/kernels/wide/plan.h"
#include "lowrank/runtime/launch.h"

namespace lowrank::wide {

struct Family {
  using Plan = wide::Plan;
  static std::optional<Plan> plan(const Shape& shape, const Device& device);
  static void launch(const Problem& problem, const Shape& shape, const Plan& plan,
                     const Context& context);
  static std::string describe(const Shape& shape, const Plan& plan, const Context& context);
  static std::span<const Kernel> kernels();
};

}  // namespace lowrank::wide
