// The planner's rules, whose thresholds were measured on an H100. They aim at one wave of blocks,
// two to an SM.
#include <cmath>

#include "lowrank/blocks/library_cost.h"
#include "lowrank/blocks/tuning.h"
#include "lowrank/kernels/many_rows/plan.h"

namespace lowrank::many_rows {
namespace {

constexpr int kShortWindow = 1024;
constexpr int kLongWindow = 4096;

// In microseconds, unless they are shares or say otherwise.
struct Costs {
  double staged_launches;
  double staged_floor;  // The share of the floor.
  double wave;
  double pass_of_2_stages;
  double pass_of_more_stages;
  double finish;           // This is for a tile of 64 x 64.
  double step_of_vectors;  // For each 64.
  double step_of_rows;     // Likewise.
  double direct_launches;
  double direct_indexed_launches;
  double direct_floor;  // The share of the floor, what an index adds, and what each 16 ranks add.
  double indexed_floor;
  double bfloat16_ranks;
  double split_ranks;
  double no_early_launch;
  double unaligned;  // What B or x adds in any other layout than aligned rows, and these two more:
  double unaligned_columns;  // for each 4096 of them,
  double unaligned_x;        // and the share of the time to move x, for each 16 ranks.
  double unaligned_y;        // Likewise a share.
  double unaligned_a;        // For each 16 ranks.
  double gathered_megabyte;  // Of T's parts, by one block.
  double sum_launch;
  double searched_vector;       // One block takes all that it finds of its pair.
  double direct_large_rank;     // How many times as long its up kernel makes it.
  double gigabytes_per_second;  // The memory that those shares are for.
};

constexpr Tuning<Costs> kTunings[] = {{90,
                                       "H100",
                                       {.staged_launches = 3.3,
                                        .staged_floor = 1.1,
                                        .wave = 1.93,
                                        .pass_of_2_stages = 0.32,
                                        .pass_of_more_stages = 0.17,
                                        .finish = 0.92,
                                        .step_of_vectors = 0.195,
                                        .step_of_rows = 0.085,
                                        .direct_launches = 5.6,
                                        .direct_indexed_launches = 7,
                                        .direct_floor = 1.15,
                                        .indexed_floor = 0.25,
                                        .bfloat16_ranks = 0.25,
                                        .split_ranks = 0.4,
                                        .no_early_launch = 1.4,
                                        .unaligned = 0.6,
                                        .unaligned_columns = 0.87,
                                        .unaligned_x = 1.5,
                                        .unaligned_y = 1.5,
                                        .unaligned_a = 0.33,
                                        .gathered_megabyte = 20,
                                        .sum_launch = 2.3,
                                        .searched_vector = 0.06,
                                        .direct_large_rank = 2,
                                        .gigabytes_per_second = 3352}}};

// A sort takes 2 us for a short window and 8 for a long one, and gives fuller tiles in return.
void choose_grouping(const Shape& shape, Config& config) {
  config.grouping = grouping_without_sort(shape);
  // Then a search finds about one tile's worth for each pair. But a sorted index gives a whole
  // window to one block, which takes its tiles in turn, and at a large rank each takes long.
  const bool has_full_tiles =
      shape.k <= kMaxSmallRank &&
      shape.pairs <= (shape.vectors <= kShortWindow || shape.k <= kBand ? 8 : 4);
  if (config.grouping == Grouping::kSearch && shape.vectors > kSearchWindow && !has_full_tiles) {
    config.grouping = Grouping::kSorted;
  }
  config.sort_window =
      shape.vectors > kShortWindow && shape.pairs > 32 ? kLongWindow : kShortWindow;
}

// The vectors that can share a tile, if an index spreads them evenly.
int64_t group_size(const Shape& shape, const Config& config) {
  if (config.grouping == Grouping::kRuns) return shape.indexed ? shape.index_repeat : shape.vectors;
  const int window = config.grouping == Grouping::kSearch ? kSearchWindow : config.sort_window;
  return ceil_div(std::min<int64_t>(window, shape.vectors), std::max<int64_t>(1, shape.groups()));
}

// A search or a sort finds groups of uneven sizes, so that on average half a tile is left over.
int64_t vector_tiles(const Shape& shape, const Config& config, int tile_vectors) {
  const int64_t group = group_size(shape, config);
  const int64_t groups = ceil_div(shape.vectors, group);
  if (config.grouping == Grouping::kRuns) return groups * ceil_div<int64_t>(group, tile_vectors);
  return std::max(groups, shape.vectors / tile_vectors + groups / 2);
}

bool allows_cluster(const Shape& shape, const Device& device, const Config& config,
                    const GemmConfig& gemm) {
  return device.usable_sms(floor_log2(gemm.cluster)) > 0 &&
         make_vector_tiling(shape, config.grouping, gemm.tile_vectors, config.sort_window)
             .allows_clusters();
}

// A group that is found by its index varies in size, and a second tile for the rest costs as much
// as the first.
int down_tile_vectors(const Shape& shape, const Config& config, bool staged) {
  const int64_t group = group_size(shape, config);
  if (config.grouping == Grouping::kRuns) {
    return shape.vectors >= 768 && group > 48 && (staged || shape.k <= kBand) ? 64 : 32;
  }
  // The up kernel shares a sort's tiles, and loads a large A again for each.
  const bool is_tall = config.grouping == Grouping::kSearch || shape.k > kBand;
  return power_of_2_within(3 * group - 1, 32, is_tall && !staged ? kMaxTileVectors : 64);
}

GemmConfig down_config(const Shape& shape, const Device& device, const Config& config) {
  const bool many = shape.vectors >= 768;
  // The direct mainloop reads x again for every 16 ranks, which L1 hides up to 32.
  const bool staged = shape.k > kMaxSmallRank / 2 && shape.vectors >= 2048 && device.has_wgmma() &&
                      has_step(Step::kStagedDown, shape);
  const int most_rows = staged ? kWgmmaRows : many || shape.k > kMaxSmallRank ? 2 * kBand : kBand;
  GemmConfig gemm{.tile_rows = static_cast<int>(
                      std::clamp<int64_t>(round_up<int64_t>(shape.k, 8), 8, most_rows)),
                  .tile_vectors = down_tile_vectors(shape, config, staged),
                  .stages = staged ? 3 : 0};
  const int64_t tiles = vector_tiles(shape, config, gemm.tile_vectors) *
                        std::max<int64_t>(1, ceil_div<int64_t>(shape.total_rank, gemm.tile_rows));
  // A large rank makes each block's share of B costly enough to be worth a second wave.
  const int64_t blocks =
      (!staged && shape.k > kMaxSmallRank / 2 && !many ? 3 : 2) * int64_t{device.sms};
  gemm.split_k =
      power_of_2_within(std::min(blocks / tiles, shape.m / 256), 1, shape.m >= 16384 ? 32 : 16);
  // Every block of the up kernel adds up the parts of T, unless a cluster has.
  gemm.cluster = gemm.split_k * shape.k >= 256 ? std::min(gemm.split_k, 8) : 1;
  if (!allows_cluster(shape, device, config, gemm)) gemm.cluster = 1;
  return gemm;
}

// The tile whose waves take the least time.
GemmConfig small_rank_up_config(const Shape& shape, const Device& device, const Config& config) {
  // What a block could store, in vectors of a sweep, while it gathers T and while it loads a sweep.
  constexpr int kGatherCost = 96;
  const int64_t sweep_cost = 8 + shape.k;
  const int64_t group = group_size(shape, config);
  // A result that is larger than L2 is quickest if the blocks that run together write whole rows.
  const bool is_large = config.grouping == Grouping::kRuns && shape.k <= kBand &&
                        shape.n * shape.vectors >= int64_t{32} << 20;
  GemmConfig best;
  int64_t least = INT64_MAX;
  for (int vectors = kBand; vectors <= kMaxTileVectors; vectors *= 2) {
    if (config.grouping == Grouping::kSorted && vectors != config.gemm[kDown].tile_vectors)
      continue;
    // A block that has searched takes all tiles of its pair in turn.
    if (config.grouping == Grouping::kSearch &&
        vectors < std::min<int64_t>(3 * group / 2, kMaxTileVectors))
      continue;
    for (int sweeps = 1; sweeps <= (is_large ? 1 : 8); sweeps *= 2) {
      const int64_t blocks = ceil_div<int64_t>(shape.n, int64_t{sweeps} * kSweepRows) *
                             vector_tiles(shape, config, vectors);
      const int64_t cost =
          ceil_div<int64_t>(blocks,
                            up_blocks_per_sm(shape.factor_type, shape.k) * int64_t{device.sms}) *
          (kGatherCost + sweeps * (sweep_cost + std::min<int64_t>(vectors, group)));
      if (cost >= least) continue;
      least = cost;
      best = {sweeps * kSweepRows, vectors};
    }
  }
  return best;
}

// The time of one launch, beyond its bytes. Two blocks on an SM hide each other's waits, but share
// its instructions.
double staged_microseconds(const Shape& shape, const Device& device, const Config& config,
                           Phase phase, const GemmTiling& tiling) {
  const int64_t blocks =
      ceil_div<int64_t>(phase == kDown ? shape.total_rank : shape.n, tiling.tile_rows) *
          vector_tiles(shape, config, tiling.tile_vectors)
      << tiling.split_k_log2;
  const int64_t per_sm = ceil_div<int64_t>(blocks, device.usable_sms(tiling.cluster_log2));
  const int64_t waves =
      ceil_div<int64_t>(per_sm, std::clamp(device.blocks_per_sm(tiling.shared_bytes), 1, 2));
  const Costs& costs = tuned_for(device, kTunings);
  const double steps = ceil_div(tiling.split_cols * 2, kStageRowBytes);
  const double passes = steps * ceil_div(tiling.tile_rows, kWgmmaRows);
  const double height = tiling.tile_rows / 64.0;
  const double width = tiling.tile_vectors / 64.0;
  const double waiting =
      costs.wave +
      (tiling.stages == 2 ? costs.pass_of_2_stages : costs.pass_of_more_stages) * passes +
      costs.finish * height * width / (1 << tiling.cluster_log2);
  return static_cast<double>(waves) * waiting +
         static_cast<double>(per_sm) * steps *
             (costs.step_of_vectors * width + costs.step_of_rows * height);
}

bool stages_large_rank(const Shape& shape, const Device& device) {
  return shape.k > kMaxSmallRank && device.has_wgmma() && has_step(Step::kStagedDown, shape) &&
         (shape.is_down_only() || has_step(Step::kStagedUp, shape));
}

// Calls visit(config, tiling) for each staged config that fits the device, and whose splits a
// cluster adds up. Those with more stages come first.
void for_each_staged_config(int64_t cols, int tile_vectors, Rows staged, const Device& device,
                            auto visit) {
  const WarpShape warp{kBand, std::max(tile_vectors, kWgmmaVectors)};
  for (int stages = 4; stages >= 2; --stages) {
    for (int split = 1; split <= 1 << kMaxClusterLog2; split *= 2) {
      for (int height = kBand; height <= kMaxStagedRows; height += 8) {
        const GemmConfig config{height, tile_vectors, split, split, kBand, stages};
        if (const auto tiling = make_gemm_tiling(config, warp, staged, cols, device))
          visit(config, *tiling);
      }
    }
  }
}

void choose_staged(const Shape& shape, const Device& device, Config& config) {
  const int most =
      power_of_2_within(2 * group_size(shape, config) - 1, kWgmmaVectors, kMaxTileVectors);
  // Smaller tiles read the factor again, but give more blocks something to do.
  const int least = config.grouping == Grouping::kRuns ? kWgmmaVectors : most;
  std::array<GemmConfig, 2> both;
  for (const Phase phase : {kDown, kUp}) {
    if (phase == kUp && shape.is_down_only()) {
      both[kUp] = {kBand, both[kDown].tile_vectors};
      break;
    }
    const Rows rows = phase == kUp ? Rows::kShifted : Rows::kAligned;
    double best = INFINITY;
    const auto weigh = [&](const GemmConfig& gemm, const GemmTiling& tiling) {
      const double time = staged_microseconds(shape, device, config, phase, tiling);
      // A fourth stage only keeps the other launch's blocks out.
      if (time >= best || gemm.stages > 3 ||
          (gemm.cluster > 1 && !allows_cluster(shape, device, config, gemm)))
        return;
      both[phase] = gemm;
      best = time;
    };
    for (int vectors = most; vectors >= least; vectors /= 2) {
      for_each_staged_config(shape.cols(phase), vectors, rows, device, weigh);
    }
  }
  config.gemm = both;
}

// What the direct kernels take longer for operands that are not aligned rows.
double layout_microseconds(const Shape& shape, const Device& device, double rank_steps) {
  const Costs& costs = tuned_for(device, kTunings);
  const auto moving = [&](int64_t rows) {
    return device.microseconds_to_move(2 * static_cast<double>(rows * shape.vectors));
  };
  const double steps = std::ceil(rank_steps);
  double time = shape.aligned_result ? 0 : costs.unaligned_y * moving(shape.n);
  if (!shape.factor[kUp].has_aligned_rows()) time += costs.unaligned_a * steps;
  if (!shape.x.has_aligned_rows()) time += costs.unaligned_x * steps * moving(shape.m);
  if (!shape.x.has_aligned_rows() || !shape.factor[kDown].has_aligned_rows())
    time += costs.unaligned + costs.unaligned_columns * static_cast<double>(shape.m) / 4096;
  return time;
}

}  // namespace

int64_t gathered_bytes(const Shape& shape, const Config& config, const Plan& plan) {
  const int64_t vectors =
      std::min<int64_t>(group_size(shape, config), plan.tiling[kUp].tile_vectors);
  return plan.tiling[kDown].partials() * shape.k * vectors * int64_t{sizeof(float)};
}

Config default_config(const Shape& shape, const Device& device) {
  Config config;
  choose_grouping(shape, config);
  if (stages_large_rank(shape, device)) {
    choose_staged(shape, device, config);
    return config;
  }
  config.gemm[kDown] = down_config(shape, device, config);
  const int vectors = config.gemm[kDown].tile_vectors;
  // A block's eight warps take 16 rows and 32 vectors each.
  const GemmConfig large_rank{vectors > 64 ? 2 * kBand : 4 * kBand, vectors};
  config.gemm[kUp] = shape.k <= kMaxSmallRank && !shape.is_down_only()
                         ? small_rank_up_config(shape, device, config)
                         : large_rank;
  return config;
}

double kernel_microseconds(const Shape& shape, const Device& device, const Config& config) {
  const Costs& costs = tuned_for(device, kTunings);
  const double floor = floor_microseconds(shape, device);
  const std::optional<Plan> plan = plan_of(shape, device, config);
  if (plan && stages_large_rank(shape, device)) {
    return costs.staged_launches + costs.staged_floor * floor +
           staged_microseconds(shape, device, config, kDown, plan->tiling[kDown]) +
           (shape.is_down_only()
                ? 0
                : staged_microseconds(shape, device, config, kUp, plan->tiling[kUp]));
  }
  // The direct mainloop reads x again for every 16 ranks, and splits what is not bfloat16 each
  // time.
  const double steps = std::min(static_cast<double>(shape.k) / kBand, 4.0);
  const double per_step =
      shape.factor_type == DType::kBFloat16 ? costs.bfloat16_ranks : costs.split_ranks;
  // A block of the up kernel waits a microsecond for each sweep of a pair's A.
  const double sweeps =
      static_cast<double>(shape.groups() * shape.n) / (kSweepRows * 2 * device.sms);
  // A second launch that only saves T overlaps nothing, and costs about as much as an index.
  const bool is_like_indexed = shape.indexed || shape.is_down_only();
  // What it takes beyond the floor is instructions and waits, which a faster memory does not save.
  const double beyond =
      (costs.direct_floor - 1 + (is_like_indexed ? costs.indexed_floor : 0) + per_step * steps) *
      std::max(1.0, device.gigabytes_per_second / costs.gigabytes_per_second);
  const int64_t searched = config.grouping == Grouping::kSearch ? group_size(shape, config) : 0;
  const double gathering = !plan                  ? 0
                           : plan->has_sum_launch ? costs.sum_launch
                           : shape.k <= kMaxSmallRank
                               ? costs.gathered_megabyte * 1e-6 *
                                     static_cast<double>(gathered_bytes(shape, config, *plan))
                               : 0;
  const double time = (is_like_indexed ? costs.direct_indexed_launches : costs.direct_launches) +
                      sweeps + costs.searched_vector * static_cast<double>(searched) +
                      (1 + beyond) * floor + layout_microseconds(shape, device, steps) + gathering +
                      (device.has_dependent_launch() ? 0 : costs.no_early_launch);
  return shape.k > kMaxSmallRank && !shape.is_down_only() ? costs.direct_large_rank * time : time;
}

}  // namespace lowrank::many_rows
