#pragma once

#include "lowrank/device/elements.cuh"
#include "lowrank/kernels/base_gemm/params.h"

namespace lowrank::base_gemm {

inline constexpr int kPackThreads = 256;

// The rows of T, and then those of A. A thread writes one chunk.
__global__ __launch_bounds__(kPackThreads) void pack_kernel(const __grid_constant__ Problem problem,
                                                            int row_chunks, uint4* packed) {
  const int64_t item = int64_t{blockIdx.x} * kPackThreads + thread_id();
  const int64_t line = item / row_chunks;
  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();
  if (line >= problem.rows + problem.n) return;
  const bool is_t = line < problem.rows;
  const int64_t row = is_t ? line : line - problem.rows;
  const Matrix& matrix = is_t ? problem.t : problem.a;
  const int chunk = static_cast<int>(item - line * row_chunks);
  const int term_chunks = ceil_div<int>(problem.k, kRankMultiple);
  const int term = chunk / term_chunks;
  const auto low_term = [](float value) {
    return isfinite(value) ? value - static_cast<float>(static_cast<BFloat16>(value)) : 0;
  };

  float values[kRankMultiple] = {};
  if (term < packed_terms(problem)) {
    const int first = (chunk - term * term_chunks) * kRankMultiple;
    with_operand_type<float>(matrix.type, [&]<class Element>(Element) {
#pragma unroll
      for (int i = 0; i < kRankMultiple; ++i) {
        const int64_t offset =
            BatchCoord{}.offset(matrix, row, min(first + i, static_cast<int>(problem.k) - 1));
        values[i] = static_cast<float>(load_coherent<Element>(matrix.data, offset));
      }
    });
#pragma unroll
    for (int i = 0; i < kRankMultiple; ++i) {
      const float value = is_t ? values[i] * static_cast<float>(problem.scale) : values[i];
      values[i] = first + i >= problem.k ? 0 : term == (is_t ? 1 : 2) ? low_term(value) : value;
    }
  } else if (chunk == packed_terms(problem) * term_chunks && problem.bias.data != nullptr) {
    values[0] = is_t ? 1 : read<float>(problem.bias, row * problem.bias.row_stride);
    values[1] = is_t ? 1 : low_term(values[0]);
  }
  using Rounded = Fragment<BFloat16, kRankMultiple>;
  reinterpret_cast<Rounded*>(packed)[item] = Rounded::of(values);
}

}  // namespace lowrank::base_gemm
