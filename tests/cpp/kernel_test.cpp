// The kernels against a float64 reference, under the planner's plans and random ones: on a GPU, and
// in the emulator.
#include <algorithm>

#include "case.h"
#include "lowrank/kernels/gemv/instances.h"
#include "lowrank/kernels/gemv/schedule.h"
#include "on_device.h"
#include "random_plans.h"

namespace lowrank::testing {
namespace {

bool has_run(const Kernel& kernel) { return kernel.prepared != 0; }

template <class Family>
bool have_all_run() {
  return std::ranges::all_of(Family::kernels(), has_run);
}

Pairs draw_pairs(Draw& draw) { return static_cast<Pairs>(draw.between(0, 2)); }

Sizes small_batch(Draw& d) {
  return {d.size(40), d.size(20), d.size(40), d.size(12), 1 + d.size(150)};
}

Sizes indexed(Draw& d) {
  return {.n = d.size(300),
          .k = d.size(70),
          .m = d.size(300),
          .vectors = d.size(400),
          .pairs = d.one_in(2) ? Pairs::kStack : Pairs::kList};
}

Sizes aligned_adapters(Draw& d) {
  const Pairs pairs = draw_pairs(d);
  return {.n = d.size(600),
          .k = 8 * d.size(20),
          .m = 8 * d.size(200),
          .vectors = d.size(200),
          .pairs = pairs,
          .slices = pairs == Pairs::kNone || (pairs == Pairs::kStack && d.one_in(2))
                        ? d.between(1, 3)
                        : 0,
          .half = true,
          .aligned = true};
}

Sizes thin(Draw& d) {
  const Pairs pairs = draw_pairs(d);
  const bool is_long = d.one_in(8);  // It may have more than one window of the index.
  const int slices = pairs != Pairs::kList && d.one_in(3) ? d.between(1, 3) : 0;
  return {.n = 8 * d.size(is_long ? 2 : 200),
          .k = 8 * d.size(is_long ? 1 : 8),
          .m = 8 * d.size(is_long ? 2 : 200),
          .vectors = is_long ? d.between(300, 9000) : d.size(300),
          .pairs = pairs,
          .slices = slices,
          .half = true,
          .drops = slices == 0 && d.one_in(4),
          .aligned = true,
          .aligned_result = true};
}

Sizes few_rows(Draw& d) {
  Sizes sizes = thin(d);
  sizes.vectors = d.size(d.one_in(4) ? few_rows::kMaxVectors : 40);
  sizes.drops = false;
  return sizes;
}

Sizes many_rows(Draw& d) {
  const bool drops = d.one_in(4);
  return {.n = d.size(700),
          .k = d.size(150),
          .m = drops ? 8 * d.size(90) : d.size(700),
          .vectors = 16 + d.size(300),
          .pairs = draw_pairs(d),
          .half = true,
          .drops = drops};
}

// The rows of A start anywhere, unless the rank is a multiple of 8.
Sizes wide(Draw& d) {
  return {.n = 8 * d.size(50),
          .k = d.one_in(3) ? 8 * d.size(80) : d.size(640),
          .m = 8 * d.size(d.one_in(4) ? 300 : 60),
          .vectors = 1 + d.size(200),
          .half = true,
          .aligned = true,
          .aligned_result = true};
}

Sizes thousands_of_rows(Draw& d) {
  return {d.size(9), d.size(9), d.size(9), d.between(500, 5000), 1, Pairs::kStack, 0, false, true};
}

Sizes layer(Draw& d) {
  const Pairs pairs = draw_pairs(d);
  const bool has_tiles = d.one_in(5);
  const int slices = pairs != Pairs::kList && d.one_in(2) ? d.between(1, 4) : 0;
  return {.n = d.size(has_tiles ? 150 : 500),
          .k = d.one_in(4) ? d.between(60, 260) : d.size(64),
          .m = d.size(has_tiles ? 400 : 1200),
          .vectors = has_tiles ? d.between(65, 200) : d.size(64),
          .pairs = pairs,
          .slices = slices,
          .weight = true,
          .half = true,
          .summed = slices > 0 && pairs == Pairs::kNone && d.one_in(2)};
}

// The staged kernels need an aligned result.
Sizes aligned_layer(Draw& d) {
  Sizes sizes = layer(d);
  sizes.n = round_up(sizes.n, 8);
  sizes.aligned_result = true;
  return sizes;
}

Sizes quantized_layer(Draw& d) {
  Sizes sizes = d.one_in(3) ? layer(d) : aligned_layer(d);
  sizes.m = round_up(sizes.m, d.one_in(4) ? 32 : 64);
  sizes.quantized = true;
  return sizes;
}

Sizes quantized_base(Draw& d) {
  return {.n = d.size(100),
          .k = 0,
          .m = d.size(1500),
          .vectors = d.size(quantized_gemv::kMaxVectors),
          .weight = true,
          .quantized = true};
}

Sizes bottleneck(Draw& d) {
  Sizes sizes = d.one_in(3)   ? Sizes{d.size(300), d.size(2000), d.size(300), d.size(20)}
                : d.one_in(2) ? wide(d)
                              : few_rows(d);
  sizes.pairs = Pairs::kNone;
  sizes.slices = 0;
  sizes.nonlinear = true;
  return sizes;
}

Sizes down_only(Draw& d) {
  Sizes sizes = d.one_in(5)   ? wide(d)
                : d.one_in(2) ? thin(d)
                : d.one_in(3) ? indexed(d)
                              : many_rows(d);
  sizes.n = sizes.slices = 0;
  return sizes;
}

// Each of the sizes that count something is near a limit of the planners, so that several are
// crossed at once. The others are small.
Sizes near_limits(Draw& d) {
  const Pairs pairs = d.one_in(4) ? Pairs::kNone : d.one_in(2) ? Pairs::kStack : Pairs::kList;
  const int step = d.one_in(4) ? 1 : 8;
  const int vectors = d.around({1, gemv::kTensorVectors, layer::kTileVectors, kMaxTileVectors,
                                kSearchWindow, kSearchWindow, gemv::kMaxVectors, thin::kMaxWindow});
  const bool has_slices = pairs != Pairs::kList && d.one_in(3);
  const bool weight = vectors < 2 * layer::kMaxVectors && d.one_in(3);
  return {.n = step * d.size(3),
          .k = vectors > gemv::kMaxVectors / 2 && !d.one_in(4)
                   ? 8
                   : d.around({8, 16, 32, kMaxSmallRank}, step),
          .m = step * d.size(3),
          .vectors = vectors,
          .pairs = pairs,
          .slices = has_slices ? std::min(kMaxSlices, d.around({1, kMaxSlices})) : 0,
          .weight = weight,
          .half = !d.one_in(5),
          .drops = !has_slices && !weight && step == 8 && d.one_in(5),
          .aligned = step == 8,
          .aligned_result = step == 8,
          .count = d.around({1, 8, kPairsPerLaunch, kPairsPerLaunch, 2 * kPairsPerLaunch,
                             kSearchWindow, thin::kMaxPairs})};
}

// Only row-major factors have kernels for an index, and for several vectors only aligned ones.
Sizes gemv_sizes(Draw& d) {
  const int vectors = d.one_in(3) ? 1 : d.between(2, 16);
  if (d.one_in(4)) {
    const int multiple = d.one_in(3) ? 1 : 8;
    const int k = multiple * d.size(320 / multiple);
    return {.n = d.size(20000 / k),
            .k = k,
            .m = multiple * d.size(20000 / multiple / k),
            .vectors = vectors,
            .pairs = Pairs::kStack,
            .aligned = !d.one_in(3)};
  }
  const int k = d.size(d.one_in(4) ? 3000 : 200);
  const int most = std::min(3000, 100000 / k);
  return {d.size(most), k, d.size(most), vectors};
}

class Kernels : public OnDevice {
 protected:
  // Both schedules must give the same bits.
  void check(Case& problem, const AnyPlan& plan) {
    if (std::holds_alternative<HandOver>(plan)) return;
    SCOPED_TRACE(explain(problem.shape(), plan, {device_}));
    const std::vector<char> first = problem.run(plan, device_, Schedule::kCooperative);
    problem.verify(plan);
    EXPECT_TRUE(first == problem.run(plan, device_, Schedule::kPdl));
  }

