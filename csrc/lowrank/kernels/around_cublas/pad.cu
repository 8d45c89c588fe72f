#include <algorithm>

#include "lowrank/api.h"
#include "lowrank/blocks/row_loader.cuh"
#include "lowrank/runtime/launch.h"

namespace lowrank::pad {
namespace {

constexpr int kThreads = 256;
constexpr int kRows = 4;  // A thread takes one chunk of each of these rows.

__global__ __launch_bounds__(kThreads) void pad_kernel(
    const __grid_constant__ std::array<Copy, 2> copies) {
  const Copy& copy = copies[blockIdx.y];
  const int chunks = copy.to_cols / kLaneCols;
  const int64_t item = int64_t{blockIdx.x} * kThreads + thread_id();
  const int64_t top = item / chunks * kRows;
  const int chunk = static_cast<int>(item % chunks);
  ptx::griddepcontrol_wait();
  if (top >= copy.to_rows) return;
  const AnyLoader<BFloat16> loader{
      {static_cast<const char*>(copy.from.data), copy.from.row_stride * 2},
      copy.from.col_stride * 2};
  const char* rows[kRows];
  Piece<BFloat16> pieces[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i)
    rows[i] = loader.row_at(min(static_cast<int>(top) + i, copy.rows - 1));
  loader.load_any<kRows>(rows, chunk * kLaneCols, copy.cols, pieces);
#pragma unroll
  for (int i = 0; i < kRows && top + i < copy.to_rows; ++i) {
    static_cast<uint4*>(copy.to)[(top + i) * chunks + chunk] =
        top + i < copy.rows ? pieces[i].chunks[0] : uint4{};
  }
}

}  // namespace

void launch(const std::array<Copy, 2>& copies, const Context& context) {
  static const Kernel kernel{ptx::handle_of<pad_kernel>()};
  int64_t items = 0;
  for (const Copy& copy : copies) {
    items = std::max(items, int64_t{ceil_div(copy.to_rows, kRows)} * (copy.to_cols / kLaneCols));
  }
  const dim3 grid(ceil_div<int64_t>(items, kThreads), copies.size());
  launch_kernel(kernel, {.grid = grid, .block = dim3(kThreads), .dependent = true}, context,
                {&copies});
}

}  // namespace lowrank::pad
