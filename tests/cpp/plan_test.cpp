// What must hold of every plan, on any device. No GPU is needed.
#include <gtest/gtest.h>

#include <utility>

#include "draw.h"
#include "lowrank/dispatch/plan_cache.h"
#include "lowrank/kernels/gemv/cost.h"
#include "lowrank/kernels/gemv/schedule.h"
#include "lowrank/kernels/gemv/tiling.h"

namespace lowrank::testing {
namespace {

constexpr Device kH100{132, 228 << 10, 227 << 10, 90, 3352, true, {132, 66, 30, 15}};
constexpr Device kT4{40, 64 << 10, 64 << 10, 75, 320, true};

Device draw_device(Draw& draw) {
  constexpr std::array kDevices{
      kH100, kT4, Device{108, 164 << 10, 163 << 10, 80, 2039, true},
      Device{128, 100 << 10, 99 << 10, 89, 1008, false},
      Device{170, 100 << 10, 99 << 10, 120, 1792, true, {170, 85, 40, 20}}};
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

// Stands for an operand that is there.
alignas(kChunkBytes) int64_t aligned = 0;

Shape draw_shape(Draw& draw) {
  const int most = draw.one_in(4) ? 16 : 2'000'000;
  const int multiple = draw.one_in(3) ? 8 : 1;
  Problem problem =
      dense_problem(multiple * draw.size(most), multiple * draw.size(std::min(most, 20000)),
                    multiple * draw.size(most),
                    draw.one_in(2) ? 1 : draw.size(std::min(most, 2000)), draw.type());
  if (draw.one_in(3)) problem.factor[kDown] = {nullptr, 1, problem.k, {}, problem.x.type};
  if (draw.one_in(3)) problem.factor[kUp] = {nullptr, 1, problem.n + 15, {}, problem.x.type};
  if (draw.one_in(10)) problem.factor[kUp].col_stride *= 3;
  if (draw.one_in(4)) {
    problem.index = {&aligned, 1, 1, draw.size(500)};
  } else if (draw.one_in(4)) {
    problem.weight = {&aligned, problem.m, 1, {}, problem.x.type};
  } else if (draw.one_in(4)) {
    problem.batch[1] = draw.size(100000);
  }
  return shape_of(problem);
}

// The tiles are equal, so they cover each element once if together they reach the end.
void expect_sound_tiling(const Shape& shape, const gemv::Plan& plan, Phase phase) {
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

void expect_sound(const Shape& shape, const gemv::Plan& plan, const Device& device) {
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

void expect_sound(int64_t cols, const GemmTiling& tiling, const Device& device) {
  EXPECT_TRUE(device.has_tensor_cores());
  EXPECT_LE(tiling.shared_bytes, device.shared_per_block);
  EXPECT_GT(device.usable_sms(tiling.cluster_log2), 0);
  EXPECT_GE(int64_t{tiling.split_cols} << tiling.split_k_log2, cols);
  EXPECT_GE(tiling.share_rows << tiling.cluster_log2, tiling.tile_rows);
  EXPECT_LE(tiling.tile_rows, kGemmThreads);
  EXPECT_EQ(tiling.tile_rows % 8, 0);
}

void expect_sound(const TmaTiling& tiling, const Device& device) {
  EXPECT_TRUE(device.has_wgmma());
  EXPECT_LE(tiling.shared_bytes, device.shared_per_block);
  EXPECT_GT(device.usable_sms(tiling.split_log2), 0);
  EXPECT_GE(tiling.steps, 1 << tiling.split_log2);
  EXPECT_GE(1 << (tiling.share_log2 + tiling.split_log2), tiling.tile_rows);
  EXPECT_LE(tiling.tile_rows, kMostTmaRows);
  EXPECT_LE(tiling.stages, kMostTmaStages);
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

TEST(Planner, EveryPlanCoversItsProblemAndFitsItsDevice) {
  for (unsigned seed = 0; seed < 20000 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Draw draw{std::mt19937(seed)};
    const Device device = draw_device(draw);
    const Shape shape = draw_shape(draw);
    const AnyPlan plan = make_plan(shape, device);
    EXPECT_FALSE(shape.indexed && std::holds_alternative<HandOver>(plan));
    // O(k x vectors), whatever n and m are.
    EXPECT_LE(workspace_bytes(plan), shape.batch * shape.vectors * (shape.k + 7) * 128 * 8);
    if (const auto* own = plan_if<gemv::Family>(plan)) expect_sound(shape, *own, device);
    if (const auto* own = plan_if<small_batch::Family>(plan)) {
      EXPECT_LE(own->shared_bytes, device.shared_per_block);
    }
    if (const auto* own = plan_if<layer::Family>(plan)) {
      expect_sound(shape.m, own->down, device);
      own->is_staged() ? expect_sound(own->staged, device)
                       : expect_sound(shape.m, own->direct, device);
      EXPECT_LE(own->shared_bytes, device.shared_per_block);
    }
    if (const auto* own = plan_if<wide::Family>(plan)) {
      for (const TmaTiling& tiling : own->tiling) expect_sound(tiling, device);
    }
    if (const auto* own = plan_if<few_rows::Family>(plan)) {
      expect_fits(*own, device);
      EXPECT_GE(int64_t{own->tiling.block_cols} << own->tiling.cluster_log2, shape.m);
      EXPECT_GE(int64_t{own->part_rows} * few_rows::kMostParts, shape.n);
    }
    if (const auto* own = plan_if<thin::Family>(plan)) {
      expect_fits(*own, device);
      EXPECT_GE(int64_t{own->grid_y} * own->windows * own->tiling.tile_vectors.value,
                shape.vectors);
    }
    if (const auto* own = plan_if<many_rows::Family>(plan)) {
      expect_sound(shape.m, own->tiling[kDown], device);
      if (shape.k > kMostThinRank) expect_sound(shape.k, own->tiling[kUp], device);
    }
  }
}

std::string kernel_for(const Problem& problem, const Device& device = kH100) {
  const Shape shape = shape_of(problem);
  const std::string text = explain(shape, make_plan(shape, device), {device});
  const size_t start = text.find(' ') + 1;
  return text.substr(start, text.find('\n') - start);
}

TEST(Planner, PicksTheKernelByVectorsAndType) {
  const auto kernel = [](int64_t vectors, DType type, const Device& device = kH100) {
    return kernel_for(dense_problem(4096, 409, 4096, vectors, type), device);
  };
  EXPECT_EQ(kernel(1, DType::kFloat64), "warp-shuffle");
  EXPECT_EQ(kernel(3, DType::kBFloat16), "tensor-core");
  EXPECT_EQ(kernel(16, DType::kFloat16), "wide");
  EXPECT_EQ(kernel(129, DType::kBFloat16), "wide");
  EXPECT_EQ(kernel(1025, DType::kBFloat16), "aten");
  EXPECT_EQ(kernel_for(dense_problem(4100, 409, 4096, 128, DType::kBFloat16)), "many-rows");
  EXPECT_EQ(kernel(4, DType::kFloat16, kT4), "register-tile");
  EXPECT_EQ(kernel(4, DType::kFloat32), "register-tile");
  EXPECT_EQ(kernel(4096, DType::kBFloat16), "aten");
  EXPECT_EQ(kernel(0, DType::kFloat32), "aten");
}

TEST(Planner, OnlyAPlainThinProductGoesToCublasAndALayerPast64Rows) {
  EXPECT_EQ(kernel_for(dense_problem(4096, 32, 4096, 100000, DType::kBFloat16)), "thin");
  EXPECT_EQ(kernel_for(dense_problem(4096, 64, 4096, 100000, DType::kFloat16)), "thin");
  EXPECT_EQ(kernel_for(dense_problem(4096, 31, 4096, 100000, DType::kBFloat16)), "many-rows");
  EXPECT_EQ(kernel_for(dense_problem(4096, 64, 4096, 100000, DType::kBFloat16)), "aten");
  Problem problem = dense_problem(4096, 16, 4096, 64, DType::kBFloat16);
  problem.weight = {&aligned, 4096, 1, {}, DType::kBFloat16};
  EXPECT_EQ(kernel_for(problem), "layer");
  EXPECT_EQ(kernel_for(problem, kT4), "aten");
  problem.vectors = 65;
  EXPECT_EQ(kernel_for(problem), "aten");
}

TEST(Planner, ExpectsNoDeviceToBeatItsOwnBandwidth) {
  const Shape shape = shape_of(dense_problem(5000, 1000, 4000, 1, DType::kFloat32));
  for (const Device& device : {kH100, kT4}) {
    const gemv::Plan plan = gemv::Family::plan(shape, device).value();
    const double at_peak = device.microseconds_to_move(36e6);
    EXPECT_GT(kernel_microseconds(shape, device, plan), at_peak);
    EXPECT_LT(kernel_microseconds(shape, device, plan), 1.5 * at_peak);
  }
}

TEST(Planner, SmallProductsLeaveMostOfTheDeviceFree) {
  const Shape shape = shape_of(dense_problem(256, 8, 256, 1, DType::kFloat32));
  const gemv::Plan plan = gemv::Family::plan(shape, kH100).value();
  EXPECT_LE(launches_of(shape, plan, {kH100, Schedule::kCooperative}).launch[0].grid_x,
            kH100.sms / 2);
}

TEST(Planner, SmallFactorsTakeOneLaunchWhereThereAreClusters) {
  const Shape shape = shape_of(dense_problem(1024, 8, 1024, 1, DType::kBFloat16));
  const gemv::Plan plan = gemv::Family::plan(shape, kH100).value();
  EXPECT_EQ(launches_of(shape, plan, {kH100}).count, 1);
  EXPECT_EQ(plan.workspace_bytes, 0);
  Device without = kH100;
  without.clusters = {};
  EXPECT_FALSE(gemv::Family::plan(shape, without).value().has_clusters());
}

// This program is built to stop at any signed overflow.
TEST(Planner, TakesEverySizeUpToTheLimitAndNoneBeyond) {
  for (unsigned seed = 0; seed < 6000; ++seed) {
    SCOPED_TRACE(seed);
    Draw draw{std::mt19937(seed)};
    std::array<int64_t, 5> sizes{};  // n, k, m, vectors, and pairs or problems.
    for (int64_t& size : sizes) size = draw.one_of<int>({1, 3, 8, 16, 64, 200, 1024});
    int64_t& large = sizes[draw.between(0, 4)];
    large = kMaxExtent + draw.one_of<int>({-8, -1, 0, 0, 1});
    Problem problem = dense_problem(sizes[0], sizes[1], sizes[2], sizes[3], draw.type());
    if (draw.one_in(3)) problem.factor[kUp] = {nullptr, 1, problem.n, {}, problem.x.type};
    if (draw.one_in(2)) {
      problem.index = {&aligned, 1, 1, sizes[4]};
    } else if (&large == &sizes[4]) {
      problem.batch[1] = large;
    } else if (draw.one_in(3)) {
      problem.weight = {&aligned, problem.m, 1, {}, problem.x.type};
    }
    const AnyPlan plan = make_plan(shape_of(problem), draw_device(draw));
    EXPECT_TRUE(large <= kMaxExtent || std::holds_alternative<HandOver>(plan));
    EXPECT_GE(workspace_bytes(plan), 0);
  }
  EXPECT_EQ(kernel_for(dense_problem(kMaxExtent, 1, 8, 1, DType::kFloat32)), "warp-shuffle");
}

TEST(Planner, ExplainsAHandOver) {
  const Shape shape = shape_of(dense_problem(8, 0, 8, 1, DType::kFloat32));
  EXPECT_EQ(explain(shape, make_plan(shape, kH100), {kH100}),
            "kernel: aten\nproblem: n=8 k=0 m=8 vectors=1 batch=1\nreason: a size is 0");
}

// A plan that is made again would not keep the mark.
TEST(PlanCache, KeepsEveryNumberOfRowsOfSeveralLayers) {
  const auto for_each_plan = [](auto visit) {
    for (int i = 0; i < 4 * 1024; ++i) {
      const Problem problem = dense_problem(1024 << i % 4, 16, 4096, 1 + i / 4, DType::kBFloat16);
      visit(const_cast<AnyPlan&>(cached_plan(shape_of(problem), kH100)));
    }
  };
  for_each_plan([](AnyPlan& plan) { plan = HandOver{}; });
  for_each_plan([](AnyPlan& plan) { ASSERT_TRUE(std::holds_alternative<HandOver>(plan)); });
}

}  // namespace
}  // namespace lowrank::testing
