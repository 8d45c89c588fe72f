// The planner's rules, whose thresholds were measured on an H100.
#include <cmath>

#include "lowrank/blocks/down_params.h"
#include "lowrank/blocks/library_cost.h"
#include "lowrank/blocks/tuning.h"
#include "lowrank/kernels/layer/plan.h"

namespace lowrank::layer {
namespace {

// In microseconds, unless they are shares or say otherwise.
struct Costs {
  double wave;
  double step;
  double refill;           // The time to fill all stages again.
  double megabyte_ahead;   // The time that B waits behind a megabyte of W.
  double heavy_ahead;      // How many times that for a heavy adapter.
  double tall_tile;        // Its second group of warps is not the adapter's.
  double largest_cluster;  // Those of the first launch are in its way.
  double adapter;          // The share of the adapter's time.
  double adapter_item;
  double second_call;  // What a call for the adapter adds to the base layer's.
  double code_step;    // For a 4-bit W: a step of 64 rows, and what each 64 vectors add to that.
  double code_vectors;
  double mma_step;  // With up to 8 vectors: a step, and what each 64 rows add to that.
  double mma_rows;
  double code_copy;  // The time to dequantize W, as a multiple of that of the bytes.
  // For a dense W, the shares that make up the whole time: of the time to move W, the factors, and
  // W once more, and of the time that depends on the tiles.
  double weight, factors, reread, tiles;
  double hidden_adapter;  // So much of the adapter's time hides, within this share of W's.
  double hiding_weight;
};

constexpr Tuning<Costs> kTunings[] = {{90,
                                       "H100",
                                       {.wave = 3,
                                        .step = 0.038,
                                        .refill = 0.3,
                                        .megabyte_ahead = 0.23,
                                        .heavy_ahead = 1.5,
                                        .tall_tile = 0.4,
                                        .largest_cluster = 0.7,
                                        .adapter = 1.9,
                                        .adapter_item = 0.06,
                                        .second_call = 4,
                                        .code_step = 0.42,
                                        .code_vectors = 0.38,
                                        .mma_step = 0.2,
                                        .mma_rows = 0.3,
                                        .code_copy = 1.6,
                                        .weight = 0.97,
                                        .factors = 0.67,
                                        .reread = 0.43,
                                        .tiles = 0.81,
                                        .hidden_adapter = 1.2,
                                        .hiding_weight = 0.25}}};

// With few vectors, x is cheap to read again, and so a block has few rows and all of their columns.
GemmConfig direct_config(const Shape& shape, const Device& device, int vectors) {
  constexpr int64_t kShortRow = 2048;
  const int64_t bands = ceil_div<int64_t>(shape.n, kBand);
  const int64_t slots = 2 * int64_t{device.sms};
  // A second wave of tiles with short rows would mostly wait for its first loads.
  const bool is_tall = bands > 2 * slots;
  const bool has_short_rows = bands > slots ? shape.m <= 2 * kShortRow : shape.m <= kShortRow;
  if (vectors == kOctet && bands > device.sms && has_short_rows)
    return {is_tall ? 4 * kBand : 2 * kBand, vectors, 1, 1, 2 * kBand};
  // Only long rows are worth splitting until every slot has a block.
  const int64_t blocks = shape.m > 4 * kShortRow ? slots : slots * 3 / 4;
  const int64_t wanted = std::min(blocks / bands, shape.m / 1024);
  int split = power_of_2_within(wanted, 1, 8);
  while (device.usable_sms(floor_log2(split)) == 0) split /= 2;
  return {kBand, vectors, split, split};
}

// One block has an SM to itself, and builds its table once.
GemmConfig quantized_direct_config(const Shape& shape, const Device& device, int vectors,
                                   int most_rows) {
  const int64_t blocks =
      std::max<int64_t>(1, device.sms / ceil_div<int64_t>(shape.vectors, vectors));
  const int64_t waves = ceil_div(shape.n, blocks * most_rows);
  const auto rows = static_cast<int>(round_up<int64_t>(ceil_div(shape.n, waves * blocks), 8));
  return {rows, vectors, 1, 1, 2 * kBand};
}

double weight_bytes(const Shape& shape) {
  return static_cast<double>(shape.n * weight_row_bytes(shape, shape.m));
}

// The bytes of the factors in use, as a share of W's. A 4-bit W hides about as much as a dense one
// of twice its bytes.
double factor_share(const Shape& shape) {
  const int64_t columns = shape.n * (shape.sums_slices ? shape.slices : 1) +
                          shape.m * std::max<int64_t>(1, shape.slices);
  return static_cast<double>(shape.groups() * expected_rank(shape) * columns *
                             size_of(shape.factor_type)) /
         (weight_bytes(shape) * (shape.is_quantized() ? 2 : 1));
}

// With a larger share, it is T and not W that a block waits for.
constexpr double kHeavyShare = 0.025;

// About an eighth of each row is prefetched. A small W leaves DRAM idle anyway, and more would only
// delay B.
int prefetch_bytes(const Shape& shape) {
  const double megabytes = weight_bytes(shape) / 1e6;
  const int most = shape.n <= 3500 ? 2048 : megabytes < 50 ? 512 : 1024;
  const bool is_heavy = shape.is_quantized()
                            ? shape.vectors > kOctet
                            : expected_rank(shape) > kBand && factor_share(shape) > kHeavyShare;
  return megabytes < 16 || is_heavy ? 0 : power_of_2_within(shape.m / 2, 256, most);
}

// From when a block has T. A warp takes four items at a time, and each round waits for L2.
double adapter_microseconds(const Shape& shape, const Device& device, const Plan& plan) {
  const AdapterTiling& adapter = plan.adapter;
  const int64_t pairs = std::clamp<int64_t>(shape.groups(), 1, adapter.tile_vectors);
  const int64_t groups = pairs * ceil_div<int64_t>(adapter.tile_vectors, kOctet * pairs);
  const auto runs = ceil_div<int64_t>(groups, adapter.run_groups);
  const auto units = ceil_div<int64_t>(adapter.bands * runs, adapter.threads / kWarpSize);
  const int64_t items =
      units << (ceil_log2(ceil_div<int64_t>(expected_rank(shape), kBand)) + adapter.summed_log2);
  // Two blocks of the direct kernel for a dense W share an SM.
  const int64_t waves = plan.is_staged()
                            ? plan.staged.waves(device)
                            : ceil_div(shape.n, (shape.is_quantized() ? 1 : 2) *
                                                    int64_t{device.sms} * plan.direct.share_rows);
  return static_cast<double>(shape.k > 0 ? waves : 0) *
         (static_cast<double>(ceil_div<int64_t>(items, 4) - 1) +
          tuned_for(device, kTunings).adapter_item *
              static_cast<double>((items + 2 * units) * adapter.run_groups));
}

// Only what depends on the tiles.
double staged_microseconds(const Shape& shape, const Device& device, const Plan& plan) {
  const TmaTiling& tiling = plan.staged;
  const Costs& costs = tuned_for(device, kTunings);
  const double steps = tiling.block_steps();
  const int vectors = kInstances[plan.base_instance].warp.vectors;
  const int groups = ceil_div(tiling.tile_rows, kWgmmaRows);
  // The codes come quicker than they are used, given one stage more than are in use.
  const int enough = groups > 1 && vectors > kOctet ? 2 : 3;
  const double refills =
      shape.is_quantized() && tiling.stages >= enough ? 0 : steps / tiling.stages - 1;
  const double step =
      !shape.is_quantized() ? costs.step
      : vectors == kOctet
          ? costs.mma_step + costs.mma_rows * tiling.tile_rows / kWgmmaRows
          : (costs.code_step + costs.code_vectors * vectors / kTileVectors) * groups;
  // B waits behind all of W that has been asked for.
  const double megabytes_ahead =
      1e-6 * tiling.stages * (tiling.stage_bytes - tiling.matrix_offset) *
      static_cast<double>(std::min<int64_t>(tiling.blocks(), device.sms));
  return static_cast<double>(tiling.waves(device)) *
             (costs.wave + step * steps + costs.refill * refills) +
         costs.megabyte_ahead * megabytes_ahead *
             (factor_share(shape) > 2 * kHeavyShare ? costs.heavy_ahead : 1) +
         (groups > 1 && !shape.is_quantized() ? costs.tall_tile : 0) +
         (tiling.split_log2 == kMaxClusterLog2 ? costs.largest_cluster : 0) +
         costs.adapter * adapter_microseconds(shape, device, plan);
}

std::optional<TmaConfig> staged_config(const Shape& shape, const Device& device, Config config) {
  std::optional<TmaConfig> best;
  double least = INFINITY;
  for (const TmaConfig& tile : staged_candidates(shape, device)) {
    config.staged = tile;
    const std::optional<Plan> plan = plan_of(shape, device, config);
    const double time = plan ? staged_microseconds(shape, device, *plan) : least;
    if (time >= least) continue;
    least = time;
    best = tile;
  }
  return best;
}

// Several tiles of vectors read W again, or dequantize it again. cuBLAS does neither, but needs a
// call for the adapter, and a dense copy of a 4-bit W.
bool tiles_beat_cublas(const Shape& shape, const Device& device, const Plan& plan) {
  constexpr double kMaxRereadBytes = 40e6;  // A larger W would not stay in L2.
  if (!plan.is_staged()) return false;
  if (!shape.is_quantized()) {
    return shape.vectors <= 2 * int64_t{kTileVectors} && plan.staged.waves(device) == 1 &&
           weight_bytes(shape) <= kMaxRereadBytes;
  }
  const Costs& costs = tuned_for(device, kTunings);
  const auto elements = static_cast<double>(shape.n * shape.m);
  const double copy = costs.code_copy * device.microseconds_to_move(2.5 * elements);
  return staged_microseconds(shape, device, plan) <
         costs.wave + copy + cublas_base_microseconds(shape, device) + costs.second_call;
}

}  // namespace

// It has to be done long before W is, so it spreads over the GPU, but leaves room for W's blocks.
GemmConfig down_config(const Shape& shape, const Device& device, bool in_one_part) {
  // A block that has searched the index takes all tiles of its pair in turn.
  const bool searches = grouping_without_sort(shape) == Grouping::kSearch;
  const int64_t run = searches        ? std::min<int64_t>(shape.vectors, kSearchWindow)
                      : shape.indexed ? shape.index_repeat
                                      : shape.vectors;
  const int64_t group = searches ? run / std::max<int64_t>(1, shape.groups()) : 0;
  GemmConfig config{kBand, power_of_2_within(5 * group / 2, kDownWarp.vectors, kTileVectors)};
  const auto tiles = [&] {
    return ceil_div(shape.vectors, run) *
           (searches ? shape.groups() : ceil_div<int64_t>(run, config.tile_vectors)) *
           std::max<int64_t>(1, shape.slices) *
           std::max<int64_t>(1, ceil_div<int64_t>(expected_rank(shape), config.tile_rows));
  };
  // A larger tile has more of the block's warps side by side, and fewer along its columns.
  const auto grow = [&] {
    if (config.tile_rows * config.tile_vectors >= kGemmWarps * kDownWarp.rows * kDownWarp.vectors)
      return false;
    const bool has_more_vectors = !searches && run > config.tile_vectors;
    const bool has_more_ranks = expected_rank(shape) > config.tile_rows;
    const bool widens =
        has_more_vectors && (config.tile_vectors <= config.tile_rows || !has_more_ranks);
    if (widens || has_more_ranks) (widens ? config.tile_vectors : config.tile_rows) *= 2;
    return widens || has_more_ranks;
  };
  while (2 * tiles() > device.sms && grow()) {
  }
  const int64_t least_cols = tiles() == 1 ? 128 : 256;
  int split = power_of_2_within(std::min(device.sms / tiles(), shape.m / least_cols), 1,
                                shape.m >= 8192 && !in_one_part ? 16 : 8);
  // Large clusters that nearly fill the GPU put two blocks on some SMs, where W's block then has to
  // wait, which a second wave evens out. Without them, every block of the second launch adds up the
  // parts of T.
  const bool is_one_wave = shape.n <= int64_t{kMaxTmaRows} * device.sms;
  const bool is_crowded = is_one_wave && split > 2 && 4 * tiles() * split > 3 * int64_t{device.sms};
  const bool has_small_t = !in_one_part && shape.vectors <= kOctet && split <= 8 &&
                           shape.vectors * expected_rank(shape) * split <= 4096;
  if (is_crowded && !has_small_t && !grow()) split /= 2;
  const int cluster = std::min(split, 8);
  const bool has_cluster =
      device.usable_sms(floor_log2(cluster)) > 0 && !(is_crowded && has_small_t);
  if (4 * tiles() * split <= device.sms) config.tile_rows /= 2;
  config.split_k = split;
  config.cluster = has_cluster ? cluster : 1;
  return config;
}

std::vector<TmaConfig> staged_candidates(const Shape& shape, const Device& device) {
  std::vector<TmaConfig> all;
  const auto vectors = static_cast<int>(round_up<int64_t>(
      ceil_div(shape.vectors, ceil_div<int64_t>(shape.vectors, kTileVectors)), kOctet));
  for (TmaConfig tile : wave_filling_tiles({shape.n, shape.m, shape.vectors}, vectors, device)) {
    for (const int stages : {2, 3, 4, 5, 6, 8}) {
      // With many vectors, more would only delay the adapter.
      if (stages > (shape.vectors > kTileVectors ? 5 : shape.indexed && vectors > 32 ? 6 : 8))
        break;
      tile.stages = stages;
      all.push_back(tile);
    }
  }
  return all;
}

Config default_config(const Shape& shape, const Device& device) {
  // The direct kernel starts sooner, but its warps take longer over a heavy adapter.
  const double least_staged_bytes = factor_share(shape) > 4 * kHeavyShare ? 4e6 : 12e6;
  const int vectors = std::clamp(1 << ceil_log2(shape.vectors), kOctet, kTileVectors);
  Config config{.down = down_config(shape, device, false),
                .direct = direct_config(shape, device, vectors),
                .prefetch_bytes = prefetch_bytes(shape)};
  for (int rows = kMaxStagedRows; shape.is_quantized() && rows >= 2 * kBand; rows /= 2) {
    config.direct = quantized_direct_config(shape, device, vectors, rows);
    if (plan_of(shape, device, config)) break;
  }
  if (vectors > kOctet || weight_bytes(shape) >= least_staged_bytes || shape.is_quantized())
    config.staged = staged_config(shape, device, config).value_or(config.staged);
  return config;
}

DownWork work_of_down(const Shape& shape, const Device& device, const Plan& plan) {
  constexpr double kRoundCols = 64;
  constexpr double kLargestGroup = 1.3;  // As a multiple of the average.
  const VectorTiling& vectors = plan.vectors;
  const double group = kLargestGroup * std::min(vectors.vectors, kSearchWindow) /
                       static_cast<double>(std::max<int64_t>(1, shape.groups()));
  const double turns =
      vectors.grouping == Grouping::kSearch ? std::max(1.0, group / vectors.tile_vectors) : 1;
  const double blocks = static_cast<double>(down_blocks(shape, expected_rank(shape), plan.down)) *
                        vectors.grid_y * vectors.windows / device.sms;
  const double rounds = plan.down.split_cols / (kRoundCols * (1 << plan.down.col_warps_log2));
  return {std::max(1.0, rounds) * turns * std::max(1.0, blocks), std::min(1.0, blocks)};
}

double kernel_microseconds(const Shape& shape, const Device& device, const Plan& plan) {
  const Costs& costs = tuned_for(device, kTunings);
  const double weight = costs.weight + costs.factors * factor_share(shape) +
                        costs.reread * (plan.staged.vector_tiles() - 1);
  const double moving = device.microseconds_to_move(weight_bytes(shape));
  const double hidden = std::min(costs.hidden_adapter * adapter_microseconds(shape, device, plan),
                                 costs.hiding_weight * moving);
  return weight * moving + costs.tiles * staged_microseconds(shape, device, plan) - hidden;
}

// Not where a block has next to nothing to read, nor where there are too many adapters to hide.
bool beats_two_calls(const Shape& shape, const Device& device, const Plan& plan) {
  const bool has_short_rows =
      !shape.is_quantized() && shape.m < 512 && shape.n > int64_t{kMaxTmaRows} * device.sms;
  // A 4-bit W hides about as much as a dense one of twice its bytes.
  const double hiding_bytes = weight_bytes(shape) * (shape.is_quantized() ? 2 : 1);
  // Every block gathers all of T, and it comes only after all of the factors' bytes.
  const int64_t rank = expected_rank(shape);
  const bool is_slow = !plan.is_staged() && !shape.is_quantized() && shape.vectors > kOctet;
  const bool is_too_large =
      rank > kMaxSmallRank && (shape.vectors * rank > 8192 || factor_share(shape) > 0.4 || is_slow);
  return !has_short_rows && !is_too_large &&
         (shape.vectors <= kTileVectors || tiles_beat_cublas(shape, device, plan)) &&
         adapter_microseconds(shape, device, plan) <
             tuned_for(device, kTunings).second_call +
                 device.microseconds_to_move(hiding_bytes) / 2;
}

}  // namespace lowrank::layer
