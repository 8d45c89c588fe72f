// What a plan is expected to cost: the time of its factors' bytes at the device's peak bandwidth,
// plus a weighted sum of the features below. benchmarks/tune/fit_costs.py fits the weights.
#pragma once

#include <array>

#include "lowrank/kernels/gemv/plan.h"

namespace lowrank::gemv {

enum Feature : uint8_t {
  // In microseconds at the peak bandwidth, so a weight has no unit.
  kXBytes,
  kYBytes,
  kBusiestSmBytes,  // The factors' bytes, as if every SM read as many as the busiest.
  kRereadBytes,     // The factors' bytes, if each of several vectors has blocks of its own.
  kShortLineBytes,  // The part of each 32-byte sector or DRAM burst that a narrow tile wastes.
  kLateABytes,      // A's bytes that are not yet on their way while B X is awaited.
  kSparseABytes,    // A's bytes, if no SM has a second block to hide the first one's waits.
  kClusterBBytes,   // What every cluster of a cluster-fused plan reads for itself.
  // Counts, so a weight is in microseconds. Those of a phase are added up over both.
  kExposedLatency,  // From 1 down to 0, as the factors' bytes grow and hide it.
  kIndexLookup,
  kIndexedFusion,    // 1 if a cluster-fused plan waits for an index.
  kCrowdedClusters,  // 1 if clusters of 8 that share a column-major A must wait for whole SMs to be
                     // free.
  kGatherSteps,      // Shuffles that add up the parts of B X.
  kBlocksOnAnSm,     // With those that have no tile.
  kIndexedBlocks,    // The busy ones, where each first reads the index.
  kBlockSpread,      // The root of the busy blocks for each SM: the last of many ends later.
  kLaterWaves,
  kLaterRounds,   // A thread's rounds of loads after its first, in all waves.
  kChunksOnAnSm,  // The chunks that a thread multiplies, times the blocks on the busiest SM.
  kSumSteps,      // Shuffles and stores of a thread's sums, in all waves.
  kXChunks,       // The chunks that a thread loads of one vector.
  kStoreRounds,   // With one vector.
  kClusterSumRounds,
  kAddRounds,     // A thread's rounds of loads of `add`.
  kFewRowsWaves,  // With one vector, where that mainloop is longer than the one for one row.
  kUnalignedWaves,
  kScatteredChunks,  // Chunks of X or B X that a thread moves by elements or must add up.
  kColumnWaves,      // The waves of a column-major factor.

  // The rest count only with several vectors, whose kernels are longer.
  kVectorsLaterRounds,
  kVectorsBlockSpread,
  kVectorsUnalignedWaves,
  kVectorsWaves,
  kSharedMemory,  // The share of L1 that it takes from several vectors' loads in flight.
  kFeatureCount,
};

using CostFeatures = std::array<double, kFeatureCount>;

double factor_microseconds(const Shape& shape, const Device& device);
CostFeatures cost_features(const Shape& shape, const Device& device, const Plan& plan);
double kernel_microseconds(const Shape& shape, const Device& device, const Plan& plan);

}  // namespace lowrank::gemv
