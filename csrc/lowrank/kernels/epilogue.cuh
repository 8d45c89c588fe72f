// What becomes of a task's sums.
#pragma once

#include "lowrank/kernels/handoff.cuh"
#include "lowrank/kernels/reduce.cuh"

namespace lowrank {

template <class T>
LOWRANK_DEVICE Sum<T> scale_of(const Problem& problem, int64_t pair) {
  auto scale = static_cast<Sum<T>>(problem.scale);
  const Matrix& scales = problem.scales;
  if (scales.data == nullptr) return scale;
  // A scale may have any floating-point type, whatever the factors have.
  const int64_t offset = pair * scales.row_stride;
  if (scales.type != DType::kFloat64) return scale * read<float>(scales, offset);
  return scale * static_cast<Sum<T>>(read<double>(scales, offset));
}

// All that is added to one element of the scaled product.
template <class T>
LOWRANK_DEVICE Sum<T> terms_of(const Problem& problem, Place place, int row, int vector) {
  const auto element = [&](const Matrix& matrix, int col) {
    return matrix.data ? read<T>(matrix, place.offset(matrix, row, col)) : Sum<T>{0};
  };
  Sum<T> terms = element(problem.add, vector) + element(problem.bias, 0);
  if (problem.diagonal.data || problem.shift != 0) {
    terms += (element(problem.diagonal, 0) + static_cast<Sum<T>>(problem.shift)) *
             element(problem.x, vector);
  }
  return terms;
}

// Calls compute(vector, row) and then store(vector, row, value) over a tile, with neighbouring
// threads on neighbouring addresses. Y may be `add`, so the compiler would not overlap the loads
// of kBatch elements by itself.
template <int kBatch, class Compute, class Store>
LOWRANK_DEVICE void for_each_output(const Tiling& tiling, int rows, int vectors, Compute compute,
                                    Store store) {
  const bool rows_first = tiling.store_rows_first;
  const int near = thread_id() & ((1 << tiling.store_log2) - 1);
  const int step = kThreads >> tiling.store_log2;
  const int end = rows_first ? vectors : rows;
  if (near >= (rows_first ? rows : vectors)) return;
#pragma unroll 1
  for (int base = thread_id() >> tiling.store_log2; base < end; base += kBatch * step) {
    decltype(compute(0, 0)) values[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int far = base + i * step;
      if (far >= end) break;
      values[i] = compute(rows_first ? far : near, rows_first ? near : far);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int far = base + i * step;
      if (far >= end) break;
      store(rows_first ? far : near, rows_first ? near : far, values[i]);
    }
  }
}

// Starts the cold operands of a task's epilogue on their way to L2.
LOWRANK_DEVICE void prefetch_terms(const Args& args, Phase phase, Place place, const Task& task,
                                   const Vectors& vectors) {
  const Problem& problem = args.problem;
  const auto prefetch = [&](const Matrix& matrix, int count) {
    if (matrix.data == nullptr) return;
    constexpr int kRowsPerSector = 8;
    const int sectors = ceil_div(task.rows, kRowsPerSector);
#pragma unroll 1
    for (int i = thread_id(); i < sectors * count; i += kThreads) {
      const int64_t offset =
          place.offset(matrix, task.row + i % sectors * kRowsPerSector, vectors[i / sectors]);
      ptx::prefetch_element(static_cast<const char*>(matrix.data) + offset * size_of(matrix.type));
    }
  };
  if (phase == kDown) {
    prefetch(problem.middle, 1);
  } else if (args.has_terms) {
    prefetch(problem.diagonal, 1);
    prefetch(problem.bias, 1);
    prefetch(problem.add, vectors.count);
  }
}

template <class T>
LOWRANK_DEVICE void store_partials(const Args& args, Place place, const Task& task,
                                   const Vectors& vectors, const Partials<Sum<T>>& partials) {
  const Tiling& tiling = args.plan.tiling[kDown];
  const Matrix& middle = args.problem.middle;
  const TileSums<Sum<T>> sums(tiling, vectors.count);
  for_each_output<1>(
      tiling, task.rows, vectors.count,
      [&](int vector, int row) {
        const Sum<T> sum = sums.total(vector, row);
        return middle.data ? sum * read<T>(middle, place.offset(middle, task.row + row)) : sum;
      },
      [&](int vector, int row, Sum<T> value) {
        partials.own(task.split, vector)[task.row + row] = value;
      });
}

// scale(vector) multiplies the product.
template <class T, int kBatch, class Scale>
LOWRANK_DEVICE void store_result(const Args& args, Place place, const Task& task,
                                 const Vectors& vectors, Scale scale) {
  const Tiling& tiling = args.plan.tiling[kUp];
  const Problem& problem = args.problem;
  const TileSums<Sum<T>> sums(tiling, vectors.count);
  const auto product = [&](int vector, int row) { return sums.total(vector, row) * scale(vector); };
  const int64_t corner = place.offset(problem.y, task.row);
  const auto store = [&](int vector, int row, Sum<T> value) {
    write<T>(problem.y, corner + Place{}.offset(problem.y, row, vectors[vector]), value);
  };
  if (!args.has_terms) return for_each_output<kBatch>(tiling, task.rows, vectors.count, product, store);
  for_each_output<kBatch>(
      tiling, task.rows, vectors.count,
      [&](int vector, int row) {
        return product(vector, row) + terms_of<T>(problem, place, task.row + row, vectors[vector]);
      },
      store);
}

// B X is kept in the factors' type, but in float32 where float16 could overflow.
template <class T>
using Kept = std::conditional_t<std::is_same_v<T, Float16>, float, T>;

// The first block of the up phase copies B X out for the backward pass, with zeros past `rank`.
template <class T>
LOWRANK_DEVICE void keep_partials(const Args& args, Place place, int rank, const Vectors& vectors,
                                  const Partials<Sum<T>>& partials) {
  const Matrix& kept = args.problem.kept;
  if (kept.data == nullptr || blockIdx.x != 0) return;
  constexpr int kValues = kPerWord<Sum<T>>;
  const int k = static_cast<int>(args.problem.k);
  partials.template gather<2>(rank, ceil_div(k, kValues), [&](int vector, int word, uint4 bits) {
    Sum<T> values[kValues];
    unpack<Sum<T>>(bits, values);
#pragma unroll
    for (int e = 0; e < kValues; ++e) {
      const int row = word * kValues + e;
      if (row >= k) break;
      static_cast<Kept<T>*>(kept.data)[place.offset(kept, row, vectors[vector])] =
          static_cast<Kept<T>>(values[e]);
    }
  });
}

}  // namespace lowrank
