// The kernel for a batch of small problems. A block copies several whole problems to shared
// memory and finishes them there, so no block waits for another.
#pragma once

#include "lowrank/kernels/team.cuh"
#include "lowrank/kernels/terms.cuh"

namespace lowrank {

// One operand of all of a block's problems, in shared memory. Strides count elements.
template <class T>
struct SharedBatch {
  const T* data;
  int problem_stride;
  int row_stride;
  int col_stride;

  // Whether its rows can be read kSmallTile elements at a time.
  LOWRANK_DEVICE bool has_runs(int cols) const {
    return col_stride == 1 && (problem_stride | row_stride | cols) % kSmallTile == 0 &&
           lead_of(data) % alignof(Run<T, kSmallTile>) == 0;
  }
};

// Each matrix keeps its place within a word, so that any alignment arrives by aligned copies.
template <class T>
LOWRANK_DEVICE SharedBatch<T> stage_batch(const Matrix& matrix, int64_t rows, int64_t cols,
                                          const Image& image, char* to, int64_t first, int count) {
  constexpr int kSize = sizeof(T);
  const int64_t stride = matrix.batch_stride[1] * kSize;
  const char* from = static_cast<const char*>(matrix.data) + first * stride;
  const int bytes = static_cast<int>(Place{}.offset(matrix, rows - 1, cols - 1) + 1) * kSize;
  const int pitch = image.pitch + static_cast<int>(stride % kWordBytes);
  const int lanes = 1 << image.lanes_log2;
  to += lead_of(from);
#pragma unroll 2
  for (int i = thread_id() >> image.lanes_log2; i < count; i += kSmallThreads >> image.lanes_log2) {
    const char* source = from + i * stride;
#pragma unroll 1
    for (int at = (thread_id() & (lanes - 1)) * kWordBytes - lead_of(source); at < bytes;
         at += lanes * kWordBytes) {
      ptx::copy_word(to + i * pitch + at, source + at);
    }
  }
  return {reinterpret_cast<const T*>(to), pitch / kSize, static_cast<int>(matrix.row_stride),
          static_cast<int>(matrix.col_stride)};
}

// A thread's part of a product: `left` points to the rows of its factor, `right` to its vectors.
template <int kVectors, class T, class X>
struct SmallTile {
  const T* left[kSmallTile];
  const X* right[kVectors];
  Sum<T> sum[kSmallTile][kVectors] = {};

  // Any strides. It begins at the depth `at`, and goes round.
  LOWRANK_DEVICE void add_by_elements(int depth, int at, int left_stride, int right_stride) {
#pragma unroll 2
    for (int left_over = depth; left_over > 0; --left_over) {
      Sum<T> weight[kVectors];
#pragma unroll
      for (int j = 0; j < kVectors; ++j)
        weight[j] = static_cast<Sum<T>>(right[j][at * right_stride]);
#pragma unroll
      for (int i = 0; i < kSmallTile; ++i) add(i, left[i][at * left_stride], weight);
      at = kVectors == 1 && at + 1 == depth ? 0 : at + 1;
    }
  }

  // A quarter of the loads. In half precision the instructions are the limit, not the bytes.
  LOWRANK_DEVICE void add_by_runs(int depth, int right_stride) {
#pragma unroll 1
    for (int at = 0; at < depth; at += kSmallTile) {
      Sum<T> values[kSmallTile][kSmallTile];
#pragma unroll
      for (int i = 0; i < kSmallTile; ++i) read_run<kSmallTile>(left[i] + at, values[i]);
#pragma unroll
      for (int e = 0; e < kSmallTile; ++e) {
        Sum<T> weight[kVectors];
        read_run<kVectors>(right[0] + (at + e) * right_stride, weight);
#pragma unroll
        for (int i = 0; i < kSmallTile; ++i) add(i, values[i][e], weight);
      }
    }
  }

