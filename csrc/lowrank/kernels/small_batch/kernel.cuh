#pragma once

#include "lowrank/blocks/epilogue.cuh"
#include "lowrank/kernels/small_batch/plan.h"

namespace lowrank::small_batch {

struct Params {
  Plan plan;
  Problem problem;
  EpilogueParams epilogue;
};

// One operand of all of a block's problems, in shared memory. Strides count elements.
template <class T>
struct SharedBatch {
  const T* data;
  int problem_stride;
  int row_stride;
  int col_stride;

  // Whether its rows can be read kTile elements at a time.
  LOWRANK_DEVICE bool has_fragments(int cols) const {
    return col_stride == 1 && (problem_stride | row_stride | cols) % kTile == 0 &&
           misalignment(data) % alignof(Fragment<T, kTile>) == 0;
  }
};

// Each matrix keeps its place within a chunk, so that any alignment arrives by aligned copies.
template <class T>
LOWRANK_DEVICE SharedBatch<T> stage_batch(const Matrix& matrix, int64_t rows, int64_t cols,
                                          const SharedLayout& layout, char* to, int64_t first,
                                          int count) {
  constexpr int kSize = sizeof(T);
  const int64_t stride = matrix.batch_stride[1] * kSize;
  const char* from = static_cast<const char*>(matrix.data) + first * stride;
  const int bytes = static_cast<int>(BatchCoord{}.offset(matrix, rows - 1, cols - 1) + 1) * kSize;
  const int pitch = layout.pitch + static_cast<int>(stride % kChunkBytes);
  const int lanes = 1 << layout.lanes_log2;
  to += misalignment(from);
#pragma unroll 2
  for (int i = thread_id() >> layout.lanes_log2; i < count; i += kThreads >> layout.lanes_log2) {
    const char* source = from + i * stride;
#pragma unroll 1
    for (int at = (thread_id() & (lanes - 1)) * kChunkBytes - misalignment(source); at < bytes;
         at += lanes * kChunkBytes) {
      ptx::cp_async(to + i * pitch + at, source + at);
    }
  }
  return {reinterpret_cast<const T*>(to), pitch / kSize, static_cast<int>(matrix.row_stride),
          static_cast<int>(matrix.col_stride)};
}

// A thread's part of a product: `left` points to the rows of its factor, `right` to its vectors.
template <int kVectors, class T, class X>
struct ThreadTile {
  const T* left[kTile];
  const X* right[kVectors];
  Acc<T> sum[kTile][kVectors] = {};

  // Any strides. It begins at the column `at`, and goes round.
  LOWRANK_DEVICE void add_by_elements(int cols, int at, int left_stride, int right_stride) {
#pragma unroll 2
    for (int left_over = cols; left_over > 0; --left_over) {
      Acc<T> x_values[kVectors];
#pragma unroll
      for (int j = 0; j < kVectors; ++j)
        x_values[j] = static_cast<Acc<T>>(right[j][at * right_stride]);
#pragma unroll
      for (int i = 0; i < kTile; ++i) add(i, left[i][at * left_stride], x_values);
      at = kVectors == 1 && at + 1 == cols ? 0 : at + 1;
    }
  }

  // A quarter of the loads. In half precision the instructions are the limit, not the bytes.
  LOWRANK_DEVICE void add_by_fragments(int cols, int right_stride) {
#pragma unroll 1
    for (int at = 0; at < cols; at += kTile) {
      Acc<T> values[kTile][kTile];
#pragma unroll
      for (int i = 0; i < kTile; ++i) read_fragment<kTile>(left[i] + at, values[i]);
#pragma unroll
      for (int e = 0; e < kTile; ++e) {
        Acc<T> x_values[kVectors];
        read_fragment<kVectors>(right[0] + (at + e) * right_stride, x_values);
#pragma unroll
        for (int i = 0; i < kTile; ++i) add(i, values[i][e], x_values);
      }
    }
  }

