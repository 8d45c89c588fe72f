#include <algorithm>
#include <bit>

#include "lowrank/api.h"
#include "lowrank/blocks/row_loader.cuh"
#include "lowrank/runtime/launch.h"

namespace lowrank::pad {
namespace {

constexpr int kThreads = 256;
constexpr int kRows = 4;  // A thread takes one chunk of each of these rows.

using Copies = std::array<Copy, kCopiesPerLaunch>;

// Without a scale, half-precision elements are only moved, so one type stands for both.
template <class T>
__global__ __launch_bounds__(kThreads) void pad_kernel(const __grid_constant__ Copies copies) {
  const Copy& copy = copies[blockIdx.y];
  const int chunks = copy.to_cols / kLaneCols;
  const int64_t own = int64_t{blockIdx.x} * kThreads + thread_id();
  const int64_t items = int64_t{chunks} * ceil_div(copy.to_rows, kRows);
  // Neighbouring threads read neighbouring elements, which in some stacks are of different
  // matrices.
  const bool is_interleaved = copy.from.batch_stride[1] == 1;
  const int64_t inner = is_interleaved ? copy.matrices : items;
  const int64_t outer = own / inner;
  const int64_t matrix = is_interleaved ? own - outer * inner : outer;
  const int64_t item = is_interleaved ? outer : own - outer * inner;
  const auto group = static_cast<int>(item / chunks);
  const auto chunk = static_cast<int>(item - int64_t{group} * chunks);
  const int top = group * kRows;
  ptx::griddepcontrol_wait();
  if (own >= items * copy.matrices) return;
  constexpr int64_t kSize = sizeof(T);
  const AnyLoader<T> loader{
      {static_cast<const char*>(copy.from.data) + matrix * copy.from.batch_stride[1] * kSize,
       copy.from.row_stride * kSize},
      copy.from.col_stride * kSize};
  const char* rows[kRows];
  Piece<T> pieces[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) rows[i] = loader.row_at(min(top + i, copy.rows - 1));
  loader.template load_any<kRows>(rows, chunk * kLaneCols, copy.cols, pieces);
  const int pitch = max(copy.to_pitch, copy.to_cols) / kLaneCols;
  uint4* const to = static_cast<uint4*>(copy.to) + (matrix * copy.to_rows + top) * pitch + chunk;
#pragma unroll
  for (int i = 0; i < kRows && top + i < copy.to_rows; ++i) {
    uint4 bits = pieces[i].chunks[0];
    if (std::is_same_v<T, float> || copy.scale != 1) {
      float values[kLaneCols];
#pragma unroll
      for (int j = 0; j < Piece<T>::kChunks; ++j)
        unpack<T>(pieces[i].chunks[j], values + j * kPerChunk<T>);
      for (float& value : values) value *= copy.scale;
      bits = std::bit_cast<uint4>(Fragment<BFloat16, kLaneCols>::of(values));
    }
    to[times(i, pitch)] = top + i < copy.rows ? bits : uint4{};
  }
}

}  // namespace

void launch(std::span<const Copy> copies, const Context& context) {
  static const Kernel kernels[] = {{ptx::handle_of<pad_kernel<BFloat16>>()},
                                   {ptx::handle_of<pad_kernel<float>>()}};
  for (size_t first = 0; first < copies.size(); first += kCopiesPerLaunch) {
    Copies part;
    const size_t count = std::min(part.size(), copies.size() - first);
    std::ranges::copy(copies.subspan(first, count), part.begin());
    int64_t items = 0;
    for (const Copy& copy : std::span(part).first(count)) {
      const int64_t groups = int64_t{copy.matrices} * ceil_div(copy.to_rows, kRows);
      items = std::max(items, groups * (copy.to_cols / kLaneCols));
    }
    const dim3 grid(ceil_div<int64_t>(items, kThreads), count);
    launch_kernel(kernels[part[0].from.type == DType::kFloat32],
                  {.grid = grid, .block = dim3(kThreads), .dependent = true}, context, {&part});
  }
}

}  // namespace lowrank::pad
