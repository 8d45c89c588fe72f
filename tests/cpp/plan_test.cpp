// What must hold of every plan, on any device. No GPU is needed.
#include <gtest/gtest.h>

#include <utility>

#include "draw.h"
#include "lowrank/blocks/library_cost.h"
#include "lowrank/dispatch/cards.h"
#include "lowrank/dispatch/route.h"
#include "lowrank/kernels/gemv/cost.h"
#include "lowrank/kernels/gemv/schedule.h"
#include "sound_plans.h"

namespace lowrank::testing {
namespace {

constexpr Device kH100 = std::ranges::find(kCards, "H100", &Card::name)->device;
constexpr Device kT4 = std::ranges::find(kCards, "T4", &Card::name)->device;

Device draw_device(Draw& draw) {
  Device device = kCards.at(draw.between(0, kCards.size() - 1)).device;
  device.cooperative = !draw.one_in(5);
  if (draw.one_in(2)) device.sms = draw.size(200);
  for (int size = 1; int& count : device.clusters) {
    count = std::min(count, device.sms / std::exchange(size, 2 * size));
  }
  return device;
}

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
    expect_sound(shape, plan, device);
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

TEST(Planner, ManyRowsAddsUpManyPartsOfTByALaunchOfTheirOwn) {
  const auto has_sum_launch = [](int64_t k, int split) {
    const Shape shape = shape_of(dense_problem(4096, k, 8192, 64, DType::kBFloat16));
    const many_rows::Config config{.gemm = {GemmConfig{kBand, 64, split}, GemmConfig{64, 64}}};
    return many_rows::plan_of(shape, kH100, config).value().has_sum_launch;
  };
  EXPECT_FALSE(has_sum_launch(48, 8) || has_sum_launch(72, 1));
  EXPECT_TRUE(has_sum_launch(49, 8) && has_sum_launch(72, 2));
}

TEST(Planner, APlainProductAboveRank32StreamsForMoreRowsInFloat16) {
  const auto streams = [](int64_t k, int64_t vectors, DType type) {
    return suits_streaming(shape_of(dense_problem(4096, k, 4096, vectors, type)), kH100);
  };
  EXPECT_TRUE(streams(32, 4096, DType::kBFloat16) && streams(40, 256, DType::kBFloat16) &&
              streams(40, 2048, DType::kFloat16));
  EXPECT_FALSE(streams(40, 257, DType::kBFloat16) || streams(40, 2049, DType::kFloat16));
}

TEST(Planner, OnlyAPlainThinProductGoesToCublasAndALayerOfManyRows) {
  EXPECT_EQ(kernel_for(dense_problem(4096, 32, 4096, 100000, DType::kBFloat16)), "thin");
  EXPECT_EQ(kernel_for(dense_problem(4096, 16, 4096, 100000, DType::kFloat16)), "thin");
  EXPECT_EQ(kernel_for(dense_problem(4096, 64, 4096, 100000, DType::kFloat16)), "aten");
  EXPECT_EQ(kernel_for(dense_problem(4096, 31, 4096, 100000, DType::kBFloat16)), "thin");
  EXPECT_EQ(kernel_for(dense_problem(4096, 64, 4096, 100000, DType::kBFloat16)), "aten");
  Problem problem = dense_problem(4096, 16, 4096, 64, DType::kBFloat16);
  problem.weight = {&aligned, 4096, 1, {}, DType::kBFloat16};
  EXPECT_EQ(kernel_for(problem), "layer");
  EXPECT_EQ(kernel_for(problem, kT4), "aten");
  problem.vectors = layer::kMaxVectors + 1;
  EXPECT_EQ(kernel_for(problem), "aten");
}

TEST(Planner, ANormGetsItsOwnLaunchOnlyForManySumsOfSquares) {
  const auto has_middle_launch = [](int64_t k) {
    Shape shape = shape_of(dense_problem(4096, k, 4096, 64, DType::kBFloat16));
    shape.is_nonlinear = shape.has_norm = true;
    const TmaConfig tile{64, 64, 1, 4};
    return wide::plan_of(shape, kH100, {{tile, tile}}).value().has_middle_launch;
  };
  EXPECT_FALSE(has_middle_launch(1024));
  EXPECT_TRUE(has_middle_launch(1032));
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

}  // namespace
}  // namespace lowrank::testing