  template <class Element>
  LOWRANK_DEVICE void add(int row, Element value, const Acc<T>* x_values) {
#pragma unroll
    for (int j = 0; j < kVectors; ++j) sum[row][j] += static_cast<Acc<T>>(value) * x_values[j];
  }
};

// Calls emit(problem, row, vector, sums) with kVectors neighbouring elements of `factor` x `x`.
// Neighbouring threads take neighbouring rows, which spreads them over the banks.
template <int kVectors, class T, class X, class Emit>
LOWRANK_DEVICE void multiply_batch(const Params& params, Phase phase, int count,
                                   const SharedBatch<T>& factor, const SharedBatch<X>& x,
                                   Emit emit) {
  const Divisor row_tiles = params.plan.row_tiles[phase];
  const Divisor vector_tiles = params.plan.vector_tiles;
  const auto rows = static_cast<int>(params.problem.rows(phase));
  const auto cols = static_cast<int>(params.problem.cols(phase));
  const auto vectors = static_cast<int>(params.problem.vectors);
  const bool by_fragments = kVectors > 1 && factor.has_fragments(cols) && x.has_fragments(vectors);
#pragma unroll 1
  for (int item = thread_id(); item < count * row_tiles.value * vector_tiles.value;
       item += kThreads) {
    const int strip = vector_tiles.divide(item);
    const int problem = row_tiles.divide(strip);
    const int row = strip - problem * row_tiles.value;
    const int vector = (item - strip * vector_tiles.value) * kVectors;
    ThreadTile<kVectors, T, X> tile;
#pragma unroll
    for (int i = 0; i < kTile; ++i) {
      tile.left[i] = factor.data + problem * factor.problem_stride +
                     min(row + i * row_tiles.value, rows - 1) * factor.row_stride;
    }
    const X* right = x.data + problem * x.problem_stride;
    if (by_fragments) {
      tile.right[0] = right + vector;
      tile.add_by_fragments(cols, x.row_stride);
    } else {
#pragma unroll
      for (int j = 0; j < kVectors; ++j)
        tile.right[j] = right + min(vector + j, vectors - 1) * x.col_stride;
      // With one vector a warp holds many rows, which would meet in one bank if they kept step.
      const int first = kVectors == 1 ? row * ceil_div<int>(4, sizeof(T)) % cols : 0;
      tile.add_by_elements(cols, first, factor.col_stride, x.row_stride);
    }
#pragma unroll
    for (int i = 0; i < kTile; ++i) {
      if (row + i * row_tiles.value < rows)
        emit(problem, row + i * row_tiles.value, vector, tile.sum[i]);
    }
  }
}

template <class T, int kVectors>
__global__ __launch_bounds__(kThreads, ptx::kIsBlackwell
                                           ? 1
                                           : 0) void kernel(const __grid_constant__ Params params) {
  using Value = Acc<T>;
  const Problem& problem = params.problem;
  const Plan& plan = params.plan;
  const int64_t first = int64_t{plan.problems} * blockIdx.x;
  const int count = min(plan.problems, static_cast<int>(problem.batch[1] - first));
  const auto vectors = static_cast<int>(problem.vectors);
  const auto& [b_layout, a_layout, x_layout] = plan.layout;
  char* const b_at = shared_at<char>(0);
  char* const a_at = b_at + b_layout.bytes;
  char* const x_at = a_at + a_layout.bytes;
  auto* const ts = reinterpret_cast<Value*>(x_at + x_layout.bytes);
  const int t_row = plan.vector_tiles.value * kVectors;

  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();
  const auto b =
      stage_batch<T>(problem.factor[kDown], problem.k, problem.m, b_layout, b_at, first, count);
  const auto x = stage_batch<T>(problem.x, problem.m, vectors, x_layout, x_at, first, count);
  ptx::cp_async_commit();
  const auto a =
      stage_batch<T>(problem.factor[kUp], problem.n, problem.k, a_layout, a_at, first, count);
  ptx::cp_async_commit();

  ptx::cp_async_wait<1>();
  __syncthreads();
  multiply_batch<kVectors>(
      params, kDown, count, b, x, [&](int i, int row, int vector, Value* sums) {
        const BatchCoord coord{0, first + i};
        if (problem.middle.data) {
          const Value middle = read<T>(problem.middle, coord.offset(problem.middle, row));
#pragma unroll
          for (int j = 0; j < kVectors; ++j) sums[j] *= middle;
        }
        Value* to = ts + i * plan.t_pitch + row * t_row + vector;
        *reinterpret_cast<Fragment<Value, kVectors>*>(to) = Fragment<Value, kVectors>::of(sums);
        if (problem.saved.data == nullptr) return;
        auto* saved =
            static_cast<Saved<T>*>(problem.saved.data) + coord.offset(problem.saved, row, vector);
        store_fragment<kVectors>(saved, problem.saved.col_stride, vectors - vector, sums);
      });

  ptx::cp_async_wait<0>();
  __syncthreads();
  const Scale<Value> scale{scale_of<T>(params.epilogue, 0)};
  const SharedBatch<Value> t{ts, plan.t_pitch, t_row, 1};
  multiply_batch<kVectors>(params, kUp, count, a, t, [&](int i, int row, int vector, Value* sums) {
    const BatchCoord coord{0, first + i};
    Value terms[kVectors] = {};
    if (LOWRANK_RARELY(params.epilogue.has_terms)) {
#pragma unroll
      for (int j = 0; j < kVectors; ++j) {
        if (vector + j < vectors) terms[j] = terms_of<T>(params.epilogue, coord, row, vector + j);
      }
    }
#pragma unroll
    for (int j = 0; j < kVectors; ++j) sums[j] = scale.apply(sums[j], terms[j]);
    T* to = static_cast<T*>(problem.y.data) + coord.offset(problem.y, row, vector);
    store_fragment<kVectors>(to, problem.y.col_stride, vectors - vector, sums);
  });
}

}  // namespace lowrank::small_batch
