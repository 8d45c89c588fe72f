// The planner's search space for the tiled kernel. benchmarks/tune.cpp times it.
#pragma once

#include <functional>
#include <limits>
#include <optional>
#include <vector>

#include "lowrank/tiling.h"

namespace lowrank {

// The free parameters of a plan. All else follows from them.
struct Choice {
  int group = 1;
  bool standalone = false;
  std::array<Cut, 2> cut{};
};

// The choices that differ only in their cuts: any of one phase goes with any of the other.
struct Menu {
  int group = 1;
  bool standalone = false;
  std::array<std::vector<Cut>, 2> cuts;
};

// None if the tiled kernel cannot read the factors.
std::vector<Menu> menus(const Shape& shape, const Device& device);

// Empty if the choice does not fit the device.
std::optional<Plan> plan_of(const Shape& shape, const Device& device, const Choice& choice);

// A choice and what it costs. One that does not fit costs infinity.
struct Offer {
  Choice choice;
  double microseconds = std::numeric_limits<double>::infinity();
};

// Improves on `start` by trying every cut of the down phase, and then every cut of the up phase.
Offer descend(const Menu& menu, Offer start, const std::function<double(const Choice&)>& cost);

// The cheapest that a descent finds, by the cost model.
Offer best_offer(const Shape& shape, const Device& device, const Menu& menu);
std::optional<Choice> best_choice(const Shape& shape, const Device& device);

// Fits every indexed shape.
Plan generic_plan(const Shape& shape);

// How many groups of vectors have work, if an index spreads its vectors evenly.
int64_t busy_groups(const Shape& shape, int group);

}  // namespace lowrank
