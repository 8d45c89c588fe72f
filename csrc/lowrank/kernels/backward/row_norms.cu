#include "lowrank/kernels/backward/row_norms.h"
#include "lowrank/kernels/backward/slab.cuh"

namespace lowrank::row_norms {
namespace {

// blockIdx.x is a column block of W's columns, and leaves one part of each norm.
template <class T, int kSteps>
__global__ __launch_bounds__(kGemmThreads, kSteps == 1 ? 2 : 1) void norms_kernel(
    const __grid_constant__ SlabParams params, float scale, float* parts) {
  if (!ptx::kHasTensorCores) return;
  ptx::griddepcontrol_wait();
  const int steps = ceil_div(params.rank, kRankStep);
  const int col = first_col(static_cast<int>(blockIdx.x));
  float* const by_warp = shared_at<float>(steps * kStepBytes);  // [row][warp]
  Slabs slabs(params);
  const FactorColumns<kSteps> b(params, 0, col);
  while (slabs.advance()) {
    uint4 chunks[2 * kSlabBands];
    slabs.load(col, chunks);
    const int row = slabs.row(warp_id());
    if (steps > 0) RankSlab::fill<kSteps>(params, row, 0);
    __syncthreads();
#pragma unroll
    for (int band = 0; band < kSlabBands; ++band) {
      float products[2][8];
      b.multiply(band, steps, products);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float weights[8];
        unpack<T>(chunks[2 * band + half], weights);
        float sum = 0;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const float element = weights[i] + scale * products[half][i];
          sum += element * element;
        }
        by_warp[((2 * band + half) * 8 + quad_id()) * kGemmWarps + warp_id()] = quad_sum(sum);
      }
    }
    __syncthreads();
    const float total = quad_sum(by_warp[2 * thread_id()] + by_warp[2 * thread_id() + 1]);
    if (row != kNoRow && lane_in_quad() == 0)
      parts[blockIdx.x * int64_t{params.rows} + row] = total;
  }
}

}  // namespace

std::span<const Kernel> kernels() {
  static const Kernel table[] = {{ptx::handle_of<norms_kernel<BFloat16, 1>>()},
                                 {ptx::handle_of<norms_kernel<Float16, 1>>()},
                                 {ptx::handle_of<norms_kernel<BFloat16, kMaxRankSteps>>()},
                                 {ptx::handle_of<norms_kernel<Float16, kMaxRankSteps>>()}};
  return table;
}

std::optional<int64_t> parts_for(const Problem& problem, const Device& device) {
  const Matrix& weight = problem.weight;
  const bool fits = device.has_tensor_cores() && is_half(weight.type) &&
                    problem.k <= kMaxSmallRank && std::min(problem.n, problem.m) > 0 &&
                    std::max(problem.n, problem.m) <= kMaxExtent &&
                    problem.m * size_of(weight.type) % kChunkBytes == 0 &&
                    has_aligned_columns(transposed(weight));
  return fits ? std::optional(ceil_div<int64_t>(problem.m, kBlockCols)) : std::nullopt;
}

void launch(const Problem& problem, float* parts, const Context& context) {
  const SlabParams params{.rows = static_cast<int>(problem.n),
                          .cols = static_cast<int>(problem.m),
                          .rank = static_cast<int>(problem.k),
                          .streamed = static_cast<const char*>(problem.weight.data),
                          .row_bytes = problem.weight.row_stride * size_of(problem.weight.type),
                          .rank_matrix = transposed(problem.factor[kUp]),
                          .factor = transposed(problem.factor[kDown])};
  const auto scale = static_cast<float>(problem.scale);
  const int steps = ceil_div(params.rank, kRankStep);
  const int column_blocks = ceil_div(params.cols, kBlockCols);
  const int splits =
      std::clamp(2 * context.device.sms / column_blocks, 1, ceil_div(params.rows, kSlabRows));
  launch_kernel(kernels()[(steps > 1 ? 2 : 0) + (problem.weight.type == DType::kFloat16 ? 1 : 0)],
                {.grid = dim3(column_blocks, splits),
                 .block = dim3(kGemmThreads),
                 .shared_bytes = steps * kStepBytes + kSlabRows * kGemmWarps * 4,
                 .dependent = true},
                context, {&params, &scale, &parts});
}

}  // namespace lowrank::row_norms
