// What must hold of every plan, on any device. No GPU is needed.
#include <gtest/gtest.h>

#include <utility>

#include "draw.h"
#include "lowrank/describe.h"
#include "lowrank/schedule.h"
#include "lowrank/tiling.h"

namespace lowrank::testing {
namespace {

constexpr Device kH100{132, 228 << 10, 227 << 10, 90, true, {132, 66, 30, 15, 7}};

Device draw_device(Draw& draw) {
  constexpr std::array kDevices{kH100, Device{40, 64 << 10, 64 << 10, 75, true},
                                Device{108, 164 << 10, 163 << 10, 80, true},
                                Device{128, 100 << 10, 99 << 10, 89, false},
                                Device{170, 100 << 10, 99 << 10, 120, true, {170, 85, 40, 20}}};
  Device device = kDevices.at(draw.between(0, kDevices.size() - 1));
  if (draw.one_in(2)) device.sms = draw.size(200);
  for (int size = 1; int& count : device.clusters) {
    count = std::min(count, device.sms / std::exchange(size, 2 * size));
  }
  return device;
}

Problem dense_problem(int64_t n, int64_t k, int64_t m, int64_t vectors, DType type) {
  Problem problem{n, k, m, vectors};
  problem.factor = {Matrix{nullptr, m, 1, {}, type}, Matrix{nullptr, k, 1, {}, type}};
  problem.x = {nullptr, 1, m, {}, type};
  problem.y = {nullptr, 1, n, {}, type};
  return problem;
}

Shape draw_shape(Draw& draw) {
  static const int64_t index = 0;
  const int most = draw.one_in(4) ? 16 : 2'000'000;
  Problem problem =
      dense_problem(draw.size(most), draw.size(std::min(most, 20000)), draw.size(most),
                    draw.one_in(2) ? 1 : draw.size(std::min(most, 2000)), draw.type());
  if (draw.one_in(3)) problem.factor[kDown] = {nullptr, 1, problem.k, {}, problem.x.type};
  if (draw.one_in(3)) problem.factor[kUp] = {nullptr, 1, problem.n + 15, {}, problem.x.type};
  if (draw.one_in(10)) problem.factor[kUp].col_stride *= 3;
  if (draw.one_in(4)) {
    problem.index = {&index, 1, 1, draw.size(500)};
  } else if (draw.one_in(4)) {
    problem.batch[1] = draw.size(100000);
  }
  return shape_of(problem);
}

// Tasks are a grid of equal tiles, so they cover each element once if together they reach the end.
void expect_sound_tiling(const Shape& shape, const Plan& plan, Phase phase) {
  const Tiling& tiling = plan.tiling[phase];
  const int64_t period = 1 << tiling.period_log2;
  EXPECT_EQ(tiling.row_tiles % period, 0);
  EXPECT_GE(int64_t{tiling.tile_rows} * tiling.row_tiles, shape.rows(phase));
  EXPECT_LT(tiling.tile_rows * (tiling.row_tiles - period), shape.rows(phase));
  EXPECT_GE(int64_t{tiling.segment} << tiling.splits_log2, shape.depth(phase));
  if (plan.family == Family::kGeneric) return;
  // The lines that share a shift are whole words apart.
  const int64_t apart = tiling.walk == Walk::kColumns ? 1 << tiling.parts_log2 : period;
  EXPECT_EQ(apart * shape.factor[phase].line_stride * size_of(shape.factor_type) % kWordBytes, 0);
  EXPECT_EQ(tiling.sums_offset % kWordBytes, 0);
  EXPECT_LE(shared_end(shape, plan, tiling), plan.shared_bytes);
  EXPECT_GE(1 << (tiling.share_log2 + tiling.peers_log2), tiling.tile_rows);
  // Only a cluster can add up the splits of the up phase.
  EXPECT_EQ(tiling.splits_log2 - tiling.peers_log2, phase == kDown ? plan.partials_log2 : 0);
}

void expect_launches_fit(const Shape& shape, const Plan& plan, const Device& device) {
  for (const Schedule schedule : {Schedule::kFused, Schedule::kChained}) {
    const Launches launches = launches_of(shape, plan, device, schedule);
    const Launch& last = launches.launch[launches.count - 1];
    EXPECT_EQ(launches.launch[0].first, kDown);
    EXPECT_EQ(last.last + last.teams - 1, kUp);
    EXPECT_GE(last.grid_x, plan.tiling[kUp].tasks());
    EXPECT_GE(plan.standalone ? last.cluster : launches.launch[0].grid_x,
              plan.tiling[kDown].tasks());
    EXPECT_LE(plan.shared_bytes, device.shared_per_block);
    for (const Launch& launch : std::span(launches.launch).first(launches.count)) {
      EXPECT_GT(launch.grid_x, 0);
      if (launch.cluster > 1) {
        EXPECT_GT(device.clusters.at(floor_log2(launch.cluster)), 0);
        EXPECT_EQ(launch.grid_x % launch.cluster, 0);
      }
      if (!launch.cooperative) continue;
      EXPECT_TRUE(schedule == Schedule::kFused && device.cooperative);
      EXPECT_LE(plan.grid_z * plan.grid_y * launch.grid_x,
                device.sms * resident_blocks(device, plan));
    }
  }
}

TEST(Planner, EveryPlanCoversItsProblemAndFitsItsDevice) {
  for (unsigned seed = 0; seed < 20000 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Draw draw{std::mt19937(seed)};
    const Device device = draw_device(draw);
    const Shape shape = draw_shape(draw);
    const Plan plan = make_plan(shape, device);
    if (plan.family == Family::kLibrary) {
      EXPECT_FALSE(shape.indexed) << plan.reason;
      continue;
    }
    expect_launches_fit(shape, plan, device);
    if (plan.family == Family::kSmallBatch) continue;
    expect_sound_tiling(shape, plan, kDown);
    expect_sound_tiling(shape, plan, kUp);
    EXPECT_TRUE(plan.family != Family::kTensorCore || device.has_tensor_cores());
    EXPECT_LE(plan.grid_y, 65535);
    // O(k x vectors), whatever n and m are.
    EXPECT_LE(plan.scratch_bytes, shape.batch * shape.vectors * (shape.k + 7) * 128 * 8);
  }
}

TEST(Planner, PicksTheFamilyByVectorsAndType) {
  const auto family = [](int64_t vectors, DType type, const Device& device = kH100) {
    return make_plan(shape_of(dense_problem(4096, 409, 4096, vectors, type)), device).family;
  };
  Device turing = kH100;
  turing.target = 75;
  turing.clusters = {};
  EXPECT_EQ(family(1, DType::kFloat64), Family::kShuffle);
  EXPECT_EQ(family(2, DType::kBFloat16), Family::kTensorCore);
  EXPECT_EQ(family(16, DType::kFloat16), Family::kTensorCore);
  EXPECT_EQ(family(4, DType::kFloat16, turing), Family::kRegisterTile);
  EXPECT_EQ(family(4, DType::kFloat32), Family::kRegisterTile);
  EXPECT_EQ(family(4096, DType::kBFloat16), Family::kLibrary);
  EXPECT_EQ(family(0, DType::kFloat32), Family::kLibrary);
}

TEST(Planner, SmallProductsLeaveMostOfTheDeviceFree) {
  const Shape shape = shape_of(dense_problem(256, 8, 256, 1, DType::kFloat32));
  const Launches launches = launches_of(shape, make_plan(shape, kH100), kH100, Schedule::kFused);
  EXPECT_LE(launches.launch[0].grid_x, kH100.sms / 2);
}

TEST(Planner, SmallFactorsTakeOneLaunchWhereThereAreClusters) {
  const Shape shape = shape_of(dense_problem(1024, 8, 1024, 1, DType::kBFloat16));
  const Plan plan = make_plan(shape, kH100);
  EXPECT_EQ(launches_of(shape, plan, kH100, Schedule::kChained).count, 1);
  EXPECT_EQ(plan.scratch_bytes, 0);
  Device without = kH100;
  without.clusters = {};
  EXPECT_FALSE(make_plan(shape, without).has_clusters());
}

TEST(Planner, DescribesAHandOver) {
  const Shape shape = shape_of(dense_problem(8, 0, 8, 1, DType::kFloat32));
  EXPECT_EQ(describe(shape, make_plan(shape, kH100), {}),
            "kernel: aten\nproblem: n=8 k=0 m=8 vectors=1 batch=1\nreason: a size is 0");
}

}  // namespace
}  // namespace lowrank::testing
