// The base GEMM under random plans, each after a launch that computes its T.
#include "lowrank/kernels/base_gemm/base_gemm.h"

#include "case.h"
#include "on_device.h"
#include "random_plans.h"

namespace lowrank::testing {
namespace {

class BaseGemm : public OnDevice {
 protected:
  void SetUp() override {
    OnDevice::SetUp();
    if (!IsSkipped() && !device_.has_wgmma()) GTEST_SKIP() << "it needs sm_90a";
  }
};

// Half of the plans have one cluster take all tiles in turn.
base_gemm::Plan random_gemm_plan(Draw& draw, const Shape& shape, Device device, int cols) {
  if (draw.one_in(2)) device.clusters[1] = 1;
  for (int attempt = 0; attempt < 1000; ++attempt) {
    const base_gemm::Config config{cols, 1 + draw.size(base_gemm::kMaxStages - 1), draw.one_in(2)};
    const auto plan = base_gemm::plan_of(shape, device, config);
    if (plan && config.stages <= base_gemm::kMaxStages) return *plan;
  }
  throw std::logic_error("no plan fits");
}

AnyPlan random_down_plan(Draw& draw, const Shape& whole, const Device& device) {
  const Shape shape = down_projection_of(whole);
  for (int attempt = 0; whole.has_tidy_ranks && attempt < 5; ++attempt) {
    if (const auto plan = layer::plan_of_down(shape, device, random_gemm(draw)))
      return PlanOf<layer::Family>{*plan};
  }
  return random_plan(draw, shape, device);
}

Sizes draw_sizes(Draw& draw, const base_gemm::Instance& instance) {
  const bool is_packed = draw.one_in(5);
  const auto pairs = is_packed ? Pairs::kNone : static_cast<Pairs>(draw.between(0, 2));
  const int most_pairs =
      pairs == Pairs::kList ? base_gemm::kMaxListedPairs : base_gemm::kMaxStackedPairs;
  return {
      .n = 8 * draw.size(instance.cols / 3),
      .k = is_packed ? draw.size(100) : 8 * draw.size(draw.one_in(4) ? 20 : 6),
      .m = 1 + draw.size(200),
      .vectors = 1 + (draw.one_in(2) ? draw.size(100) : draw.between(100, 300)),
      .pairs = pairs,
      .slices = !is_packed && pairs != Pairs::kList && draw.one_in(2) ? draw.size(kMaxSlices) : 0,
      .weight = true,
      .half = true,
      .aligned = !is_packed,
      .aligned_result = true,
      .count = draw.one_in(8) ? most_pairs : draw.size(5),
      .in_gemm = true,
      .column_major_weight = instance.column_major};
}

TEST_F(BaseGemm, EveryInstanceIsRight) {
  const int cases = std::max<int>(case_count(), base_gemm::kInstances.size());
  for (int number = 0, seed = 0; number < cases && !HasFailure(); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    const auto& instance = base_gemm::kInstances[number % base_gemm::kInstances.size()];
    Draw draw{std::mt19937(seed)};
    Case problem(draw, draw_sizes(draw, instance));
    const Shape shape = problem.shape();
    if (shape.vector_type != instance.type) continue;
    ++number;
    const base_gemm::Plan plan = random_gemm_plan(draw, shape, device_, instance.cols);
    const AnyPlan down = random_down_plan(draw, shape, device_);
    SCOPED_TRACE(describe(shape, base_gemm::describe(plan)));
    SCOPED_TRACE(explain(down_projection_of(shape), down, {device_}));
    const auto launch_both = [&](const Problem& whole, const Context& context) {
      Problem rest = whole;
      std::vector<Slice> slices(whole.slices.begin(), whole.slices.end());
      for (Slice& slice : slices) slice.rows = 0;
      rest.n = 0;
      rest.slices = slices;
      rest.weight = rest.bias = {};
      launch(rest, down_projection_of(shape), down, context);
      base_gemm::launch(whole, plan, true, context);
    };
    const int64_t bytes = std::max(plan.workspace_bytes, workspace_bytes(down));
    const std::vector<char> first =
        problem.run(launch_both, bytes, device_, Schedule::kCooperative);
    problem.verify(down);
    EXPECT_TRUE(first == problem.run(launch_both, bytes, device_, Schedule::kPdl));
  }
}

}  // namespace
}  // namespace lowrank::testing