  // An even number runs the planner's own plan, if it has one.
  void check_case(unsigned number, Sizes (*draw_sizes)(Draw&)) {
    SCOPED_TRACE("case " + std::to_string(number));
    Draw draw{std::mt19937(number)};
    Sizes sizes = draw_sizes(draw);
    if (draw.one_in(5) && !sizes.half) sizes.n = sizes.m = std::min(sizes.n, sizes.m);
    Case problem(draw, sizes);
    const AnyPlan own = make_plan(problem.shape(), device_);
    const bool keeps = number % 2 == 0 && !std::holds_alternative<HandOver>(own);
    check(problem, keeps ? own : random_plan(draw, problem.shape(), device_));
  }

  void check_cases(unsigned seed, Sizes (*draw_sizes)(Draw&), int share = 1) {
    const int cases = case_count() / share;
    for (int i = 0; i < cases && !HasFailure(); ++i) check_case(seed * 100000 + i, draw_sizes);
  }
};

class EveryInstanceRuns : public Kernels {
 protected:
  void SetUp() override {
    Kernels::SetUp();
    if (!IsSkipped() && !device_.has_wgmma()) GTEST_SKIP() << "some instances need sm_90a";
  }

  // There are too many instances to run all plans until each has come up. So only one that has a
  // new instance is run.
  template <class Family>
  void check_until_all_have_run(Sizes (*draw_sizes)(Draw&), auto draw_plan) {
    const auto is_new = [](size_t row) { return !has_run(Family::kernels()[row]); };
    for (int i = 0; i < 5000 && !HasFailure() && !have_all_run<Family>(); ++i) {
      SCOPED_TRACE("case " + std::to_string(i));
      Draw draw{std::mt19937(i)};
      const Sizes sizes = draw_sizes(draw);
      // racecheck takes seconds for each of these, and only a sort has an instance for them.
      if (sizes.vectors > 300 && !std::is_same_v<Family, many_rows::Family>) continue;
      Case problem(draw, sizes);
      for (int attempt = 0; attempt < 50; ++attempt) {
        const auto plan = draw_plan(draw, problem.shape(), device_);
        if (plan && std::ranges::any_of(instances_of(problem.shape(), *plan), is_new)) {
          check(problem, PlanOf<Family>{*plan});
        }
      }
    }
    expect_all_have_run<Family>();
  }

