// The two kernels around cuBLAS, whose product is computed on the host here.
#include <algorithm>

#include "device_matrix.h"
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
    int rank;  // It decides how many threads take a vector.
  };
  for (const auto [a_value, t_value, rank] : {Range{1, 1, 37},
                                              {0x1p-14, 0x1p20, 3},
                                              {0x1p-14, 0x1p20, 37},
                                              {0x1p-14, 0x1p20, 256},
                                              {0x1p14, 0x1p-27, 3},
                                              {0x1p14, 0x1p-27, 300}}) {
    constexpr int kVectors = 41;
    DeviceMatrix a(DType::kFloat16, 1, kRows, rank, {});
    DeviceMatrix t(DType::kFloat32, 1, rank, kVectors, {true});
    DeviceMatrix narrow(DType::kFloat16, 1, rank, kVectors, {true});
    DeviceMatrix lost(DType::kFloat32, 1, fp16_fixup::notes_for(kVectors), 1, {});
    DeviceMatrix y(DType::kFloat16, 1, kRows, kVectors, {true});
    a.fill([&](int64_t, int64_t) { return a_value; });
    t.fill([&](int64_t, int64_t vector) { return vector % 3 == 0 ? 0 : t_value; });
    Problem problem{.n = kRows, .k = rank, .vectors = kVectors, .scale = 0.5, .saved = t.view()};
    problem.factor[kUp] = a.view();
    const fp16_fixup::Operands operands{narrow.view(), {}, static_cast<float*>(lost.view().data)};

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
      problem, {narrow.view(), x.view(), static_cast<float*>(lost.view().data)}, {device_});
  lost.fetch();
  EXPECT_EQ(lost.at(0, 0, 0), 0);
  EXPECT_EQ(lost.at(0, 1, 0), 0x1p-26);
}

}  // namespace
}  // namespace lowrank::testing
