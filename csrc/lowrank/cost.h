// What a plan is expected to cost.
#pragma once

#include "lowrank/choice.h"

namespace lowrank {

double kernel_microseconds(const Shape& shape, const Device& device, const Plan& plan);

Choice with_fixed_rules(const Shape& shape, Choice choice);

inline std::array<double, 1> cost_terms(const Shape&, const Device&, const Plan&) { return {}; }

}  // namespace lowrank
