// The planner's choice among the configs.
#include <cmath>

#include "lowrank/core/library_cost.h"
#include "lowrank/kernels/wide/plan.h"

namespace lowrank::wide {
namespace {

double launch_microseconds(const Shape& shape, const Device& device, Phase phase,
                           const Tiling& tiling) {
  const int64_t blocks = int64_t{tiling.row_tiles()} * tiling.vector_tiles() << tiling.split_log2;
  const double waves = ceil_div<int64_t>(blocks, device.usable_sms(tiling.split_log2));
  const double steps = ceil_div(tiling.steps, 1 << tiling.split_log2);
  const double bytes = phase == kDown ? tiling.stage_bytes : (tiling.stage_bytes + tiling.factor_offset) / 2;
  return waves * (1 + steps * (0.1 + bytes / 60e3) + (tiling.split_log2 > 0 ? 0.3 + tiling.tile_rows * tiling.tile_vectors * 4 / 30e3 : 0) + 0.7 * steps / tiling.stages);
}

}  // namespace

// The tiles are the smallest that fill so many waves. Their stages fill an SM, or half of one.
std::vector<TileConfig> candidates_for(const Shape& shape, const Device& device, Phase phase) {
  std::vector<TileConfig> all;
  const int64_t least_tiles = ceil_div<int64_t>(shape.vectors, kMaxTileVectors);
  for (const int64_t tiles : {least_tiles, 2 * least_tiles, 4 * least_tiles}) {
    const auto vectors = static_cast<int>(round_up<int64_t>(ceil_div(shape.vectors, tiles), kOctet));
    if (tiles > least_tiles && vectors < kBand) break;
    for (int split_log2 = 0; split_log2 <= kMaxClusterLog2; ++split_log2) {
      const int64_t clusters = device.usable_sms(split_log2) >> split_log2;
      int last = 0;
      for (int64_t waves = 1; clusters > 0 && (waves <= 2 || last == 0); ++waves) {
        const int64_t row_tiles = waves * clusters / tiles;
        if (row_tiles == 0) continue;
        const int64_t rows = round_up<int64_t>(ceil_div(shape.rows(phase), row_tiles), 8);
        if (rows > kMostTileRows || rows == last) continue;
        last = static_cast<int>(rows);
        int sharing = 0;
        for (int stages = kMostStages; stages >= 1 && sharing < 2; --stages) {
          const TileConfig config{last, vectors, 1 << split_log2, stages};
          const std::optional<Tiling> tiling = tiling_of(shape, device, phase, config);
          if (!tiling || tiling->stages < stages || device.blocks_per_sm(tiling->shared_bytes) <= sharing) continue;
          sharing = device.blocks_per_sm(tiling->shared_bytes);
          all.push_back(config);
        }
      }
    }
  }
  return all;
}

Config default_config(const Shape& shape, const Device& device) {
  Config config;
  config.flags = 4;
  for (const Phase phase : {kDown, kUp}) {
    double least = INFINITY;
    for (const TileConfig& tile : candidates_for(shape, device, phase)) {
      const Tiling tiling = *tiling_of(shape, device, phase, tile);
      const double time = launch_microseconds(shape, device, phase, tiling) + (device.blocks_per_sm(tiling.shared_bytes) < 2 ? 1.5 : 0);
      if (time >= least) continue;
      least = time;
      config.tile[phase] = tile;
    }
  }
  return config;
}

double kernel_microseconds(const Shape& shape, const Device& device, const Plan& plan) {
  return launch_microseconds(shape, device, kDown, plan.tiling[kDown]) +
         launch_microseconds(shape, device, kUp, plan.tiling[kUp]);
}

}  // namespace lowrank::wide