  template <class Family>
  void check_own_plans_until_all_have_run(Sizes (*draw_sizes)(Draw&)) {
    for (int i = 0; i < 300 && !HasFailure() && !have_all_run<Family>(); ++i) {
      Draw draw{std::mt19937(i)};
      Case problem(draw, draw_sizes(draw));
      if (const auto plan = Family::plan(problem.shape(), device_))
        check(problem, PlanOf<Family>{*plan});
    }
    expect_all_have_run<Family>();
  }

 private:
  template <class Family>
  static void expect_all_have_run() {
    for (size_t row = 0; row < Family::kernels().size(); ++row)
      EXPECT_TRUE(has_run(Family::kernels()[row])) << "instance " << row;
  }

  std::vector<size_t> instances_of(const Shape& shape, const gemv::Plan& plan) const {
    std::vector<size_t> rows;
    for (const Schedule schedule : {Schedule::kCooperative, Schedule::kPdl}) {
      const gemv::Launches all = launches_of(shape, plan, {device_, schedule});
      const bool eager = schedule == Schedule::kCooperative;
      for (const gemv::Launch& one : std::span(all.launch).first(all.count)) {
        rows.push_back(find_instance(shape, plan, one.first, one.last, eager).value());
      }
    }
    return rows;
  }

  // Of a family with one launch.
  static std::vector<int> instances_of(const Shape& /*shape*/, const auto& plan) {
    return {plan.instance};
  }

  static std::vector<int> instances_of(const Shape& /*shape*/, const layer::Plan& plan) {
    return {plan.down_instance, plan.base_instance};
  }

  static std::vector<int> instances_of(const Shape& /*shape*/, const wide::Plan& plan) {
    return {plan.instance[kDown], plan.instance[kUp]};
  }

