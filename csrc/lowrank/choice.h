// The planner's search space for the tiled kernels. benchmarks/tune.cpp times all of it.
#pragma once

#include <optional>
#include <vector>

#include "lowrank/plan.h"

namespace lowrank {

// The free parameters of a plan. All else follows from them.
struct Choice {
  int cluster = 0;
  int down_rows = 0;
  int splits = 1;
  int up_rows = 0;
  int chunk_kib = 16;      // Staged kernels: the size of a stage, where the depth has several.
  int prefetch_b_kib = 0;  // For the whole grid.
  int prefetch_a_kib = 0;

  bool operator==(const Choice&) const = default;
};

// The tiled family that suits a shape, and the most vectors that one of its tasks takes.
Family tiled_family(const Shape& shape, const Device& device);
int group_size(const Shape& shape, Family family);

// How many groups of vectors have work, if an index spreads its vectors evenly.
int64_t busy_groups(const Shape& shape, int group);

std::vector<Choice> choices(const Shape& shape, const Device& device);

// Empty if the choice does not fit the device.
std::optional<Plan> plan_of(const Shape& shape, const Device& device, const Choice& choice);

// The cheapest choice that fits.
std::optional<Choice> best_choice(const Shape& shape, const Device& device);

}  // namespace lowrank
