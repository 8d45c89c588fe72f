// The planner's choice among the configs.
#include <cmath>

#include "lowrank/blocks/tuning.h"
#include "lowrank/kernels/wide/plan.h"

namespace lowrank::wide {
namespace {

// In microseconds, for one block.
struct Rates {
  double step;
  double factor_megabyte;
  double vectors_megabyte;
  double wgmma;  // This is for 64 rows and a panel of 128 vectors.
  double exchanged_sum;
};

// In microseconds, unless they are shares.
struct Costs {
  // By phase. The up launch asks for its first stages while B has all of the bandwidth.
  std::array<Rates, 2> rates;
  double launches;
  double first_launch;
  double no_overlap;
  double blocks;  // The share of the blocks' own time.
  // The shares of the time to move each operand. Y and `add` go in short runs, so theirs are the
  // dearest.
  double b, a, x, y, add;
};

constexpr Tuning<Costs> kTunings[] = {
    {90,
     "H100",
     {.rates = {Rates{0.038, 7.9, 4.2, 0.097, 142e-6}, Rates{0.052, 15.4, 0, 0.159, 139e-6}},
      .launches = 4.3,
      .first_launch = 3,
      .no_overlap = 0.46,
      .blocks = 1.08,
      .b = 0.67,
      .a = 0.35,
      .x = 0.4,
      .y = 1.4,
      .add = 4}}};

// What one launch costs, and takes of an SM.
struct Launch {
  double microseconds;
  int shared_bytes;
  int registers;  // It counts one lane of the scheduler that has the most warps.

  Launch(const Shape& shape, const Device& device, Phase phase, const TmaTiling& tiling)
      : shared_bytes(requested_bytes(device, phase, tiling)) {
    const TmaLoop& loop = kInstances[find_instance(shape, phase, tiling.tile_vectors)];
    const Rates& rates = tuned_for(device, kTunings).rates[phase];
    const int groups = tiling.threads / kWgmmaThreads;
    const double wgmmas = groups * loop.vectors * loop.step_cols() / (128.0 * loop.panel_cols());
    const double step = rates.step + rates.wgmma * wgmmas +
                        rates.factor_megabyte * 1e-6 * (tiling.stage_bytes - tiling.matrix_offset) +
                        rates.vectors_megabyte * 1e-6 * tiling.matrix_offset;
    const int exchanged = tiling.split_log2 > 0 ? tiling.tile_rows * tiling.tile_vectors : 0;
    microseconds = static_cast<double>(tiling.waves(device)) *
                   (tiling.block_steps() * step + rates.exchanged_sum * exchanged);
    registers = (groups + 1) * (loop.vectors > 64 ? 128 : 96);
  }
};

// The up launch loads A early only if an SM has room for a block of each.
double both_microseconds(const Device& device, const Launch& down, const Launch& up) {
  constexpr int kSchedulerRegisters = 512;
  const bool overlap = device.blocks_per_sm((down.shared_bytes + up.shared_bytes) / 2) >= 2 &&
                       down.registers + up.registers <= kSchedulerRegisters;
  return down.microseconds + up.microseconds +
         (overlap ? 0 : tuned_for(device, kTunings).no_overlap);
}

}  // namespace

// A tile's stages fill an SM, or half of one.
std::vector<TmaConfig> candidates_for(const Shape& shape, const Device& device, Phase phase) {
  std::vector<TmaConfig> all;
  const ProductSizes sizes{shape.rows(phase), shape.cols(phase), shape.vectors};
  const auto least_tiles = ceil_div<int64_t>(shape.vectors, kMaxTileVectors);
  for (const int64_t tiles : {least_tiles, 2 * least_tiles, 4 * least_tiles}) {
    const auto vectors =
        static_cast<int>(round_up<int64_t>(ceil_div(shape.vectors, tiles), kOctet));
    if (tiles > least_tiles && vectors < kBand) break;
    for (TmaConfig config : wave_filling_tiles(sizes, vectors, device)) {
      int sharing = 0;
      for (config.stages = kMaxTmaStages; config.stages >= 1 && sharing < 2; --config.stages) {
        const std::optional<TmaTiling> tiling = tiling_of(shape, device, phase, config);
        if (!tiling) continue;
        config.stages = tiling->stages;
        const int blocks = device.blocks_per_sm(tiling->shared_bytes);
        // One stage is enough only for one step.
        if (blocks > sharing && config.stages >= std::min(2, tiling->block_steps()))
          all.push_back(config);
        sharing = blocks;
      }
    }
  }
  return all;
}

Config default_config(const Shape& shape, const Device& device) {
  std::array<std::vector<std::pair<TmaConfig, Launch>>, 2> all;
  for (const Phase phase : phases_of(shape)) {
    for (const TmaConfig& tile : candidates_for(shape, device, phase)) {
      if (const auto tiling = tiling_of(shape, device, phase, tile))
        all[phase].emplace_back(tile, Launch(shape, device, phase, *tiling));
    }
  }
  Config best;
  if (shape.is_down_only() && !all[kDown].empty()) {
    best.tile[kDown] = std::ranges::min(all[kDown], {}, [](const auto& one) {
                         return one.second.microseconds;
                       }).first;
  }
  double least = INFINITY;
  for (const auto& [down_tile, down] : all[kDown]) {
    for (const auto& [up_tile, up] : all[kUp]) {
      const double time = both_microseconds(device, down, up);
      if (time >= least) continue;
      least = time;
      best = {{down_tile, up_tile}};
    }
  }
  return best;
}

double kernel_microseconds(const Shape& shape, const Device& device, const Plan& plan) {
  const auto at_peak = [&](int64_t rows, int64_t cols) {
    return device.microseconds_to_move(2 * static_cast<double>(rows * cols));
  };
  const Costs& costs = tuned_for(device, kTunings);
  const double moving =
      costs.b * at_peak(shape.k, shape.m) + costs.a * at_peak(shape.n, shape.k) +
      costs.x * at_peak(shape.m, shape.vectors) +
      (costs.y + (shape.has_add ? costs.add : 0)) * at_peak(shape.n, shape.vectors);
  const Launch down(shape, device, kDown, plan.tiling[kDown]);
  if (shape.is_down_only()) return costs.first_launch + moving + costs.blocks * down.microseconds;
  return costs.launches + moving +
         costs.blocks *
             both_microseconds(device, down, Launch(shape, device, kUp, plan.tiling[kUp]));
}

}  // namespace lowrank::wide
