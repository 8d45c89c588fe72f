// The planner's choice among the configs.
#include <cmath>
#include <utility>

#include "lowrank/blocks/gemm_tiling.h"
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
  double step;
  double step_of_2_stages;  // What it adds that only one is on its way.
  double thousand_cluster_sums;
  double down_multiply_add;
  double up_multiply_add;
  double strip;            // For each chunk of a row of A.
  double unaligned_strip;  // For each 16 ranks more.
  double result_megabyte;  // Of one block, with `add`.
};

constexpr Tuning<Costs> kTunings[] = {{90,
                                       "H200",
                                       {.launch = 1.55,
                                        .floor = 0.485,
                                        .wave = 3.16,
                                        .wave_that_counts = 4.87,
                                        .step = 0.48,
                                        .step_of_2_stages = 0.22,
                                        .thousand_cluster_sums = 0.48,
                                        .down_multiply_add = 7.4e-07,
                                        .up_multiply_add = 4.3e-07,
                                        .strip = 0.107,
                                        .unaligned_strip = 0.38,
                                        .result_megabyte = 15.1}}};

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
  const double steps = real(ceil_div<int64_t>(shape.m, cols << tiling.cluster_log2));
  const double strips = real(ceil_div<int64_t>(shape.widest, kStripRows << tiling.row_warps_log2));
  const double rows = real(shape.widest >> tiling.cluster_log2);
  // Operands that are split into limbs take three mma for a product.
  const bool splits = shape.factor_type == DType::kFloat32 && shape.vector_type == DType::kFloat16;
  const double products = real(round_up<int64_t>(tiles.vectors, kBand) * ranks);

  const double down = steps * (costs.step + (tiling.stages == 2 ? costs.step_of_2_stages : 0) +
                               costs.down_multiply_add * products * cols * (splits ? 3 : 1));
  const double adding_up = tiling.cluster_log2 > 0
                               ? costs.thousand_cluster_sums * real(tiles.vectors * ranks) / 1024
                               : 0;
  const double strip =
      ranks * (costs.strip * size_of(shape.factor_type) / kChunkBytes +
               (shape.factor[kUp].has_aligned_rows() ? 0 : costs.unaligned_strip / 16));
  const double up =
      strips * strip + rows * slowest_of({costs.up_multiply_add * products * (splits ? 3 : 2),
                                          costs.result_megabyte * 2e-6 * real(tiles.vectors) *
                                              (shape.has_add ? 2 : 1)});
  const double wave = (tiling.counts ? costs.wave_that_counts : costs.wave) + down + adding_up + up;
  return costs.launch + costs.floor * floor_microseconds(shape, device) +
         real(tiles.waves(device, tiling.cluster_log2)) * wave;
}

}  // namespace lowrank::thin
