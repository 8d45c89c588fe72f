#include "lowrank/kernels/backward/row_norms.h"

#include "device_matrix.h"
#include "draw.h"
#include "on_device.h"
#include "stale_memory.h"

namespace lowrank::testing {
namespace {

using RowNorms = OnDevice;

TEST_F(RowNorms, AreThoseOfTheDenseSumWithEveryKernel) {
  if (!device_.has_tensor_cores()) GTEST_SKIP() << "the kernel needs sm_80";
  for (int seed = 0; seed < case_count(); ++seed) {
    Draw draw{std::mt19937(seed)};
    Problem problem{.n = draw.size(400), .k = draw.size(64), .m = 8 * draw.size(80), .scale = 0.5};
    const DType type = draw.half_type();
    const DType factors = draw.one_in(2) ? type : DType::kFloat32;
    DeviceMatrix weight(type, 1, problem.n, problem.m, {.padding = 8 * draw.between(0, 1)});
    DeviceMatrix a(factors, 1, problem.n, problem.k, {draw.one_in(2)});
    DeviceMatrix b(factors, 1, problem.k, problem.m, {draw.one_in(2)});
    for (DeviceMatrix* operand : {&weight, &a, &b}) operand->randomize(draw.random);
    problem.weight = weight.view();
    problem.factor = {b.view(), a.view()};
    const int64_t count = row_norms::parts_for(problem, device_).value();
    DeviceMatrix parts(DType::kFloat32, 1, count, problem.n, {});
    fill_shared_memory_with_nan(device_);
    row_norms::launch(problem, static_cast<float*>(parts.view().data), {device_});
    parts.fetch();
    for (int row = 0; row < problem.n; ++row) {
      double exact = 0;
      for (int col = 0; col < problem.m; ++col) {
        double element = weight.at(0, row, col);
        for (int i = 0; i < problem.k; ++i)
          element += problem.scale * a.at(0, row, i) * b.at(0, i, col);
        exact += element * element;
      }
      double total = 0;
      for (int part = 0; part < count; ++part) total += parts.at(0, part, row);
      ASSERT_NEAR(total, exact, 1e-4 * exact) << "case " << seed << ", row " << row;
    }
  }
  for (const Kernel& kernel : row_norms::kernels()) EXPECT_NE(kernel.prepared, 0U);
}

}  // namespace
}  // namespace lowrank::testing
