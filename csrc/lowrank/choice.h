// The planner's search space for the tiled kernel. benchmarks/tune.cpp times it.
#pragma once

#include <optional>
#include <vector>

#include "lowrank/plan.h"

namespace lowrank {

// The free parameters of a plan. All else follows from them.
struct Choice {
  int group = 1;
  int down_rows = 0;
  int splits = 1;
  int up_rows = 0;
};

// None if the tiled kernel cannot read the factors.
std::vector<Choice> choices(const Shape& shape, const Device& device);

// Empty if the choice does not fit the device.
std::optional<Plan> plan_of(const Shape& shape, const Device& device, const Choice& choice);

// The cheapest choice that fits.
std::optional<Choice> best_choice(const Shape& shape, const Device& device);

// Fits every indexed shape.
Plan generic_plan(const Shape& shape);

// How many groups of vectors have work, if an index spreads its vectors evenly.
int64_t busy_groups(const Shape& shape, int group);

}  // namespace lowrank
