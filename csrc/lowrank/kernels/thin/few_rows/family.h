#pragma once

#include <optional>
#include <string>
#include <vector>

#include "lowrank/kernels/thin/few_rows/plan.h"
#include "lowrank/runtime/launch.h"

namespace lowrank::few_rows {

struct Family {
  using Plan = few_rows::Plan;
  static std::optional<Plan> plan(const Shape& shape, const Device& device);
  static void launch(const Problem& problem, const Shape& shape, const Plan& plan,
                     const Context& context);
  static std::string describe(const Shape& shape, const Plan& plan, const Context& context);
  static std::span<const Kernel> kernels();
};

}  // namespace lowrank::few_rows
