#include "lowrank/api.h"
#include "lowrank/blocks/float16_scale.cuh"
#include "lowrank/runtime/launch.h"

namespace lowrank::fp16_fit {
namespace {

constexpr int kFitThreads = 512;
constexpr int kBlockRanks = 8;  // They fill a sector of each row.
constexpr int kRestoreThreads = 256;
constexpr int kEach = 8;

// A block has all rows of a few ranks, and reads them twice.
__global__ __launch_bounds__(kFitThreads) void fit_kernel(const __grid_constant__ Sizes sizes,
                                                          const __grid_constant__ Matrix ranks,
                                                          Float16* fitted, float* excess) {
  constexpr int kRowStep = kFitThreads / kBlockRanks;
  const auto blocks = static_cast<unsigned>(ceil_div<int64_t>(sizes.k, kBlockRanks));
  const int64_t problem = blockIdx.x / blocks;
  const int own = thread_id() % kBlockRanks;
  const int64_t rank = int64_t{blockIdx.x % blocks} * kBlockRanks + own;
  const int64_t rows = rank < sizes.k ? sizes.rows : 0;
  const float* from =
      static_cast<const float*>(ranks.data) + BatchCoord{0, problem}.offset(ranks, 0, rank);
  const auto for_each_value = [&](auto visit) {
#pragma unroll 1
    for (int64_t top = thread_id() / kBlockRanks; top < rows; top += kEach * kRowStep) {
      float values[kEach];
#pragma unroll
      for (int i = 0; i < kEach; ++i)
        values[i] = top + i * kRowStep < rows ? from[(top + i * kRowStep) * ranks.row_stride] : 0;
#pragma unroll
      for (int i = 0; i < kEach; ++i) visit(top + i * kRowStep, values[i]);
    }
  };
  auto* const by_rank = shared_at<Float16Scale>(0) + own;
  if (thread_id() < kBlockRanks) *by_rank = {};
  __syncthreads();
  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();
  Float16Scale scale;
  for_each_value([&](int64_t /*row*/, float value) { scale.fit(value); });
  atomicMax(&by_rank->exponent, scale.exponent);
  __syncthreads();
  scale = *by_rank;
  if (thread_id() < kBlockRanks && rank < sizes.k)
    excess[problem * sizes.k + rank] = scale.inverse();
  Float16* const to = fitted + problem * sizes.rows * sizes.k + rank;
  for_each_value([&](int64_t row, float value) {
    if (row < rows) to[row * sizes.k] = static_cast<Float16>(value * scale.factor());
  });
}

// A thread takes kEach neighbours, which may run over the end of a line or of a problem.
__global__ __launch_bounds__(kRestoreThreads) void restore_kernel(
    const __grid_constant__ Sizes sizes, const float* sums, const float* excess, Float16* result) {
  const int64_t first = (int64_t{blockIdx.x} * kRestoreThreads + thread_id()) * kEach;
  const int64_t left = sizes.batch * sizes.n * sizes.k - first;
  const int64_t cols = sizes.flips ? sizes.n : sizes.k;
  int64_t line = first / cols;
  int64_t col = first - line * cols;
  // Without `flips`, a problem's factors serve n lines.
  const int64_t problem = sizes.flips || sizes.batch == 1 ? 0 : line / sizes.n;
  line -= problem * sizes.n;
  excess += problem * sizes.k;
  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();
  if (left <= 0) return;
  float values[kEach] = {};
  if (left >= kEach) read_fragment<kEach>(sums + first, values);
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (i < left)
      values[i] = (left >= kEach ? values[i] : sums[first + i]) * excess[sizes.flips ? line : col];
    if (++col < cols) continue;
    col = 0;
    if (++line == sizes.n && !sizes.flips) line = 0, excess += sizes.k;
  }
  store_fragment<kEach>(result + first, 1, left < kEach ? static_cast<int>(left) : kEach, values);
}

}  // namespace

void launch_fit(const Sizes& sizes, const Matrix& ranks, void* fitted, float* excess,
                const Context& context) {
  static const Kernel kernel{ptx::handle_of<fit_kernel>()};
  launch_kernel(kernel,
                {.grid = dim3(sizes.batch * ceil_div<int64_t>(sizes.k, kBlockRanks)),
                 .block = dim3(kFitThreads),
                 .shared_bytes = kBlockRanks * sizeof(Float16Scale),
                 .dependent = true},
                context, {&sizes, &ranks, &fitted, &excess});
}

void launch_restore(const Sizes& sizes, const float* sums, const float* excess, void* result,
                    const Context& context) {
  static const Kernel kernel{ptx::handle_of<restore_kernel>()};
  const dim3 grid(ceil_div<int64_t>(sizes.batch * sizes.n * sizes.k, kEach * kRestoreThreads));
  launch_kernel(kernel, {.grid = grid, .block = dim3(kRestoreThreads), .dependent = true}, context,
                {&sizes, &sums, &excess, &result});
}

}  // namespace lowrank::fp16_fit
