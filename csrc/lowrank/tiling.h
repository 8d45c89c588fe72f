// The geometry of the tiled kernel: tiles, threads and shared memory.
#pragma once

#include <optional>

#include "lowrank/plan.h"

namespace lowrank {

// How a phase is cut into tasks.
struct Cut {
  int rows = 0;
  int splits = 1;
  int peers = 1;

  bool operator==(const Cut&) const = default;
};

// The heights that a tile may have.
struct RowLimits {
  int multiple;
  int most;
  uint8_t period_log2 = 0;
};

RowLimits row_limits(const Shape& shape, Family family, Phase phase);

// One phase of a plan whose family and group are set, using shared memory from `offset` on. Empty
// if its vectors alone would not fit.
std::optional<Tiling> tile(const Shape& shape, const Device& device, const Plan& plan, Phase phase,
                           const Cut& cut, int offset);

// Where the shared memory of such a phase ends.
int shared_end(const Shape& shape, const Plan& plan, const Tiling& tiling);

// What one thread does for a task.
struct WalkWork {
  int64_t rounds;  // Of loads, each waiting for the one before.
  int64_t words;
  int64_t steps;  // Shuffles and stores of sums.
};

WalkWork walk_work(const Shape& shape, const Plan& plan, Phase phase, const Tiling& tiling);

}  // namespace lowrank
