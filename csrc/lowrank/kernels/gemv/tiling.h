// The geometry of the gemv kernels: tiles, threads and shared memory.
#pragma once

#include <optional>

#include "lowrank/kernels/gemv/plan.h"

namespace lowrank::gemv {

// How a phase is cut into tiles.
struct TileConfig {
  int rows = 0;
  int splits = 1;
  int cluster_split = 1;

  bool operator==(const TileConfig&) const = default;
};

// The heights that a tile may have.
struct RowLimits {
  int multiple;
  int most;
  uint8_t period_log2 = 0;
};

RowLimits row_limits(const Shape& shape, Method method, Phase phase);

// One phase of a plan whose method and vectors are set, using shared memory from `offset` on. Empty
// if its vectors alone would not fit.
std::optional<Tiling> make_tiling(const Shape& shape, const Device& device, const Plan& plan,
                                  Phase phase, const TileConfig& tile, int offset);

// Where the shared memory of such a phase ends.
int shared_end(const Shape& shape, const Plan& plan, const Tiling& tiling);

// What one thread does for a tile.
struct MainloopWork {
  int64_t rounds;  // Each round of loads waits for the one before.
  int64_t chunks;
  int64_t steps;  // Shuffles and stores of sums.
};

MainloopWork mainloop_work(const Shape& shape, const Plan& plan, Phase phase, const Tiling& tiling);

// Whether the factor's lines or the vectors do not begin and end on chunks.
bool is_unaligned(const Shape& shape, Phase phase);

}  // namespace lowrank::gemv
