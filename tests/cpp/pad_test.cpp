#include "device_matrix.h"
#include "draw.h"
#include "lowrank/api.h"
#include "on_device.h"

namespace lowrank::testing {
namespace {

using Pad = OnDevice;

TEST_F(Pad, CopiesAnyLayoutAndFillsWithZeros) {
  for (int seed = 0; seed < case_count(); ++seed) {
    Draw draw{std::mt19937(seed)};
    const bool rounds = draw.one_in(2);
    const size_t count = draw.one_in(8) ? pad::kCopiesPerLaunch + draw.between(0, 1) : 2;
    std::vector<DeviceMatrix> from(count);
    std::vector<DeviceMatrix> to(count);
    std::vector<pad::Copy> copies(count);
    for (size_t i = 0; i < count; ++i) {
      const int rows = draw.size(100);
      const int cols = draw.size(300);
      const int matrices = draw.between(1, 3);
      from[i] = {rounds ? DType::kFloat32 : DType::kFloat16,
                 matrices,
                 rows,
                 cols,
                 {draw.one_in(4), 1, draw.between(0, 3), draw.between(0, 7)}};
      from[i].randomize(draw.random);
      const int to_rows = rows + draw.between(0, 7);
      const int to_cols = round_up(cols, 8);
      to[i] = {rounds ? DType::kBFloat16 : DType::kFloat16, 1, matrices * to_rows, to_cols, {}};
      copies[i] = {from[i].view(), rows, cols, to[i].view().data, to_rows, to_cols, matrices};
    }
    pad::launch(copies, {device_});
    for (size_t i = 0; i < count; ++i) {
      const pad::Copy& copy = copies[i];
      to[i].fetch();
      for (int at = 0; at < copy.matrices * copy.to_rows * copy.to_cols; ++at) {
        const int line = at / copy.to_cols;
        const int row = line % copy.to_rows;
        const int col = at % copy.to_cols;
        const double wanted =
            row < copy.rows && col < copy.cols ? from[i].at(line / copy.to_rows, row, col) : 0;
        ASSERT_NEAR(to[i].at(0, line, col), wanted, rounds ? std::abs(wanted) * 0x1p-8 : 0);
      }
    }
  }
}

}  // namespace
}  // namespace lowrank::testing