  static std::vector<int> instances_of(const Shape& /*shape*/, const many_rows::Plan& plan) {
    const bool sorts = plan.vectors[kDown].grouping == Grouping::kSorted;
    return {plan.instance[kDown], plan.instance[kUp],
            sorts ? plan.sort_instance : plan.instance[kUp],
            plan.has_sum_launch ? many_rows::kSumInstance : plan.instance[kUp]};
  }
};

TEST_F(Kernels, OneVector) {
  check_cases(1, [](Draw& d) { return Sizes{d.size(3000), d.size(300), d.size(3000)}; });
}

TEST_F(Kernels, OneLongVector) {
  check_cases(2, [](Draw& d) { return Sizes{d.size(40000), d.size(9), d.size(40000)}; });
}

TEST_F(Kernels, LargeRank) {
  check_cases(3, [](Draw& d) { return Sizes{d.size(40), d.size(14000), d.size(40), d.size(5)}; });
}

TEST_F(Kernels, SeveralVectors) {
  check_cases(4, [](Draw& d) { return Sizes{d.size(900), d.size(150), d.size(1500), d.size(40)}; });
}

TEST_F(Kernels, Batches) { check_cases(5, small_batch); }

TEST_F(Kernels, Indexed) { check_cases(6, indexed); }

// Aligned rows are rare by chance, and only they have kernels that search an index or take slices.
TEST_F(Kernels, AlignedAdapters) { check_cases(11, aligned_adapters); }

TEST_F(Kernels, FewRows) { check_cases(13, few_rows); }

TEST_F(Kernels, Thin) { check_cases(12, thin); }

// The rows of A are not whole chunks.
TEST_F(Kernels, ThinWithAnyRank) {
  check_cases(
      16,
      [](Draw& d) {
        Sizes sizes = thin(d);
        sizes.k = d.size(sizes.k);
        return sizes;
      },
      2);
}

TEST_F(Kernels, Wide) { check_cases(14, wide); }

TEST_F(Kernels, ManyRows) { check_cases(7, many_rows); }

TEST_F(Kernels, ThousandsOfIndexedRows) { check_cases(8, thousands_of_rows, 6); }

TEST_F(Kernels, Layer) { check_cases(9, layer); }

TEST_F(Kernels, AlignedLayer) { check_cases(15, aligned_layer); }

TEST_F(Kernels, QuantizedLayer) { check_cases(19, quantized_layer); }

TEST_F(Kernels, QuantizedBaseLayer) { check_cases(20, quantized_base); }

TEST_F(Kernels, Bottleneck) { check_cases(21, bottleneck); }

TEST_F(Kernels, Slices) {
  check_cases(10, [](Draw& d) {
    return Sizes{.n = d.size(300),
                 .k = d.size(70),
                 .m = d.size(500),
                 .vectors = d.size(100),
                 .pairs = d.one_in(2) ? Pairs::kStack : Pairs::kNone,
                 .slices = d.between(1, kMaxSlices),
                 .half = true};
  });
}

TEST_F(Kernels, DownProjectionAlone) { check_cases(18, down_only); }

TEST_F(Kernels, SeveralLimitsAtOnce) { check_cases(17, near_limits); }

TEST_F(EveryInstanceRuns, SmallBatch) {
  check_own_plans_until_all_have_run<small_batch::Family>(small_batch);
}

TEST_F(EveryInstanceRuns, Generic) { check_own_plans_until_all_have_run<generic::Family>(indexed); }

TEST_F(EveryInstanceRuns, Gemv) {
  check_until_all_have_run<gemv::Family>(gemv_sizes, random_gemv_plan);
}

TEST_F(EveryInstanceRuns, Thin) { check_until_all_have_run<thin::Family>(thin, random_thin_plan); }

TEST_F(EveryInstanceRuns, FewRows) {
  check_until_all_have_run<few_rows::Family>(few_rows, random_few_rows_plan);
}

TEST_F(EveryInstanceRuns, Wide) { check_until_all_have_run<wide::Family>(wide, random_wide_plan); }

TEST_F(EveryInstanceRuns, Layer) {
  check_until_all_have_run<layer::Family>(
      [](Draw& d) { return d.one_in(2) ? aligned_layer(d) : quantized_layer(d); },
      random_layer_plan);
}

TEST_F(EveryInstanceRuns, QuantizedGemv) {
  check_own_plans_until_all_have_run<quantized_gemv::Family>(quantized_base);
}

TEST_F(EveryInstanceRuns, ManyRows) {
  check_until_all_have_run<many_rows::Family>(
      [](Draw& d) {
        return d.one_in(8)   ? thousands_of_rows(d)
               : d.one_in(8) ? down_only(d)
               : d.one_in(2) ? aligned_adapters(d)
                             : many_rows(d);
      },
      random_many_rows_plan);
}

}  // namespace
}  // namespace lowrank::testing
