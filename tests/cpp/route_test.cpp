// The routes of the calls that models make, on every card. No GPU is needed.
#include "lowrank/dispatch/route.h"

#include <thread>

#include "draw.h"
#include "lowrank/dispatch/cards.h"
#include "sound_plans.h"

namespace lowrank::testing {
namespace {

constexpr Device card(std::string_view name) {
  return std::ranges::find(kCards, name, &Card::name)->device;
}

constexpr Device kH100 = card("H100");

Matrix rows_of(int64_t cols, DType type) { return {&aligned, cols, 1, {}, type}; }

Problem lora_call(int64_t n, int64_t k, int64_t m, int64_t vectors, DType type = DType::kBFloat16) {
  Problem problem = dense_problem(n, k, m, vectors, type);
  problem.weight = rows_of(m, type);
  return problem;
}

Problem indexed_call(int64_t k, int64_t vectors, int64_t pairs) {
  Problem problem = lora_call(4096, k, 4096, vectors);
  problem.index = {&aligned, 1, 1, pairs};
  for (Matrix& factor : problem.factor) factor.batch_stride[1] = 4096 * k;
  return problem;
}

void quantize(Problem& problem) {
  problem.quantization = {.table = reinterpret_cast<const float*>(&aligned), .block_log2 = 6};
}

// A layer of a transformer with half-precision rows, as PEFT or a server calls it. The problem
// points into `list` and `slices`.
Problem draw_model_call(Draw& draw, std::vector<Pair>& list, std::vector<Slice>& slices) {
  const auto width = [&] {
    return draw.one_of<int>({256, 576, 768, 1024, 2880, 4096, 11008, 28672});
  };
  const int64_t k = draw.one_of<int>({1, 2, 4, 6, 8, 16, 24, 32, 64, 96, 128, 256});
  Problem problem =
      lora_call(width(), k, width(), draw.size(draw.one_in(2) ? 300 : 32768), draw.half_type());
  const DType factors = draw.one_in(2) ? DType::kFloat32 : problem.x.type;
  problem.factor = {rows_of(problem.m, factors), rows_of(k, factors)};
  const Pair pair{{{{&aligned, problem.m, 1}, {&aligned, k, 1}}}, 1, k};
  problem.factor[kDown].batch_stride[1] = k * problem.m;
  problem.factor[kUp].batch_stride[1] = k * problem.n;
  if (draw.one_in(2)) problem.weight = {};
  if (problem.weight.data != nullptr && draw.one_in(3)) quantize(problem);
  if (draw.one_in(3)) problem.add = {&aligned, 1, problem.n, {}, problem.x.type};
  if (draw.one_in(2))
    problem.index = {&aligned, 1, draw.one_in(2) ? 1 : draw.size(static_cast<int>(problem.vectors)),
                     draw.size(600)};
  if (draw.one_in(4)) {
    slices.assign(draw.between(2, 10), {pair, {k * problem.m, k * problem.n}, problem.n});
    problem.slices = slices;
    problem.n *= std::ssize(slices);
    return problem;
  }
  if (problem.index.data != nullptr && draw.one_in(2)) {
    list.assign(problem.index.pairs, pair);
    problem.list = list;
  }
  if (draw.one_in(3)) problem.saved = transposed(rows_of(k, traits_of(factors).saved));
  if (draw.one_in(5)) problem.dropout = {&aligned, 0.1};
  return problem;
}

void expect_sound_route(const Problem& problem, const Device& device) {
  const Route found = route(problem, device);
  if (found.adapter == Adapter::kRounded) {
    Problem rounded = problem;
    for (Matrix& factor : rounded.factor) factor.type = DType::kBFloat16;
    return expect_sound_route(rounded, device);
  }
  if (found.base == Base::kDequantized) {
    EXPECT_GT(problem.vectors,
              device.has_tensor_cores() ? layer::kTileVectors : quantized_gemv::kMaxVectors);
    Problem dense = problem;
    dense.quantization = {};
    return expect_sound_route(dense, device);
  }
  const Plans& plans = *found.plans;
  SCOPED_TRACE(describe(found, {device}));
  expect_sound(plans.rest, plans.adapter, device);
  EXPECT_EQ(plan_if<generic::Family>(plans.adapter), nullptr);
  EXPECT_TRUE(!plans.rest.indexed || found.adapter == Adapter::kKernel ||
              found.adapter == Adapter::kSlices);
  EXPECT_EQ(found.base == Base::kNone, problem.weight.data == nullptr);
  EXPECT_TRUE(found.base != Base::kGemm || (device.has_wgmma() && plans.rest.is_down_only()));
  expect_sound(base_layer_of(plans.whole), plans.base_layer, device);
  EXPECT_TRUE(found.base != Base::kCublasFirst || problem.add.data == nullptr);
  EXPECT_TRUE(!plans.rest.drops || found.adapter == Adapter::kKernel);
  if (found.adapter != Adapter::kSlices) return;
  Problem slice = problem;
  slice.n = problem.slices[0].rows;
  slice.slices = {};
  slice.weight = {};
  slice.quantization = {};
  expect_sound_route(slice, device);
}

TEST(Route, EveryCallOfAModelHasATunedOneThatFitsEachCard) {
  for (const Card& card : kCards) {
    for (unsigned seed = 0; seed < 4000 && !HasFailure(); ++seed) {
      SCOPED_TRACE(std::string(card.name) + ", seed " + std::to_string(seed));
      Draw draw{std::mt19937(seed)};
      std::vector<Pair> list;
      std::vector<Slice> slices;
      expect_sound_route(draw_model_call(draw, list, slices), card.device);
    }
  }
}

TEST(Route, TheBaseLayerGoesWhereItIsQuickest) {
  Problem problem = lora_call(4096, 16, 4096, 8);
  EXPECT_EQ(route(problem, kH100).base, Base::kInKernel);
  problem.saved = transposed(rows_of(16, DType::kBFloat16));
  EXPECT_EQ(route(problem, kH100).base, Base::kInKernel);
  problem.vectors = layer::kMaxVectors + 1;
  EXPECT_NE(route(problem, kH100).base, Base::kInKernel);
  problem.vectors = 8192;
  EXPECT_EQ(route(problem, kH100).base, Base::kGemm);
  EXPECT_NE(plan_if<thin::Family>(route(problem, kH100).plans->adapter), nullptr);
  problem.add = problem.y;
  problem.add.data = &aligned;
  EXPECT_EQ(route(problem, kH100).base, Base::kCublasLast);
}

// So a result has the same bits with and without gradients.
TEST(Route, DoesNotDependOnWhetherTheDownProjectionIsSaved) {
  for (const Card& card : kCards) {
    for (unsigned seed = 0; seed < 1000 && !HasFailure(); ++seed) {
      Draw draw{std::mt19937(seed)};
      std::vector<Pair> list;
      std::vector<Slice> slices;
      Problem problem = draw_model_call(draw, list, slices);
      if (problem.saved.data == nullptr) continue;
      const std::string saving = describe(route(problem, card.device), {card.device});
      problem.saved = {};
      EXPECT_EQ(saving, describe(route(problem, card.device), {card.device}));
    }
  }
}

TEST(Route, A4BitWeightIsCopiedOnlyForManyVectors) {
  const auto base = [](int64_t m, int64_t vectors, const Device& device = kH100) {
    Problem problem = lora_call(4096, 16, m, vectors);
    quantize(problem);
    return route(problem, device).base;
  };
  EXPECT_EQ(base(4096, layer::kTileVectors), Base::kInKernel);
  EXPECT_EQ(base(4096, layer::kMaxVectors + 1), Base::kDequantized);
  EXPECT_EQ(base(4099, quantized_gemv::kMaxVectors), Base::kKernelFirst);
  EXPECT_EQ(base(4099, quantized_gemv::kMaxVectors + 1), Base::kDequantized);
  EXPECT_EQ(base(4096, 1,
                 {.sms = 40,
                  .shared_per_sm = 65536,
                  .shared_per_block = 65536,
                  .arch = 75,
                  .gigabytes_per_second = 320}),
            Base::kKernelFirst);
}

TEST(Route, WithoutWgmmaARankAbove64GoesInsideTheBaseLayerUpTo8Rows) {
  const auto is_inside = [](int64_t k, int64_t rows) {
    return route(lora_call(8192, k, 8192, rows), card("A100")).base == Base::kInKernel;
  };
  EXPECT_TRUE(is_inside(72, 8) && is_inside(64, 9));
  EXPECT_FALSE(is_inside(72, 9));
}

TEST(Route, RanksUpTo256GoInsideTheBaseLayer) {
  EXPECT_EQ(route(lora_call(8192, 256, 8192, 2), kH100).base, Base::kInKernel);
  EXPECT_EQ(route(lora_call(8192, 257, 8192, 2), kH100).base, Base::kCublasFirst);
  EXPECT_EQ(route(lora_call(8192, 256, 1024, 16384), kH100).base, Base::kGemm);
  EXPECT_EQ(route(lora_call(8192, 257, 1024, 16384), kH100).base, Base::kCublasLast);
}

TEST(Route, ALargeRankLeavesTheLayerKernelWhereItCannotHide) {
  const auto is_inside = [](int64_t k, int64_t vectors, int64_t pairs) {
    return route(indexed_call(k, vectors, pairs), kH100).base == Base::kInKernel;
  };
  EXPECT_TRUE(is_inside(16, 64, 8) && is_inside(128, 8, 1));
  EXPECT_FALSE(is_inside(256, 64, 1) || is_inside(256, 8, 8));
}

// Two waves of blocks stream such a weight, and each has long enough to hide its adapters.
TEST(Route, ManyAdaptersStayInsideALargeLayer) {
  for (const auto& [vectors, pairs] : {std::pair{8, 8}, {32, 16}, {64, 16}}) {
    Problem problem = lora_call(28672, 16, 4096, vectors);
    problem.index = {&aligned, 1, 1, pairs};
    for (const Device& device : {kH100, card("H200")})
      EXPECT_EQ(route(problem, device).base, Base::kInKernel);
  }
}

TEST(Route, CublasAddsInPlaceWhereTheFactorsOutweighTheVectors) {
  const auto adapter = [](int64_t k) {
    return route(lora_call(14976, k, 5056, 258), card("B200")).adapter;
  };
  EXPECT_EQ(adapter(64), Adapter::kCublas);
  EXPECT_EQ(adapter(16), Adapter::kKernel);
}

TEST(Route, AnOddRankIsPaddedOnlyWhereThatAlignsAProduct) {
  const auto pads = [](int64_t n, int64_t m) {
    return route(dense_problem(n, 143, m, 2000, DType::kBFloat16), kH100).pads_rank;
  };
  EXPECT_TRUE(pads(1232, 5125) && pads(1229, 5128));
  EXPECT_FALSE(pads(1229, 5125));
}

TEST(Route, OddSizesStreamUnlessLongColumnsOfXMustBeGathered) {
  Problem problem = dense_problem(24484, 3, 3336, 398, DType::kBFloat16);
  EXPECT_EQ(route(problem, kH100).adapter, Adapter::kKernel);
  problem = dense_problem(160, 40, 7632, 440, DType::kBFloat16);
  problem.x.row_stride = 440, problem.x.col_stride = 1;
  EXPECT_EQ(route(problem, kH100).adapter, Adapter::kCublas);
}

TEST(Route, ALayerMayHaveAnySizeOf0) {
  for (int sizes = 1; sizes < 16; ++sizes) {
    const auto size = [&](int bit) { return (sizes >> bit & 1) != 0 ? 0 : 64; };
    for (const int pairs : {0, 3}) {
      Problem problem = lora_call(size(0), size(1), size(2), size(3));
      if (pairs > 0) problem.index = {&aligned, 1, 1, pairs};
      EXPECT_NE(route(problem, kH100).base, Base::kGemm);
    }
  }
}

TEST(Route, TheBaseGemmTakes32StackedOr16ListedPairs) {
  const auto takes = [](int pairs, bool is_list) {
    Problem problem = indexed_call(16, 2048, pairs);
    const std::vector<Pair> list(pairs, {{{{&aligned, 4096, 1}, {&aligned, 16, 1}}}, 1, 16});
    if (is_list) problem.list = list;
    return base_gemm::quickest_plan(shape_of(problem), kH100).has_value();
  };
  EXPECT_TRUE(takes(32, false) && takes(16, true));
  EXPECT_FALSE(takes(33, false) || takes(17, true));
}

// A tile of the GEMM takes steps for each pair that it has rows of.
TEST(Route, RunsOfAnIndexMakeTheBaseGemmPay) {
  Problem problem = indexed_call(16, 4096, 32);
  EXPECT_NE(route(problem, kH100).base, Base::kGemm);
  problem.index.has_runs = true;
  EXPECT_EQ(route(problem, kH100).base, Base::kGemm);
}

TEST(Route, AStackIsCopiedWhereItsLayoutIsSlowAndMuchOfItIsRead) {
  const auto copies = [](int64_t k, int64_t vectors, int64_t row_stride, int64_t col_stride) {
    Problem problem = dense_problem(4096, k, 4096, vectors, DType::kBFloat16);
    problem.index = {&aligned, 1, 1, 96};
    problem.factor[kUp] = {&aligned, row_stride, col_stride, {}, DType::kBFloat16};
    return route(problem, kH100).adapter == Adapter::kRounded;
  };
  EXPECT_TRUE(copies(16, 32, 1536, 96) && copies(40, 15360, 1, 4096));
  EXPECT_FALSE(copies(16, 31, 1536, 96) || copies(40, 15359, 1, 4096) ||
               copies(32, 15360, 1, 4096));
}

TEST(Route, Float32FactorsAreRoundedForManyVectorsOfALargeRank) {
  const auto rounds = [](int64_t k, int64_t vectors, int64_t pairs, DType x = DType::kBFloat16) {
    Problem problem = lora_call(4096, k, 4096, vectors, x);
    problem.factor = {rows_of(4096, DType::kFloat32), rows_of(k, DType::kFloat32)};
    if (pairs > 0) problem.index = {&aligned, 1, 1, pairs};
    return route(problem, kH100).adapter == Adapter::kRounded;
  };
  EXPECT_TRUE(rounds(33, 129, 0) && rounds(65, 129, 2) && rounds(128, 512, 8) &&
              rounds(33, 2048, 2));
  EXPECT_FALSE(rounds(32, 2048, 0) || rounds(64, 2047, 2));
  EXPECT_FALSE(rounds(64, 129, 2) || rounds(65, 128, 0) || rounds(128, 511, 8));
  EXPECT_FALSE(rounds(128, 512, 0, DType::kFloat16));
}

bool has_backward_kernels(int64_t n, int64_t k, int64_t vectors, DType half = DType::kBFloat16,
                          const Device& device = kH100, std::optional<DType> factors = {}) {
  const BackwardProblem problem{
      .n = n,
      .k = k,
      .m = 4096,
      .vectors = vectors,
      .factor = {rows_of(4096, factors.value_or(half)), rows_of(k, factors.value_or(half))},
      .dy = transposed(rows_of(n, half)),
      .dx = &aligned};
  return route(problem, device).by_kernels;
}

TEST(Route, ABackwardWorkspaceHasAtMost128PartsOfEachSum) {
  EXPECT_TRUE(has_backward_kernels(32768, 16, 8192));
  EXPECT_FALSE(has_backward_kernels(32776, 16, 8192));
}

TEST(Route, CublasTakesPlainGradientsAboveRank32OrBelow32RowsAboveRank16) {
  EXPECT_TRUE(has_backward_kernels(4096, 32, 32) && has_backward_kernels(4096, 16, 31));
  EXPECT_FALSE(has_backward_kernels(4096, 40, 32) || has_backward_kernels(4096, 24, 31));
}

TEST(Route, WithoutWgmmaCublasTakesLargeFloat16GradientsAboveRank16) {
  const Device a100 = card("A100");
  const auto by_kernels = [](int64_t k, int64_t vectors, const Device& device) {
    return has_backward_kernels(4096, k, vectors, DType::kFloat16, device);
  };
  EXPECT_TRUE(by_kernels(16, 2048, a100) && by_kernels(24, 2047, a100) &&
              by_kernels(64, 2048, kH100));
  EXPECT_FALSE(by_kernels(24, 2048, a100));
  EXPECT_TRUE(by_kernels(40, 511, a100));
  EXPECT_FALSE(by_kernels(40, 512, a100));
}

TEST(Route, WithoutWgmmaCublasTakesLargeGradientsOfRoundedFactorsAboveRank32) {
  const auto by_kernels = [](int64_t k, int64_t vectors, DType half) {
    return has_backward_kernels(4096, k, vectors, half, card("A100"), DType::kFloat32);
  };
  EXPECT_TRUE(by_kernels(32, 2048, DType::kBFloat16) && by_kernels(40, 2047, DType::kBFloat16) &&
              by_kernels(40, 2048, DType::kFloat16));
  EXPECT_FALSE(by_kernels(40, 2048, DType::kBFloat16));
}

TEST(Route, ACardBeforeTuringGetsAten) {
  const Route found = route(lora_call(4096, 16, 4096, 8), {.arch = 70});
  EXPECT_TRUE(found.adapter == Adapter::kAten && found.base == Base::kNone && !found.masks_x);
}

TEST(Route, TheBackwardPassHasItsOwn) {
  const DType half = DType::kBFloat16;
  BackwardProblem problem{.n = 4096,
                          .k = 16,
                          .m = 4096,
                          .vectors = 8192,
                          .factor = {rows_of(4096, half), rows_of(16, half)},
                          .weight = rows_of(4096, half),
                          .dy = {&aligned, 0, 0, {}, half},
                          .x = transposed(rows_of(4096, half)),
                          .t = transposed(rows_of(16, half)),
                          .gradient = {&aligned, &aligned},
                          .dx = &aligned};
  for (const auto& [name, device] : kCards) {
    const BackwardRoute found = route(problem, device);
    ASSERT_EQ(found.by_kernels, device.has_tensor_cores()) << name;
    if (!found.by_kernels) continue;
    EXPECT_TRUE(found.copies_dy && !found.copies_x) << name;
    EXPECT_EQ(found.base, device.has_wgmma() ? Base::kGemm : Base::kCublasLast) << name;
    for (const backward::Pass& pass : found.plans->passes.pass)
      EXPECT_TRUE(!pass.staged || pass.staged->shared_bytes <= device.shared_per_block) << name;
  }
  problem.k = kMaxSmallRank + 8;
  EXPECT_FALSE(route(problem, kH100).by_kernels);
}

TEST(Route, IsRememberedForEveryNumberOfRowsOfSeveralLayers) {
  const auto route_of = [](int i) {
    return route(dense_problem(1024 << i % 4, 16, 4096, 1 + i / 4, DType::kBFloat16), kH100);
  };
  // A new thread's memory is not already full of the other tests' routes.
  std::jthread([&] {
    std::vector<Route> first(4096);
    for (int i = 0; i < std::ssize(first); ++i) first[i] = route_of(i);
    for (int i = 0; i < std::ssize(first); ++i) ASSERT_TRUE(route_of(i).plans == first[i].plans);
  }).join();
}

}  // namespace
}  // namespace lowrank::testing