  template <class Element>
  LOWRANK_DEVICE void add(int row, Element value, const Sum<T>* weight) {
#pragma unroll
    for (int j = 0; j < kVectors; ++j) sum[row][j] += static_cast<Sum<T>>(value) * weight[j];
  }
};

// Calls emit(problem, row, vector, sums) with kVectors neighbouring elements of `factor` x `x`.
// Neighbouring threads take neighbouring rows, which spreads them over the banks.
template <int kVectors, class T, class X, class Emit>
LOWRANK_DEVICE void multiply_batch(const Args& args, Phase phase, int count,
                                   const SharedBatch<T>& factor, const SharedBatch<X>& x,
                                   Emit emit) {
  const Divisor row_tiles = args.packing.row_tiles[phase];
  const Divisor vector_tiles = args.packing.vector_tiles;
  const auto rows = static_cast<int>(args.problem.rows(phase));
  const auto depth = static_cast<int>(args.problem.depth(phase));
  const auto vectors = static_cast<int>(args.problem.vectors);
  const bool by_runs = kVectors > 1 && factor.has_runs(depth) && x.has_runs(vectors);
#pragma unroll 1
  for (int item = thread_id(); item < count * row_tiles.value * vector_tiles.value;
       item += kSmallThreads) {
    const int strip = vector_tiles.divide(item);
    const int problem = row_tiles.divide(strip);
    const int row = strip - problem * row_tiles.value;
    const int vector = (item - strip * vector_tiles.value) * kVectors;
    SmallTile<kVectors, T, X> tile;
#pragma unroll
    for (int i = 0; i < kSmallTile; ++i) {
      tile.left[i] = factor.data + problem * factor.problem_stride +
                     min(row + i * row_tiles.value, rows - 1) * factor.row_stride;
    }
    const X* right = x.data + problem * x.problem_stride;
    if (by_runs) {
      tile.right[0] = right + vector;
      tile.add_by_runs(depth, x.row_stride);
    } else {
#pragma unroll
      for (int j = 0; j < kVectors; ++j)
        tile.right[j] = right + min(vector + j, vectors - 1) * x.col_stride;
      // With one vector a warp holds many rows, which would meet in one bank if they kept step.
      const int first = kVectors == 1 ? row * ceil_div<int>(4, sizeof(T)) % depth : 0;
      tile.add_by_elements(depth, first, factor.col_stride, x.row_stride);
    }
#pragma unroll
    for (int i = 0; i < kSmallTile; ++i) {
      if (row + i * row_tiles.value < rows)
        emit(problem, row + i * row_tiles.value, vector, tile.sum[i]);
    }
  }
}

template <class T, int kVectors>
__global__ __launch_bounds__(kSmallThreads) void small_batch_kernel(
    const __grid_constant__ Args args) {
  using Value = Sum<T>;
  const Problem& problem = args.problem;
  const Packing& packing = args.packing;
  const int64_t first = int64_t{packing.problems} * blockIdx.x;
  const int count = min(packing.problems, static_cast<int>(problem.batch[1] - first));
  const auto vectors = static_cast<int>(problem.vectors);
  const auto& [b_image, a_image, x_image] = packing.image;
  char* const b_at = shared_at<char>(0);
  char* const a_at = b_at + b_image.bytes;
  char* const x_at = a_at + a_image.bytes;
  auto* const middle = reinterpret_cast<Value*>(x_at + x_image.bytes);
  const int middle_row = packing.vector_tiles.value * kVectors;

  const Team team(args);
  const auto b =
      stage_batch<T>(problem.factor[kDown], problem.k, problem.m, b_image, b_at, first, count);
  const auto x = stage_batch<T>(problem.x, problem.m, vectors, x_image, x_at, first, count);
  ptx::commit_copies();
  const auto a =
      stage_batch<T>(problem.factor[kUp], problem.n, problem.k, a_image, a_at, first, count);
  ptx::commit_copies();

  ptx::await_copies<1>();
  __syncthreads();
  multiply_batch<kVectors>(args, kDown, count, b, x, [&](int i, int row, int vector, Value* sums) {
    const Place place{0, first + i};
    if (problem.middle.data) {
      const Value weight = read<T>(problem.middle, place.offset(problem.middle, row));
#pragma unroll
      for (int j = 0; j < kVectors; ++j) sums[j] *= weight;
    }
    Value* to = middle + i * packing.middle_pitch + row * middle_row + vector;
    *reinterpret_cast<Run<Value, kVectors>*>(to) = Run<Value, kVectors>::of(sums);
    if (problem.kept.data == nullptr) return;
    auto* kept = static_cast<Kept<T>*>(problem.kept.data) + place.offset(problem.kept, row, vector);
    store_run<kVectors>(kept, problem.kept.col_stride, vectors - vector, sums);
  });

  ptx::await_copies<0>();
  __syncthreads();
  const Value scale = scale_of<T>(problem, 0);
  const SharedBatch<Value> t{middle, packing.middle_pitch, middle_row, 1};
  multiply_batch<kVectors>(args, kUp, count, a, t, [&](int i, int row, int vector, Value* sums) {
    const Place place{0, first + i};
#pragma unroll
    for (int j = 0; j < kVectors; ++j) sums[j] *= scale;
    if (LOWRANK_RARELY(args.has_extra[kUp])) {
#pragma unroll
      for (int j = 0; j < kVectors; ++j) {
        if (vector + j < vectors) sums[j] += terms_of<T>(problem, place, row, vector + j);
      }
    }
    T* to = static_cast<T*>(problem.y.data) + place.offset(problem.y, row, vector);
    store_run<kVectors>(to, problem.y.col_stride, vectors - vector, sums);
  });
}

}  // namespace lowrank
