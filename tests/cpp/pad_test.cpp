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
    std::array<DeviceMatrix, 2> from;
    std::array<DeviceMatrix, 2> to;
    std::array<pad::Copy, 2> copies;
    for (size_t i = 0; i < copies.size(); ++i) {
      const int rows = draw.size(100);
      const int cols = draw.size(300);
      from[i] = {DType::kFloat16,
                 1,
                 rows,
                 cols,
                 {draw.one_in(4), 1, draw.between(0, 3), draw.between(0, 7)}};
      from[i].randomize(draw.random);
      const int to_rows = rows + draw.between(0, 7);
      to[i] = {DType::kFloat16, 1, to_rows, round_up(cols, 8), {}};
      copies[i] = {from[i].view(), rows, cols, to[i].view().data, to_rows, round_up(cols, 8)};
    }
    pad::launch(copies, {device_});
    for (size_t i = 0; i < copies.size(); ++i) {
      const pad::Copy& copy = copies[i];
      to[i].fetch();
      for (int at = 0; at < copy.to_rows * copy.to_cols; ++at) {
        const int row = at / copy.to_cols;
        const int col = at % copy.to_cols;
        ASSERT_EQ(to[i].at(0, row, col),
                  row < copy.rows && col < copy.cols ? from[i].at(0, row, col) : 0);
      }
    }
  }
}

}  // namespace
}  // namespace lowrank::testing
