// Copies T and A to rows that TMA can read, padded with zeros.
#pragma once

#include "lowrank/blocks/elements.cuh"

namespace lowrank::base_gemm {

inline constexpr int kPackThreads = 256;
inline constexpr int kPackRows = 8;

// The rows of T are followed by those of A.
struct PackParams {
  Matrix t;
  Matrix a;
  int64_t vectors = 0;
  int64_t rows = 0;
  int rank = 0;
  int row_fragments = 0;
  void* packed = nullptr;
};

// A thread writes kRankMultiple elements. Eight neighbours take neighbouring rows, since the A of
// the backward pass is a transposed B, and the next eight take those rows' next elements.
template <class Packed>
__global__ __launch_bounds__(kPackThreads) void pack_kernel(
    const __grid_constant__ PackParams params) {
  const unsigned eight = (blockIdx.x * kPackThreads + thread_id()) / kPackRows;
  const int64_t row = eight / params.row_fragments * kPackRows + thread_id() % kPackRows;
  const int fragment = static_cast<int>(eight % params.row_fragments);
  const int first = static_cast<int>(fragment * kRankMultiple);
  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();
  if (row >= params.rows) return;
  const bool is_t = row < params.vectors;
  const Matrix& matrix = is_t ? params.t : params.a;
  float values[kRankMultiple];
  with_operand_type<float>(matrix.type, [&]<class Element>(Element) {
#pragma unroll
    for (int i = 0; i < kRankMultiple; ++i) {
      const int64_t offset = BatchCoord{}.offset(matrix, is_t ? row : row - params.vectors,
                                                 min(first + i, params.rank - 1));
      values[i] = static_cast<float>(load_coherent<Element>(matrix.data, offset));
    }
  });
#pragma unroll
  for (int i = 0; i < kRankMultiple; ++i) values[i] = first + i < params.rank ? values[i] : 0;
  using Ranks = Fragment<Packed, kRankMultiple>;
  static_cast<Ranks*>(params.packed)[row * params.row_fragments + fragment] = Ranks::of(values);
}

}  // namespace lowrank::base_gemm
