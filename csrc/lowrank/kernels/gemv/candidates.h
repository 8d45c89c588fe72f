// The planner's search space for the gemv kernels. benchmarks/tune times it.
#pragma once

#include <functional>
#include <limits>
#include <optional>
#include <vector>

#include "lowrank/kernels/gemv/tiling.h"

namespace lowrank::gemv {

// The free parameters of a plan. All else follows from them.
struct Config {
  int tile_vectors = 1;
  bool cluster_fused = false;
  std::array<TileConfig, 2> tile{};
};

// The configs that differ only in their tile configs: any of one phase goes with any of the other.
struct Candidates {
  int tile_vectors = 1;
  bool cluster_fused = false;
  std::array<std::vector<TileConfig>, 2> tiles;
};

// None if the kernels cannot read the factors.
std::vector<Candidates> candidates_for(const Shape& shape, const Device& device);

// Empty if the config does not fit the device.
std::optional<Plan> plan_of(const Shape& shape, const Device& device, const Config& config);

// A config and what it costs. One that does not fit costs infinity.
struct Estimate {
  Config config;
  double microseconds = std::numeric_limits<double>::infinity();
};

// Improves on `start` by trying every tile config of the down phase, and then every tile config of
// the up phase.
Estimate descend(const Candidates& candidates, Estimate start,
                 const std::function<double(const Config&)>& cost);

// The cheapest that a descent finds, by the cost model.
Estimate best_estimate(const Shape& shape, const Device& device, const Candidates& candidates);
std::optional<Config> best_config(const Shape& shape, const Device& device);

// The tiles of vectors in all problems and slices, if an index spreads them evenly.
int64_t vector_tiles(const Shape& shape, int tile_vectors);

}  // namespace lowrank::gemv
