// The kernels around cuBLAS that keep float16's range, whose product is computed on the host here.
#include <algorithm>

#include "device_matrix.h"
#include "draw.h"
#include "lowrank/api.h"
#include "on_device.h"
#include "stale_memory.h"

namespace lowrank::testing {
namespace {

using Float16Fixup = OnDevice;

TEST_F(Float16Fixup, RestoresWhatOverflowedOrUnderflowed) {
  constexpr int kRows = 19;
  struct Range {
    double a;
    double t;
    int rank;  // It decides how many vectors a block takes.
  };
  for (const auto [a_value, t_value, rank] : {Range{1, 1, 37},
                                              {0x1p-14, 0x1p20, 3},
                                              {0x1p-14, 0x1p20, 37},
                                              {0x1p-14, 0x1p20, 256},
                                              {0x1p14, 0x1p-27, 3},
                                              {0x1p14, 0x1p-27, 300},
                                              {0x1p-14, 0x1p20, 1500}}) {
    constexpr int kVectors = 41;
    DeviceMatrix a(DType::kFloat16, 1, kRows, rank, {});
    // In a batch, other problems' vectors may lie between a problem's.
    const Arrangement vectors{true, 1, rank == 3 ? 6 : 0};
    DeviceMatrix t(DType::kFloat32, 1, rank, kVectors, vectors);
    DeviceMatrix narrow(DType::kFloat16, 1, rank, kVectors, vectors);
    DeviceMatrix lost(DType::kFloat32, 1, fp16_fixup::notes_for(kVectors), 1, {});
    DeviceMatrix y(DType::kFloat16, 1, kRows, kVectors, {true});
    a.fill([&](int64_t, int64_t) { return a_value; });
    t.fill([&](int64_t, int64_t vector) { return vector % 3 == 0 ? 0 : t_value; });
    Problem problem{.n = kRows, .k = rank, .vectors = kVectors, .scale = 0.5, .saved = t.view()};
    problem.factor[kUp] = a.view();
    const fp16_fixup::Operands operands{
        narrow.view().data, {}, static_cast<float*>(lost.view().data)};

    fill_shared_memory_with_nan(device_);
    fp16_fixup::launch_narrow(problem, operands, {device_});
    narrow.fetch();
    y.fill([&](int64_t, int64_t vector) { return rank * a_value * narrow.at(0, 0, vector); });
    problem.y = y.view();
    fp16_fixup::launch_mend(problem, operands, {device_});
    y.fetch();
    for (int i = 0; i < kRows * kVectors; ++i) {
      ASSERT_EQ(y.at(0, i % kRows, i / kRows), 0.5 * rank * a_value * t.at(0, 0, i / kRows));
    }
  }
}

// An element of T is tiny because large terms cancel, or because all of its terms are tiny.
TEST_F(Float16Fixup, NotesOnlyALossBeyondTheSumsOwnError) {
  constexpr int kCols = 21;
  DeviceMatrix b(DType::kFloat16, 1, 1, kCols, {});
  DeviceMatrix x(DType::kFloat16, 1, kCols, 2, {true});
  DeviceMatrix t(DType::kFloat32, 1, 1, 2, {true});
  DeviceMatrix narrow(DType::kFloat16, 1, 1, 2, {true});
  DeviceMatrix lost(DType::kFloat32, 1, fp16_fixup::notes_for(2), 1, {});
  b.fill([](int64_t, int64_t) { return 0x1p-10; });
  x.fill([](int64_t, int64_t vector) { return vector == 0 ? 1 : 0x1p-20; });
  t.fill([](int64_t, int64_t) { return 0x1p-26; });
  const Problem problem{.k = 1, .m = kCols, .vectors = 2, .factor = {b.view()}, .saved = t.view()};
  fp16_fixup::launch_narrow(
      problem, {narrow.view().data, x.view(), static_cast<float*>(lost.view().data)}, {device_});
  lost.fetch();
  EXPECT_EQ(lost.at(0, 0, 0), 0);
  EXPECT_EQ(lost.at(0, 1, 0), 0x1p-25);
}

TEST_F(Float16Fixup, FitsEachRankAndRestoresItsSums) {
  for (int seed = 0; seed < case_count(); ++seed) {
    Draw draw{std::mt19937(seed)};
    const fp16_fit::Sizes sizes{draw.between(1, 3), draw.size(1200), draw.size(90), draw.size(30),
                                draw.one_in(2)};
    const auto [batch, rows, n, k, flips] = sizes;
    const auto size_of_rank = [](int64_t rank) {
      return std::ldexp(1, static_cast<int>(rank * 7 % 61) - 30);
    };
    DeviceMatrix ranks(DType::kFloat32, batch, rows, k, {draw.one_in(2), 1, draw.between(0, 3)});
    DeviceMatrix fitted(DType::kFloat16, 1, batch * rows, k, {});
    DeviceMatrix excess(DType::kFloat32, 1, batch, k, {});
    const int64_t largest = draw.between(0, static_cast<int>(rows) - 1);
    ranks.fill([&](int64_t row, int64_t rank) {
      return size_of_rank(rank) * (row == largest ? -1.5 : 0.125);
    });
    const auto factors = [&] { return static_cast<float*>(excess.view().data); };
    fp16_fit::launch_fit(sizes, ranks.view(), fitted.view().data, factors(), {device_});
    fitted.fetch(), excess.fetch();
    ASSERT_TRUE(fitted.surroundings_intact() && excess.surroundings_intact());
    for (int64_t i = 0; i < batch * rows * k; ++i) {
      ASSERT_EQ(fitted.at(0, i / k, i % k), (i / k % rows == largest ? -1.5 : 0.125) * 0x1p14);
      ASSERT_EQ(excess.at(0, i / k / rows, i % k), size_of_rank(i % k) / 0x1p14);
    }

    const int64_t lines = batch * (flips ? k : n);
    const int64_t cols = flips ? n : k;
    DeviceMatrix sums(DType::kFloat32, 1, lines, cols, {});
    DeviceMatrix result(DType::kFloat16, 1, lines, cols, {});
    excess.fill([](int64_t problem, int64_t rank) { return std::ldexp(rank + 1, problem); });
    sums.fill([](int64_t line, int64_t col) { return (line + col) % 7; });
    fp16_fit::launch_restore(sizes, static_cast<float*>(sums.view().data), factors(),
                             result.view().data, {device_});
    result.fetch();
    ASSERT_TRUE(result.surroundings_intact());
    for (int64_t i = 0; i < lines * cols; ++i) {
      const auto [line, col] = std::div(i, cols);
      ASSERT_EQ(result.at(0, line, col),
                sums.at(0, line, col) * excess.at(0, i / (n * k), flips ? line % k : col));
    }
  }
}

}  // namespace
}  // namespace lowrank::testing
