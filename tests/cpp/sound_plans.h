// Problems without memory, and what must hold of every plan for them.
#pragma once

#include <gtest/gtest.h>

#include "lowrank/dispatch/plan.h"
#include "lowrank/kernels/gemv/schedule.h"
#include "lowrank/kernels/gemv/tiling.h"

namespace lowrank::testing {

inline Problem dense_problem(int64_t n, int64_t k, int64_t m, int64_t vectors, DType type) {
  Problem problem{n, k, m, vectors};
  problem.factor = {Matrix{nullptr, m, 1, {}, type}, Matrix{nullptr, k, 1, {}, type}};
  problem.x = {nullptr, 1, m, {}, type};
  problem.y = {nullptr, 1, n, {}, type};
  return problem;
}

// Stands for an operand that is there.
alignas(kChunkBytes) inline int64_t aligned = 0;

// The tiles are equal, so they cover each element once if together they reach the end.
inline void expect_sound_tiling(const Shape& shape, const gemv::Plan& plan, Phase phase) {
  const gemv::Tiling& tiling = plan.tiling[phase];
  const int64_t period = 1 << tiling.period_log2;
  EXPECT_EQ(tiling.row_tiles % period, 0);
  EXPECT_GE(int64_t{tiling.tile_rows} * tiling.row_tiles, shape.rows(phase));
  EXPECT_LT(tiling.tile_rows * (tiling.row_tiles - period), shape.rows(phase));
  EXPECT_GE(int64_t{tiling.split_cols} << tiling.split_k_log2, shape.cols(phase));
  // The lines that share a shift are whole chunks apart.
  const int64_t apart =
      tiling.mainloop == gemv::Mainloop::kColumns ? 1 << tiling.warp_split_log2 : period;
  EXPECT_EQ(apart * shape.factor[phase].line_stride * size_of(shape.factor_type) % kChunkBytes, 0);
  EXPECT_EQ(tiling.sums_offset % kChunkBytes, 0);
  EXPECT_LE(shared_end(shape, plan, tiling), plan.shared_bytes);
  EXPECT_GE(1 << (tiling.share_log2 + tiling.cluster_split_log2), tiling.tile_rows);
  // Only a cluster can add up the splits of the up phase.
  EXPECT_EQ(tiling.split_k_log2 - tiling.cluster_split_log2,
            phase == kDown ? plan.partials_log2 : 0);
}

inline void expect_sound(const Shape& shape, const gemv::Plan& plan, const Device& device) {
  expect_sound_tiling(shape, plan, kDown);
  expect_sound_tiling(shape, plan, kUp);
  EXPECT_TRUE(plan.method != gemv::Method::kTensorCore || device.has_tensor_cores());
  EXPECT_LE(plan.grid_y, kMaxGridYZ);
  EXPECT_LE(plan.shared_bytes, device.shared_per_block);
  for (const Schedule schedule : {Schedule::kCooperative, Schedule::kPdl}) {
    const gemv::Launches launches = launches_of(shape, plan, {device, schedule});
    const gemv::Launch& last = launches.launch[launches.count - 1];
    EXPECT_EQ(launches.launch[0].first, kDown);
    EXPECT_TRUE(last.last == kUp || plan.cluster_fused);
    EXPECT_GE(last.grid_x, plan.tiling[kUp].tiles());
    EXPECT_GE(plan.cluster_fused ? last.cluster : launches.launch[0].grid_x,
              plan.tiling[kDown].tiles());
    for (const gemv::Launch& launch : std::span(launches.launch).first(launches.count)) {
      EXPECT_GT(launch.grid_x, 0);
      if (launch.cluster > 1) {
        EXPECT_GT(device.clusters.at(floor_log2(launch.cluster)), 0);
        EXPECT_EQ(launch.grid_x % launch.cluster, 0);
      }
      if (!launch.cooperative) continue;
      EXPECT_TRUE(schedule == Schedule::kCooperative && device.cooperative);
      EXPECT_LE(plan.grid_z * plan.grid_y * launch.grid_x,
                device.sms * resident_blocks(device, plan));
    }
  }
}

inline void expect_sound(int64_t cols, const GemmTiling& tiling, const Device& device) {
  EXPECT_TRUE(device.has_tensor_cores());
  EXPECT_LE(tiling.shared_bytes, device.shared_per_block);
  EXPECT_GT(device.usable_sms(tiling.cluster_log2), 0);
  EXPECT_GE(int64_t{tiling.split_cols} << tiling.split_k_log2, cols);
  EXPECT_GE(tiling.share_rows << tiling.cluster_log2, tiling.tile_rows);
  EXPECT_LE(tiling.tile_rows, kGemmThreads);
  EXPECT_EQ(tiling.tile_rows % 8, 0);
}

inline void expect_sound(const TmaTiling& tiling, const Device& device) {
  EXPECT_TRUE(device.has_wgmma());
  EXPECT_LE(tiling.shared_bytes, device.shared_per_block);
  EXPECT_GT(device.usable_sms(tiling.split_log2), 0);
  EXPECT_GE(tiling.steps, 1 << tiling.split_log2);
  EXPECT_GE(1 << (tiling.share_log2 + tiling.split_log2), tiling.tile_rows);
  EXPECT_LE(tiling.tile_rows, kMaxTmaRows);
  EXPECT_LE(tiling.stages, kMaxTmaStages);
}

// Of a plan with one launch.
void expect_fits(const auto& plan, const Device& device) {
  EXPECT_TRUE(device.has_tensor_cores());
  EXPECT_LE(plan.shared_bytes, device.shared_per_block);
  EXPECT_GT(device.usable_sms(plan.tiling.cluster_log2), 0);
  EXPECT_LE(plan.grid_y, kMaxGridYZ);
}

template <class Family>
const typename Family::Plan* plan_if(const AnyPlan& plan) {
  const auto* own = std::get_if<PlanOf<Family>>(&plan);
  return own == nullptr ? nullptr : &own->plan;
}

inline void expect_sound(const Shape& shape, const AnyPlan& plan, const Device& device) {
  if (const auto* own = plan_if<gemv::Family>(plan)) expect_sound(shape, *own, device);
  if (const auto* own = plan_if<small_batch::Family>(plan)) {
    EXPECT_LE(own->shared_bytes, device.shared_per_block);
  }
  if (const auto* own = plan_if<layer::Family>(plan)) {
    expect_sound(shape.m, own->down, device);
    if (!shape.has_weight) return;
    own->is_staged() ? expect_sound(own->staged, device)
                     : expect_sound(shape.m, own->direct, device);
    EXPECT_LE(own->shared_bytes, device.shared_per_block);
  }
  if (const auto* own = plan_if<wide::Family>(plan)) {
    for (const Phase phase : wide::phases_of(shape)) expect_sound(own->tiling[phase], device);
  }
  if (const auto* own = plan_if<few_rows::Family>(plan)) {
    expect_fits(*own, device);
    EXPECT_GE(int64_t{own->tiling.block_cols} << own->tiling.cluster_log2, shape.m);
    EXPECT_GE(int64_t{own->part_rows} * few_rows::kMaxParts, shape.n);
  }
  if (const auto* own = plan_if<thin::Family>(plan)) {
    expect_fits(*own, device);
    EXPECT_GE(int64_t{own->grid_y} * own->windows * own->tiling.tile_vectors.value, shape.vectors);
  }
  if (const auto* own = plan_if<many_rows::Family>(plan)) {
    expect_sound(shape.m, own->tiling[kDown], device);
    if (shape.k > kMaxSmallRank && shape.n > 0) expect_sound(shape.k, own->tiling[kUp], device);
  }
}

}  // namespace lowrank::testing
