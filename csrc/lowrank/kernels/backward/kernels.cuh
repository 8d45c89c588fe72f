#pragma once

#include "lowrank/blocks/dropout.cuh"
#include "lowrank/kernels/backward/gradient_sums.cuh"

namespace lowrank::backward {

// blockIdx.x counts the steps of ranks, which share dy through L2, and then the column blocks.
template <class T>
__global__ __launch_bounds__(kGemmThreads,
                             2) void dy_pass_kernel(const __grid_constant__ PassParams params) {
  if (!ptx::kHasTensorCores) return;
  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();
  const int pair = Slabs::pair(params);
  if (pair < 0) return;
  const int steps = ceil_div(params.rank, kRankStep);
  const int column_block = static_cast<int>(blockIdx.x) / steps;
  const int first_rank = static_cast<int>(blockIdx.x) % steps * kRankStep;
  const int col = first_col(column_block);
  Slabs slabs(params);

  Split a[2][4];  // By the octet of mma's ranks, and the pair of columns.
  float values[16];
  read_elements(params.factor, values, [&](int i) {
    const int rank = first_rank + lane_rank() + i / 8 * 2;
    return ElementPlace{BatchCoord{0, pair}.offset(params.factor, col + i % 8, rank),
                        params.product != nullptr && rank < params.rank && col < params.cols};
  });
#pragma unroll
  for (int i = 0; i < 8; ++i) a[i / 4][i % 4] = Split::of({values[2 * i], values[2 * i + 1]});

  GradientSums<T, 1> gradient;
  uint4* const parts = shared_at<uint4>(kStepBytes);  // u's are [warp][row][4 ranks].
  while (slabs.advance()) {
    uint4 chunks[2 * kSlabBands];
    slabs.load(col, chunks);
    const int row = slabs.row(warp_id());
    if (params.gradient.data != nullptr) RankSlab::fill<1>(params, row, first_rank);
    __syncthreads();
#pragma unroll
    for (int band = 0; band < kSlabBands && slabs.has_band(band); ++band) {
      if (params.gradient.data != nullptr) gradient.add(band, chunks + 2 * band, 1);
      float u[2][4] = {};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Limbs<T, true> dy[4];
#pragma unroll
        for (int i = 0; i < 4; ++i)
          dy[i] = Limbs<T, true>::copy_at(&chunks[2 * band + i % 2], 2 * half + i / 2);
#pragma unroll
        for (int octet = 0; octet < 2; ++octet)
          mma_limbs<BFloat16>(u[octet], dy, a[octet] + 2 * half);
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float four[] = {u[0][2 * i], u[0][2 * i + 1], u[1][2 * i], u[1][2 * i + 1]};
        parts[warp_id() * kGemmThreads + (2 * band + i) * kWarpSize + lane_id()] = pack(four);
      }
    }
    __syncthreads();
    if (params.product == nullptr || row == kNoRow) continue;
    float total[4] = {};
#pragma unroll
    for (int warp = 0; warp < kGemmWarps; ++warp)
      add_chunk(total, parts[warp * kGemmThreads + thread_id()]);
    float* to = static_cast<float*>(params.product) +
                (times(column_block, params.rows) + row) * params.product_pitch;
    *reinterpret_cast<uint4*>(to + first_rank + 4 * lane_in_quad()) = pack(total);
  }
  gradient.store(params, pair, col, first_rank, scale_of<float>(params.epilogue, pair));
}

// blockIdx.x is the column block. Rows without a pair only get their dx.
template <class T, int kSteps>
__global__ __launch_bounds__(kGemmThreads, kSteps == 1 ? 2 : 1) void x_pass_kernel(
    const __grid_constant__ PassParams params) {
  if (!ptx::kHasTensorCores) return;
  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();
  const int pair = Slabs::pair(params);
  const int steps = pair < 0 ? 0 : ceil_div(params.rank, kRankStep);
  const int col = first_col(static_cast<int>(blockIdx.x));
  const auto scale = scale_for<float>(params.epilogue, pair, steps, params.dropout.scale);
  const DropoutMask dropout(params.dropout);
  Slabs slabs(params);

  const FactorColumns<kSteps> b(params, params.product == nullptr ? kNoPair : pair, col);
  GradientSums<T, kSteps> gradient;
  while (slabs.advance()) {
    uint4 chunks[2 * kSlabBands];
    slabs.load(col, chunks);
    const int own_row = slabs.row(warp_id());
    if (steps > 0) RankSlab::fill<kSteps>(params, own_row, 0);
    __syncthreads();
#pragma unroll
    for (int band = 0; band < kSlabBands && slabs.has_band(band); ++band) {
      float dx[2][8];
      b.multiply(band, params.product == nullptr ? 0 : steps, dx);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = slabs.row(2 * band + half);
        const int64_t chunk = (times(row, params.cols) + col) / kPerChunk<T>;
        uint32_t pairs[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          pairs[i] =
              narrow_pair<T>(scale.apply(dx[half][2 * i], 0), scale.apply(dx[half][2 * i + 1], 0));
        }
        uint4 result{pairs[0], pairs[1], pairs[2], pairs[3]};
        if (params.dropout.seed != nullptr && pair >= 0) {
          const uint4 mask = dropout[chunk];
          result = masked(result, mask);
          chunks[2 * band + half] = masked(chunks[2 * band + half], mask);
        }
        if (params.product != nullptr && row != kNoRow && col < params.cols) {
          static_cast<uint4*>(params.product)[chunk] = result;
        }
      }
      if (params.gradient.data != nullptr) gradient.add(band, chunks + 2 * band, steps);
    }
    __syncthreads();
  }
  gradient.store(params, pair, col, 0, scale.factor);
}

// blockIdx.y is one of the sums.
__global__ __launch_bounds__(kGemmThreads) void sum_kernel(const __grid_constant__ Sums sums) {
  const Sum& sum = sums[blockIdx.y];
  const int64_t first = (int64_t{blockIdx.x} * kGemmThreads + thread_id()) * 4;
  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();
  if (first >= sum.size) return;
  float total[4] = {};
#pragma unroll 8
  for (int part = 0; part < sum.count; ++part) {
    add_chunk(total, *reinterpret_cast<const uint4*>(sum.parts + times(part, sum.size) + first));
  }
  with_operand_type<float>(sum.total.type, [&]<class Element>(Element) {
    store_fragment<4>(static_cast<Element*>(sum.total.data) + first, 1, 4, total);
  });
}

}  // namespace lowrank::backward
