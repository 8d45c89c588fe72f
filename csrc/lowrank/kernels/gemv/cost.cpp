#include "lowrank/kernels/gemv/cost.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "lowrank/kernels/gemv/candidates.h"
#include "lowrank/kernels/gemv/schedule.h"
#include "lowrank/kernels/gemv/tiling.h"

namespace lowrank::gemv {
namespace {

#include "lowrank/kernels/gemv/cost_weights.inc"

constexpr double kMegabyte = 1e6;

double real(int64_t value) { return static_cast<double>(value); }

double factor_megabytes(const Shape& shape) {
  const double distinct = real(shape.indexed ? std::min(shape.pairs, shape.vectors) : shape.batch);
  return distinct * real(shape.factor_bytes(kDown) + shape.factor_bytes(kUp)) / kMegabyte;
}

// One phase of a plan, in the quantities that its terms are made of.
struct Load {
  double blocks;
  double waves;
  double per_sm;  // Blocks, on the busiest SM.
  double tile_bytes;
  double vector_bytes;  // That a block reads.
};

Load load_of(const Shape& shape, const Device& device, const Plan& plan, Phase phase) {
  const Tiling& tiling = plan.tiling[phase];
  const double groups = real(vector_tiles(shape, plan.tile_vectors));
  const double blocks = groups * plan.blocks(phase);
  const int sms =
      device.usable_sms(plan.cluster_fused ? plan.cluster_log2 : tiling.cluster_split_log2);
  double vectors = real(shape.vectors * shape.batch) / groups;
  if (phase == kDown && (shape.x.column_major || !shape.x.contiguous)) {
    // Interleaved vectors are all read by each group. Others come an element a sector.
    vectors =
        shape.interleaved ? real(shape.x.line_stride) : vectors * 32 / size_of(shape.vector_type);
  }
  const int x_size = phase == kDown ? size_of(shape.vector_type)
                                    : acc_size_of(shape.factor_type) << plan.partials_log2;
  const double rows = real(std::min<int64_t>(tiling.tile_rows, shape.rows(phase)));
  return {blocks, std::ceil(blocks / (sms * resident_blocks(device, plan))),
          std::ceil(blocks / sms), rows * tiling.split_cols * size_of(shape.factor_type),
          vectors * tiling.split_cols * x_size};
}

std::array<double, kPhaseTerms> phase_terms(const Shape& shape, const Device& device,
                                            const Plan& plan, Phase phase) {
  const Tiling& tiling = plan.tiling[phase];
  const auto [blocks, waves, per_sm, tile_bytes, vector_bytes] =
      load_of(shape, device, plan, phase);
  const MainloopWork work = mainloop_work(shape, plan, phase, tiling);
  const double octets = plan.tile_vectors > kManyVectors ? 2
                        : plan.method == Method::kRegisterTile
                            ? ceil_div(plan.tile_vectors, kFewVectors)
                            : 1;
  const double chunks = real(work.chunks) * octets * (shape.factor_type == DType::kFloat64 ? 2 : 1);
  const double vector_chunks = std::ceil(vector_bytes / (kThreads * kChunkBytes));
  const bool scattered =
      phase == kDown ? tiling.unaligned : tiling.unaligned || plan.partials_log2 > 0;
  const int store_rows =
      plan.method == Method::kOneVector ? kThreads : 4 * kThreads >> ceil_log2(plan.tile_vectors);
  const double stores = ceil_div<int>(tiling.tile_rows, store_rows);
  const double line_bytes =
      (shape.factor[phase].column_major ? tiling.tile_rows : tiling.split_cols) *
      size_of(shape.factor_type);
  const double stride_bytes = real(shape.factor[phase].line_stride * size_of(shape.factor_type));
  const bool whole_lines = line_bytes >= stride_bytes && tiling.period_log2 == 0;
  const double megabytes = blocks * tile_bytes / kMegabyte;
  const double grid = real(plan.blocks(phase)) * plan.grid_y * real(plan.grid_z);
  const bool phases_share_sms =
      vector_tiles(shape, plan.tile_vectors) * (plan.blocks(kDown) + plan.blocks(kUp)) > device.sms;
  const auto only_if = [](bool condition, double term) { return condition ? term : 0; };
  return {
      grid / device.sms,  // With the idle blocks.
      std::sqrt(blocks / device.sms),
      waves - 1,
      // The factor's bytes. One SM draws about three times its share of the bandwidth at most.
      per_sm * tile_bytes * device.sms / kMegabyte,
      std::max(0.0, per_sm * tile_bytes * device.sms / kMegabyte / 3 - megabytes),
      only_if(!whole_lines, megabytes * 32 / std::max(32.0, line_bytes)),
      only_if(!whole_lines && line_bytes < 4 * kCacheLineBytes, megabytes),
      // The mainloop's instructions.
      waves * real(work.rounds - 1),
      waves * chunks,
      std::ceil(blocks / device.sms) * chunks,
      only_if(blocks <= device.sms, chunks),
      waves * real(work.steps),
      only_if(tiling.mainloop == Mainloop::kFewRows, waves),
      only_if(tiling.mainloop == Mainloop::kColumns, waves),
      only_if(tiling.mainloop == Mainloop::kColumns, per_sm * chunks),
      only_if(tiling.unaligned, waves),
      only_if(tiling.unaligned, per_sm * chunks),
      // The vectors, the sums and the peers.
      per_sm * vector_bytes * device.sms / kMegabyte,
      only_if(scattered, waves * vector_chunks),
      // Where the vectors are columns, each row of a tile is at least a sector.
      only_if(shape.x.column_major,
              blocks * (phase == kDown ? tiling.split_cols : tiling.tile_rows) * 32 / kMegabyte),
      waves * stores,
      waves * stores * tiling.warp_split_log2,
      only_if(tiling.cluster_split_log2 > 0, waves * stores),
      waves * tiling.cluster_split_log2,
      only_if(tiling.cluster_split_log2 > 1, blocks / device.sms),
      only_if(size_of(shape.factor_type) == 2, chunks),
      only_if(phases_share_sms, chunks),
      // Shared memory is taken from L1, where loads in flight wait.
      per_sm * plan.shared_bytes / device.shared_per_sm,
      only_if(!whole_lines && line_bytes < kCacheLineBytes / 2.0,
              per_sm * tile_bytes * device.sms / kMegabyte),
      only_if(phase == kDown && shape.interleaved, vector_chunks),
  };
}

}  // namespace

CostTerms cost_terms(const Shape& shape, const Device& device, const Plan& plan) {
  const Load down = load_of(shape, device, plan, kDown);
  const Load up = load_of(shape, device, plan, kUp);
  const double slots = device.sms * resident_blocks(device, plan);
  const double held =
      std::min<double>(up.tile_bytes, chunks_in_flight(plan.method) * kThreads * kChunkBytes);
  const double a_bytes = up.blocks * up.tile_bytes;
  const double b_bytes = down.blocks * down.tile_bytes;
  const double vectors = real(shape.vectors * shape.batch);
  // The share of the up phase's blocks that find room while the down phase runs.
  const double early = std::clamp((slots - down.blocks) / up.blocks, 0.0, 1.0);
  CostTerms terms{
      1,
      factor_megabytes(shape),
      (a_bytes + b_bytes) / kMegabyte,  // With what L2 serves again.
      real(shape.m) * vectors * size_of(shape.vector_type) / kMegabyte,
      real(shape.n) * vectors * size_of(shape.vector_type) / kMegabyte,
      // Rows a period apart are stored one by one.
      plan.tiling[kUp].period_log2 > 0 && !shape.x.column_major
          ? real(shape.n) * vectors / kMegabyte
          : 0,
      // What of A is not on its way while B X is awaited.
      std::min(4.0, (a_bytes - std::min(up.blocks, slots) * held) / kMegabyte),
      // What is, and so delays a large B.
      std::max(0.0, std::min(b_bytes, early * up.blocks * held) / kMegabyte - 4),
      early,
      // The SMs of a cluster share one way to L2.
      plan.cluster_fused ? real(shape.factor_bytes(kDown)) / kMegabyte : 0,
      plan.cluster_log2 == kMaxClusterLog2 ? 1.0 : 0.0,
      plan.partials_log2 > 0 ? 1.0 : 0.0,
      real(plan.gather_log2),
      shape.indexed ? 1.0 : 0.0,
  };
  std::ranges::copy(phase_terms(shape, device, plan, kDown), terms.end() - 2 * kPhaseTerms);
  std::ranges::copy(phase_terms(shape, device, plan, kUp), terms.end() - kPhaseTerms);
  return terms;
}

int cost_model(const Shape& shape, const Plan& plan) {
  // Below this a product waits for its instructions, and above it for its bytes.
  constexpr double kLargeMegabytes = 6;
  const int kind = plan.cluster_fused ? 0 : factor_megabytes(shape) < kLargeMegabytes ? 1 : 2;
  return 3 * (static_cast<int>(plan.method) - static_cast<int>(Method::kOneVector)) + kind;
}

double kernel_microseconds(const Shape& shape, const Device& device, const Plan& plan) {
  const CostTerms& xs = kCostWeights.at(cost_model(shape, plan));
  const CostTerms terms = cost_terms(shape, device, plan);
  return std::inner_product(terms.begin(), terms.end(), xs.begin(), 0.0);
}

}  // namespace lowrank::gemv
