// The geometry of the kernels: tiles, threads and shared memory.
#pragma once

#include <bit>
#include <optional>

#include "lowrank/plan.h"

namespace lowrank {

constexpr uint8_t floor_log2(int64_t value) {
  return static_cast<uint8_t>(std::bit_width(static_cast<uint64_t>(value)) - 1);
}

constexpr uint8_t ceil_log2(int64_t value) {
  return value <= 1 ? 0 : static_cast<uint8_t>(floor_log2(value - 1) + 1);
}

// The heights that a tile may have.
struct RowLimits {
  int multiple;
  int most;
  uint8_t period_log2 = 0;
};

RowLimits row_limits(const Shape& shape, Family family, Phase phase);

// One phase of a plan whose family and group are set. Empty if shared memory is too small.
std::optional<Tiling> tile(const Shape& shape, const Device& device, const Plan& plan, Phase phase,
                           int tile_rows, int splits);

// What one thread does for a task.
struct WalkWork {
  int64_t rounds;  // Of loads, each waiting for the one before.
  int64_t words;
  int64_t steps;  // Shuffles and stores of sums.
};

WalkWork walk_work(const Shape& shape, const Plan& plan, Phase phase, const Tiling& tiling);

// Empty unless the shape is a batch of small problems that are compact in memory.
std::optional<Packing> pack_small_batch(const Shape& shape, const Device& device);

}  // namespace lowrank
