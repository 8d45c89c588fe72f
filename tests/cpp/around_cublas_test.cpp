// The short kernels that prepare operands for cuBLAS.
#include "lowrank/api.h"
#include "nonlinearity_reference.h"
#include "on_device.h"
#include "quantized_matrix.h"

namespace lowrank::testing {
namespace {

using Pad = OnDevice;
using Dequantize = OnDevice;
using NonlinearityAlone = OnDevice;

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
      to[i] = {rounds ? DType::kBFloat16 : DType::kFloat16,
               1,
               matrices * to_rows,
               to_cols,
               {.padding = 8 * draw.between(0, 1)}};
      copies[i] = {from[i].view(),
                   rows,
                   cols,
                   to[i].view().data,
                   to_rows,
                   to_cols,
                   matrices,
                   static_cast<int>(to[i].view().row_stride),
                   rounds && draw.one_in(2) ? 0.5F : 1};
    }
    pad::launch(copies, {device_});
    for (size_t i = 0; i < count; ++i) {
      const pad::Copy& copy = copies[i];
      to[i].fetch();
      ASSERT_TRUE(to[i].surroundings_intact());
      for (int at = 0; at < copy.matrices * copy.to_rows * copy.to_cols; ++at) {
        const int line = at / copy.to_cols;
        const int row = line % copy.to_rows;
        const int col = at % copy.to_cols;
        const double wanted = row < copy.rows && col < copy.cols
                                  ? copy.scale * from[i].at(line / copy.to_rows, row, col)
                                  : 0;
        ASSERT_NEAR(to[i].at(0, line, col), wanted, rounds ? std::abs(wanted) * 0x1p-8 : 0);
      }
    }
  }
}

TEST_F(Dequantize, RoundsEachValueOnce) {
  for (int seed = 0; seed < case_count(); ++seed) {
    Draw draw{std::mt19937(seed)};
    const int rows = draw.size(100);
    const int cols = draw.size(700);
    const DType type = draw.type();
    const QuantizedMatrix weight(draw, rows, cols, draw.one_in(2));
    DeviceMatrix dense(type, 1, rows, cols, {.guard = 64});
    dequantize::launch(weight.view(type).data, weight.format(), int64_t{rows} * cols,
                       dense.view().data, type, {device_});
    dense.fetch();
    ASSERT_TRUE(dense.surroundings_intact());
    const double error = traits_of(type).epsilon + 0x1p-24;
    for (int at = 0; at < rows * cols; ++at) {
      const double wanted = weight.at(at / cols, at % cols);
      ASSERT_NEAR(dense.at(0, at / cols, at % cols), wanted, error * std::abs(wanted) + 0x1p-25);
    }
  }
}

TEST_F(NonlinearityAlone, TakesAnyRank) {
  for (int seed = 0; seed < case_count(); ++seed) {
    Draw draw{std::mt19937(seed)};
    const int ranks = seed == 0 ? 20000 : draw.size(3000);
    const int vectors = draw.size(1 + 10000 / ranks);
    const DType type = draw.one_in(2) ? DType::kFloat32 : draw.half_type();
    const RandomNonlinearity reference(draw, ranks, type);
    DeviceMatrix sums(DType::kFloat32, 1, vectors, ranks, {});
    DeviceMatrix result(type, 1, vectors, ranks, {.guard = 64});
    sums.randomize(draw.random);
    nonlinearity::launch({.k = ranks, .vectors = vectors, .nonlinearity = reference.function()},
                         static_cast<const float*>(sums.view().data), result.view().data, type,
                         {device_});
    result.fetch();
    ASSERT_TRUE(result.surroundings_intact());
    for (int vector = 0; vector < vectors; ++vector) {
      std::vector<double> t(ranks);
      std::vector<double> sizes(ranks);
      for (int i = 0; i < ranks; ++i) sizes[i] = std::abs(t[i] = sums.at(0, vector, i));
      reference.apply(t, sizes);
      for (int i = 0; i < ranks; ++i) {
        ASSERT_NEAR(result.at(0, vector, i), t[i],
                    0x1p-20 * sizes[i] + traits_of(type).epsilon * std::abs(t[i]) + 0x1p-24);
      }
    }
  }
}

}  // namespace
}  // namespace lowrank::testing
