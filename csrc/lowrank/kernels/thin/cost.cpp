// The planner's choice among the configs.
#include <cmath>
#include <utility>

#include "lowrank/blocks/library_cost.h"
#include "lowrank/blocks/tuning.h"
#include "lowrank/kernels/thin/plan.h"

namespace lowrank::thin {
namespace {

// In microseconds, unless they are shares or say otherwise.
struct Costs {
  double launch;
  double floor;  // The share of the floor that nothing else hides.
  double wave;
  double wave_that_counts;  // With an index.
  double step_of_2_stages;
  double step_of_3_stages;
  double step_of_4_stages;
  double thousand_cluster_sums;
  double late_loads;  // Where A is asked for only after the sums.
  double multiply_add;
};

constexpr Tuning<Costs> kTunings[] = {{90,
                                       "H100",
                                       {.launch = 2.64,
                                        .floor = 0.76,
                                        .wave = 2.3,
                                        .wave_that_counts = 3.3,
                                        .step_of_2_stages = 0.59,
                                        .step_of_3_stages = 0.48,
                                        .step_of_4_stages = 0.456,
                                        .thousand_cluster_sums = 0.71,
                                        .late_loads = 0.5,
                                        .multiply_add = 4.3e-07}}};

// The tiles that a call is expected to have, if an index spreads the vectors evenly.
struct Tiles {
  int64_t count;
  int64_t vectors;

  Tiles(const Shape& shape, int tile_vectors) {
    const int64_t run = run_length(shape);
    const int64_t pairs = counts_index(shape) ? std::max<int64_t>(1, shape.groups()) : 1;
    const int64_t group = ceil_div(run, pairs);
    const int64_t per_group = ceil_div<int64_t>(group, tile_vectors);
    // By chance about half of the groups are larger, and one tile more may take another wave.
    const auto chance = static_cast<int64_t>(pairs > 1 ? std::sqrt(static_cast<double>(group)) : 0);
    const int64_t per_run =
        pairs * per_group +
        (pairs + 1) / 2 * (ceil_div<int64_t>(group + chance, tile_vectors) - per_group);
    count = ceil_div(shape.vectors, run) * per_run * std::max<int64_t>(1, shape.slices);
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
    for (int vectors = 8; vectors <= kMaxTileVectors; vectors += 8) {
      const int64_t waves = Tiles(shape, vectors).waves(device, cluster_log2);
      if (std::exchange(before, waves) <= waves && vectors % 16 != 0) continue;
      for (int stages = kMaxStages; stages >= 2; --stages) {
        const Config config{vectors, 1 << cluster_log2, stages};
        if (plan_of(shape, device, config)) all.push_back(config);
      }
    }
  }
  return all;
}

double kernel_microseconds(const Shape& shape, const Device& device, const Plan& plan) {
  const auto real = [](int64_t value) { return static_cast<double>(value); };
  const Costs& costs = tuned_for(device, kTunings);
  const Tiling& tiling = plan.tiling;
  const Tiles tiles(shape, tiling.tile_vectors.value);
  const int ranks = kInstances[plan.instance].ranks;
  const int cols = step_cols(shape.factor_type, ranks);
  const double down_steps = real(ceil_div<int64_t>(shape.m, cols << tiling.cluster_log2));
  const double up_steps = real(ceil_div<int64_t>(shape.widest, cols << tiling.cluster_log2));
  // How many mma a product takes, once its operands are split into limbs.
  const bool splits = shape.factor_type == DType::kFloat32 && shape.vector_type == DType::kFloat16;
  const int down_mmas = splits ? 3 : 1;
  const int up_mmas = splits ? 3 : 2;
  const double products = real(round_up<int64_t>(tiles.vectors, 16) * cols * ranks) *
                          (down_steps * down_mmas + up_steps * up_mmas);

  const double step = tiling.stages == 2   ? costs.step_of_2_stages
                      : tiling.stages == 3 ? costs.step_of_3_stages
                                           : costs.step_of_4_stages;
  const double adding_up =
      (tiling.cluster_log2 > 0 ? costs.thousand_cluster_sums * real(tiles.vectors * ranks) / 1024
                               : 0);
  const double wave = (tiling.counts ? costs.wave_that_counts : costs.wave) +
                      (down_steps + up_steps) * step + adding_up + costs.multiply_add * products;
  return costs.launch + costs.floor * floor_microseconds(shape, device) +
         real(tiles.waves(device, tiling.cluster_log2)) * wave;
}

}  // namespace lowrank::thin
