// The emulator lacks this kernel's instructions, so it runs only on a GPU.
#include "lowrank/kernels/base_gemm/base_gemm.h"

#include "device_matrix.h"
#include "on_device.h"

namespace lowrank::testing {
namespace {

using BaseGemm = OnDevice;

// One cluster takes four tiles in turn. Small integers make every sum exact.
TEST_F(BaseGemm, AddsTheAdapterToTheBaseProduct) {
  if (!device_.has_wgmma()) GTEST_SKIP() << "it needs sm_90a";
  constexpr int kRows = 300, kN = 264, kM = 328, kPackedCols = 256;
  for (int variant = 0; variant < 8; ++variant) {
    const int rank = variant < 4 ? 8 : 70;
    const DType type = variant % 2 == 0 ? DType::kBFloat16 : DType::kFloat16;
    std::mt19937 random(variant);
    const auto signs = [&](int rows, int cols, bool column_major = false) {
      DeviceMatrix matrix(type, 1, rows, cols, {column_major});
      matrix.fill([&](int64_t, int64_t) { return static_cast<double>(random() % 3) - 1; });
      return matrix;
    };
    const DeviceMatrix x = signs(kRows, kM), weight = signs(kN, kM, variant % 4 >= 2);
    const DeviceMatrix t = signs(kRows, rank), a = signs(kN, rank), bias = signs(kN, 1);
    DeviceMatrix y(type, 1, kRows, kN, {.guard = 1024});
    const std::vector<char> nan((kRows + kN) * kPackedCols * 2, '\xff');
    const auto workspace = upload(nan.data(), nan.size());
    base_gemm::launch({kRows, kN, rank, kM, x.view(), weight.view(), t.view(), a.view(),
                       bias.view(), 2, y.view().data},
                      {1, kPackedCols, std::ssize(nan)},
                      {device_, Schedule::kPdl, nullptr, workspace.get()});
    y.fetch();
    ASSERT_TRUE(y.surroundings_intact());
    for (int i = 0; i < kRows * kN; i += 7) {
      const int row = i / kN, col = i % kN;
      double sum = bias.at(0, col);
      for (int j = 0; j < kM; ++j) sum += x.at(0, row, j) * weight.at(0, col, j);
      for (int j = 0; j < rank; ++j) sum += 2 * t.at(0, row, j) * a.at(0, col, j);
      ASSERT_EQ(y.at(0, row, col), sum) << "variant " << variant << " at " << row << ", " << col;
    }
  }
}

}  // namespace
}  // namespace lowrank::testing
