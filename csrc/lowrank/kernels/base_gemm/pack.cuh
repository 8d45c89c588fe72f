#pragma once

#include "lowrank/blocks/elements.cuh"
#include "lowrank/kernels/base_gemm/params.h"

namespace lowrank::base_gemm {

inline constexpr int kPackThreads = 256;

// The rows of T, and then those of A. A thread writes one chunk.
__global__ __launch_bounds__(kPackThreads) void pack_kernel(
    const __grid_constant__ Operands operands, int row_chunks, uint4* packed) {
  const int64_t item = int64_t{blockIdx.x} * kPackThreads + thread_id();
  const int64_t line = item / row_chunks;
  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();
  if (line >= operands.vectors + operands.n) return;
  const bool is_t = line < operands.vectors;
  const int64_t row = is_t ? line : line - operands.vectors;
  const Matrix& matrix = is_t ? operands.t : operands.a;
  const int chunk = static_cast<int>(item - line * row_chunks);
  const int limb_chunks = ceil_div<int>(operands.k, kRankMultiple);
  const int limbs = packed_limbs(operands.a.type, operands.k);
  const int limb = chunk / limb_chunks;
  const auto low_limb = [](float value) {
    return isfinite(value) ? value - static_cast<float>(static_cast<BFloat16>(value)) : 0;
  };

  float values[kRankMultiple] = {};
  if (limb < limbs) {
    const int first = (chunk - limb * limb_chunks) * kRankMultiple;
    with_operand_type<float>(matrix.type, [&]<class Element>(Element) {
#pragma unroll
      for (int i = 0; i < kRankMultiple; ++i) {
        const int64_t offset =
            BatchCoord{}.offset(matrix, row, min(first + i, static_cast<int>(operands.k) - 1));
        values[i] = static_cast<float>(load_coherent<Element>(matrix.data, offset));
      }
    });
#pragma unroll
    for (int i = 0; i < kRankMultiple; ++i) {
      const float value = is_t ? values[i] * static_cast<float>(operands.scale) : values[i];
      values[i] = first + i >= operands.k ? 0 : limb == (is_t ? 1 : 2) ? low_limb(value) : value;
    }
  } else if (chunk == limbs * limb_chunks && operands.bias.data != nullptr) {
    values[0] = is_t ? 1 : read<float>(operands.bias, row * operands.bias.row_stride);
    values[1] = is_t ? 1 : low_limb(values[0]);
  }
  using Rounded = Fragment<BFloat16, kRankMultiple>;
  reinterpret_cast<Rounded*>(packed)[item] = Rounded::of(values);
}

}  // namespace lowrank::base_gemm
