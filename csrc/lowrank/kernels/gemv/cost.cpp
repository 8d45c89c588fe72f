#include "lowrank/kernels/gemv/cost.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "lowrank/blocks/tuning.h"
#include "lowrank/kernels/gemv/candidates.h"
#include "lowrank/kernels/gemv/schedule.h"
#include "lowrank/kernels/gemv/tiling.h"

namespace lowrank::gemv {
namespace {

#include "lowrank/kernels/gemv/sm90_weights.inc"

constexpr Tuning<CostFeatures> kTunings[] = {{90, "H100", kSm90Weights}};

constexpr double kSectorBytes = 32;

double real(int64_t value) { return static_cast<double>(value); }

// The busy blocks of one phase of a plan.
struct Load {
  double blocks;
  double waves;
  double per_sm;  // On the busiest SM.
  double tile_bytes;
};

Load load_of(const Shape& shape, const Device& device, const Plan& plan, Phase phase) {
  const Tiling& tiling = plan.tiling[phase];
  // A slice that is narrower than the widest leaves some of its blocks idle.
  const double busy =
      phase == kUp && shape.slices > 0 ? real(shape.n) / real(shape.widest * shape.slices) : 1;
  const double blocks = busy * real(vector_tiles(shape, plan.tile_vectors)) * plan.blocks(phase);
  const int sms =
      device.usable_sms(plan.cluster_fused ? plan.cluster_log2 : tiling.cluster_split_log2);
  const double rows = real(std::min<int64_t>(tiling.tile_rows, shape.rows(phase)));
  return {blocks, std::ceil(blocks / (sms * resident_blocks(device, plan))),
          std::ceil(blocks / sms), rows * tiling.split_cols * size_of(shape.factor_type)};
}

// The chunks of X or B X that a thread brings to shared memory.
double vector_chunks(const Shape& shape, const Plan& plan, Phase phase) {
  double vectors = real(shape.vectors * std::max(shape.batch, shape.slices)) /
                   real(vector_tiles(shape, plan.tile_vectors));
  if (phase == kDown && !shape.x.has_rows()) {
    // Interleaved vectors are all read by each tile. Others come an element a sector.
    vectors = shape.interleaved ? real(shape.x.line_stride)
                                : vectors * kSectorBytes / size_of(shape.vector_type);
  }
  const int size = phase == kDown ? size_of(shape.vector_type)
                                  : acc_size_of(shape.factor_type) << plan.partials_log2;
  return std::ceil(vectors * plan.tiling[phase].split_cols * size / (kThreads * kChunkBytes));
}

void add_phase(const Shape& shape, const Device& device, const Plan& plan, Phase phase,
               CostFeatures& features) {
  const Tiling& tiling = plan.tiling[phase];
  const Layout& layout = shape.factor[phase];
  const auto [blocks, waves, per_sm, tile_bytes] = load_of(shape, device, plan, phase);
  const MainloopWork work = mainloop_work(shape, plan, phase, tiling);
  const bool one_vector = plan.method == Method::kOneVector;
  const int passes = plan.method == Method::kRegisterTile
                         ? ceil_div(plan.tile_vectors, kFewVectors)
                         : ceil_div(plan.tile_vectors, kManyVectors);
  const int size = size_of(shape.factor_type);
  const double store_rounds =
      waves * ceil_div<int>(tiling.tile_rows,
                            one_vector ? kThreads : 4 * kThreads >> ceil_log2(plan.tile_vectors));
  const int64_t line = layout.column_major ? tiling.tile_rows : tiling.split_cols;

  features[kBusiestSmBytes] += device.microseconds_to_move(per_sm * tile_bytes * device.sms);

  if (one_vector)
    features[kRereadBytes] +=
        device.microseconds_to_move(real(shape.factor_bytes(phase)) *
                                    real(vector_tiles(shape, plan.tile_vectors) -
                                         shape.groups() * std::max(shape.batch, shape.slices)));
  if (layout.column_major) features[kColumnWaves] += waves;

  if (line < layout.line_stride || tiling.period_log2 > 0) {
    features[kShortLineBytes] += device.microseconds_to_move(blocks * tile_bytes) * kSectorBytes /
                                 std::max(kSectorBytes, real(line * size));
  }
  features[kBlocksOnAnSm] +=
      real(plan.blocks(phase)) * plan.grid_y * real(plan.grid_z) / device.sms;
  if (!plan.cluster_fused) features[kBlockSpread] += std::sqrt(blocks / device.sms);
  features[kLaterWaves] += waves - 1;
  features[kLaterRounds] += waves * real(work.rounds - 1);
  features[kChunksOnAnSm] +=
      std::ceil(blocks / device.sms) * real(work.chunks) * passes * (size == 8 ? 2 : 1);
  features[kSumSteps] += waves * real(work.steps);
  if (one_vector && tiling.mainloop == Mainloop::kFewRows) features[kFewRowsWaves] += waves;
  if (tiling.unaligned) features[kUnalignedWaves] += waves;
  if (tiling.unaligned || (phase == kUp && plan.partials_log2 > 0))
    features[kScatteredChunks] += waves * vector_chunks(shape, plan, phase);

  if (tiling.cluster_split_log2 > 0) features[kClusterSumRounds] += store_rounds;
  if (one_vector && phase == kDown)
    features[kXChunks] += real(tiling.split_cols) * size / (kThreads * kChunkBytes);
  if (one_vector && phase == kUp) features[kStoreRounds] += store_rounds;
  if (shape.indexed) features[kIndexedBlocks] += blocks / device.sms;
  if (shape.has_add && phase == kUp) features[kAddRounds] += store_rounds;
  if (one_vector) return;
  features[kVectorsLaterRounds] += waves * real(work.rounds - 1);
  features[kVectorsBlockSpread] += std::sqrt(blocks / device.sms);
  features[kVectorsWaves] += waves;
  if (tiling.unaligned) features[kVectorsUnalignedWaves] += waves;
  features[kSharedMemory] += per_sm * plan.shared_bytes / device.shared_per_sm;
}

}  // namespace

double factor_microseconds(const Shape& shape, const Device& device) {
  const double elements =
      real(shape.k) * real(shape.n + shape.m * std::max<int64_t>(1, shape.slices));
  return device.microseconds_to_move(real(shape.groups() * shape.batch) * elements *
                                     size_of(shape.factor_type));
}

CostFeatures cost_features(const Shape& shape, const Device& device, const Plan& plan) {
  // Once DRAM has this much to do, it does not matter how much more there is.
  constexpr double kMaxLateMicroseconds = 1.2;
  constexpr double kMaxSparseMicroseconds = 3;
  constexpr double kHidingMicroseconds = 4;
  const Load up = load_of(shape, device, plan, kUp);
  const double early_bytes =
      std::min<double>(up.blocks, device.sms * resident_blocks(device, plan)) *
      std::min<double>(up.tile_bytes, chunks_in_flight(plan.method) * kThreads * kChunkBytes);
  const double row_bytes = real(shape.vectors * shape.batch) * size_of(shape.vector_type);
  CostFeatures features{};
  features[kXBytes] = device.microseconds_to_move(real(shape.m) * row_bytes);
  features[kYBytes] = device.microseconds_to_move(real(shape.n) * row_bytes);
  features[kLateABytes] = std::min(
      kMaxLateMicroseconds, device.microseconds_to_move(up.blocks * up.tile_bytes - early_bytes));
  if (plan.cluster_fused)
    features[kClusterBBytes] = device.microseconds_to_move(real(shape.factor_bytes(kDown)));

  features[kExposedLatency] = 1 / (1 + factor_microseconds(shape, device) / kHidingMicroseconds);
  features[kIndexLookup] = plan.grouped ? 2 : shape.indexed ? 1 : 0;
  features[kIndexedFusion] = plan.cluster_fused && shape.indexed ? 1 : 0;
  if (!plan.cluster_fused && up.blocks <= device.sms) {
    features[kSparseABytes] = std::min(kMaxSparseMicroseconds,
                                       device.microseconds_to_move(real(shape.factor_bytes(kUp))));
  }
  const bool is_crowded =
      std::min(up.blocks, load_of(shape, device, plan, kDown).blocks) > device.sms;
  features[kCrowdedClusters] =
      is_crowded && shape.factor[kUp].column_major && plan.tiling[kUp].cluster_split_log2 == 3 ? 1
                                                                                               : 0;
  features[kGatherSteps] = plan.gather_log2;
  for (const Phase phase : {kDown, kUp}) add_phase(shape, device, plan, phase, features);
  return features;
}

double kernel_microseconds(const Shape& shape, const Device& device, const Plan& plan) {
  const CostFeatures features = cost_features(shape, device, plan);
  return std::inner_product(features.begin(), features.end(), tuned_for(device, kTunings).begin(),
                            factor_microseconds(shape, device));
}

}  // namespace lowrank::gemv
