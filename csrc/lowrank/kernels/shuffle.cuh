// The kernel for one vector.
#pragma once

#include "lowrank/kernels/epilogue.cuh"
#include "lowrank/kernels/walks.cuh"

namespace lowrank {

// Copies `depth` elements of x to shared memory, with zeros up to the end of a factor's word.
template <class T>
LOWRANK_DEVICE void share_vector(const Matrix& x, int64_t offset, int depth, SharedVector<T> to) {
  constexpr int kValues = kPerWord<T>;
  constexpr int kSpread = kValues / kPerWord<Sum<T>>;
  const T* source = static_cast<const T*>(x.data) + offset;
  if (size_of(x.type) == sizeof(T) && x.row_stride == 1 && lead_of(source) == 0) {
    constexpr int kLoads = 4;
#pragma unroll 1
    for (int base = thread_id(); base * kValues < depth; base += kLoads * kThreads) {
      uint4 words[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const int at = (base + i * kThreads) * kValues;
        if (at < depth) words[i] = ptx::load_cached(source + at);
      }
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const int word = base + i * kThreads;
        const int left = depth - word * kValues;
        if (left <= 0) break;
        if (left < kValues) words[i] = truncate(words[i], left * int{sizeof(T)});
        Sum<T> values[kValues];
        unpack<T>(words[i], values);
#pragma unroll
        for (int h = 0; h < kSpread; ++h) {
          to.word(word * kSpread + h) = pack(values + h * kPerWord<Sum<T>>);
        }
      }
    }
    return;
  }
  with_operand_type<T>(x.type, [&]<class Element>(Element) {
    constexpr int kLoads = 8;
    const int padded = round_up(depth, kValues);
#pragma unroll 1
    for (int base = thread_id(); base < padded; base += kLoads * kThreads) {
      const Element* next = static_cast<const Element*>(x.data) + offset + base * x.row_stride;
      Element values[kLoads] = {};
#pragma unroll
      for (int i = 0; i < kLoads; ++i, next += kThreads * x.row_stride) {
        if (base + i * kThreads < depth) values[i] = *next;
      }
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const int at = base + i * kThreads;
        if (at < padded) to.element(at) = static_cast<Sum<T>>(values[i]);
      }
    }
  });
}

// Both phases are this routine. They differ in where the vector comes from and where the sums go.
template <class T, Phase kPhase>
LOWRANK_DEVICE void shuffle_phase(const Args& args, Handoff& handoff) {
  const Problem& problem = args.problem;
  const Tiling& tiling = args.plan.tiling[kPhase];
  const int64_t number = args.first_z + blockIdx.z;
  const Place place = place_of(args, number);
  const int rank = static_cast<int>(problem.k);
  const Task task = task_of(args, kPhase, rank);
  const Partials<Sum<T>> partials(args, number, Vectors{});
  const SharedVector<T> x{shared_at<uint4>(tiling.vectors_offset)};
  const Matrix& factor = problem.factor[kPhase];
  const int64_t line_stride = tiling.walk == Walk::kColumns ? factor.col_stride : factor.row_stride;
  const T* corner = static_cast<const T*>(factor.data) + place.offset(factor, task.row, task.start);

  if (kPhase == kDown) prefetch_factor<T>(args, kDown, factor_at<T>(factor, place), rank, problem.m);
  if (kPhase == args.launch.first) handoff.begin();
  if (task.rows > 0) {
    const Tile<T> tile{reinterpret_cast<const char*>(corner), line_stride * int64_t{sizeof(T)},
                       task.rows, task.depth, tiling.spread_log2};
    Registers held;
    with_walk<T>(tiling, [&](auto walk) { walk.load(held, tile); });
    prefetch_terms(args, kPhase, place, task, Vectors{});
    if constexpr (kPhase == kDown) {
      prefetch_factor<T>(args, kUp, factor_at<T>(problem.factor[kUp], place), problem.n, rank);
      share_vector<T>(problem.x, place.offset(problem.x, task.start), task.depth, x);
    } else {
      handoff.wait();
      const int words = round_up(rank, kPerWord<T>) / kPerWord<Sum<T>>;
      partials.template gather<4>(rank, words, [&](int, int word, uint4 bits) { x.word(word) = bits; });
    }
    __syncthreads();
    with_walk<T>(tiling, [&](auto walk) { walk.run(held, tile, x, TileSums<Sum<T>>(tiling, 1)); });
    __syncthreads();
  }
  if constexpr (kPhase == kDown) {
    store_partials<T>(args, place, task, Vectors{}, partials);
    handoff.arrive();
  } else {
    handoff.wait();
    keep_partials<T>(args, place, rank, Vectors{}, partials);
    handoff.leave();
    const Sum<T> scale = scale_of<T>(problem, 0);
    store_result<T, 2>(args, place, task, Vectors{}, [&](int) { return scale; });
    handoff.end();
  }
}

template <class T>
__global__ __launch_bounds__(kThreads, kBlocksPerSm) void shuffle_kernel(
    const __grid_constant__ Args args) {
  Handoff handoff(args.launch);
  if (args.launch.first == kDown) shuffle_phase<T, kDown>(args, handoff);
  if (args.launch.last == kUp) shuffle_phase<T, kUp>(args, handoff);
}

}  // namespace lowrank
