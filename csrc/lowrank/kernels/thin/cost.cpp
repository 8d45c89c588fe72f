// The planner's choice among the configs.
#include <utility>

#include "lowrank/core/library_cost.h"
#include "lowrank/kernels/thin/plan.h"

namespace lowrank::thin {
namespace {

// That are expected, if an index spreads the vectors evenly.
struct Tiles {
  int64_t count;
  int64_t vectors;

  Tiles(const Shape& shape, int tile_vectors) {
    const int64_t run = run_length(shape);
    const int64_t pairs = counts_index(shape) ? std::max<int64_t>(1, shape.groups()) : 1;
    const int64_t group = ceil_div(run, pairs);
    const int64_t per_group = ceil_div<int64_t>(group, tile_vectors);
    count = ceil_div(shape.vectors, run) * pairs * per_group * std::max<int64_t>(1, shape.slices);
    vectors = std::min<int64_t>(tile_vectors, counts_index(shape)
                                                  ? round_up<int64_t>(ceil_div(group, per_group), 8)
                                                  : group);
  }

  int64_t waves(const Device& device, int cluster_log2) const {
    return ceil_div<int64_t>(count << cluster_log2, device.usable_sms(cluster_log2));
  }
};

}  // namespace

// The tiles are whole bands of vectors, or else the least that save a wave.
std::vector<Config> candidates_for(const Shape& shape, const Device& device) {
  std::vector<Config> all;
  for (int cluster_log2 = 0; cluster_log2 <= kMaxClusterLog2 && device.usable_sms(cluster_log2) > 0;
       ++cluster_log2) {
    int64_t before = 0;
    for (int vectors = 8; vectors <= kMostTileVectors; vectors += 8) {
      const int64_t waves = Tiles(shape, vectors).waves(device, cluster_log2);
      if (std::exchange(before, waves) <= waves && vectors % 16 != 0) continue;
      for (int stages = kMostStages; stages >= 2; --stages) {
        for (const bool ahead : {true, false}) {
          const Config config{vectors, 1 << cluster_log2, stages, ahead};
          if (plan_of(shape, device, config)) all.push_back(config);
        }
      }
    }
  }
  return all;
}

// The constants are microseconds, fitted to an H100.
double kernel_microseconds(const Shape& shape, const Device& device, const Plan& plan) {
  const auto real = [](int64_t value) { return static_cast<double>(value); };
  const Tiling& tiling = plan.tiling;
  const Tiles tiles(shape, tiling.tile_vectors.value);
  const int ranks = kInstances[plan.instance].ranks;
  const int cols = step_cols(shape.factor_type, ranks);
  const double down_steps = real(ceil_div<int64_t>(shape.m, cols << tiling.cluster_log2));
  const double up_steps = real(ceil_div<int64_t>(shape.widest, cols << tiling.cluster_log2));
  // How many mma a product takes, once its operands are split into terms.
  const int down_terms = shape.factor_type != DType::kFloat32    ? 1
                         : shape.vector_type == DType::kBFloat16 ? 2
                                                                 : 3;
  const int up_terms = shape.factor_type == DType::kBFloat16 ? 2 : 3;
  const double products = real(round_up<int64_t>(tiles.vectors, 16) * cols * ranks) *
                          (down_steps * down_terms + up_steps * up_terms);

  const double step = tiling.stages == 2 ? 0.59 : tiling.stages == 3 ? 0.48 : 0.456;
  const double adding_up =
      (tiling.cluster_log2 > 0 ? 0.71 * real(tiles.vectors * ranks) / 1024 : 0) +
      (tiling.loads_ahead ? 0 : 0.5);
  const double wave =
      (tiling.counts ? 3.3 : 2.3) + (down_steps + up_steps) * step + adding_up + 0.43e-6 * products;
  return 2.64 + 0.76 * floor_microseconds(shape, device) +
         real(tiles.waves(device, tiling.cluster_log2)) * wave;
}

}  // namespace lowrank::thin
