// The kernel for several vectors, for indexed vectors, and for factors of any strides. Both
// operands stream through a ring of stages in shared memory, and `Math` multiplies them there.
#pragma once

#include "lowrank/kernels/groups.cuh"
#include "lowrank/kernels/staging.cuh"

namespace lowrank {

// The ring of one task. `stream_x` is false where the vectors stay in shared memory.
class Ring {
 public:
  LOWRANK_DEVICE Ring(const Tiling& tiling, const StagedOperand& factor, const StagedOperand& x,
                      int depth, bool stream_x)
      : tiling_(tiling), factor_(factor), x_(x), depth_(depth), stream_x_(stream_x) {}

  LOWRANK_DEVICE bool has(int chunk) const { return chunk * tiling_.chunk < depth_; }
  LOWRANK_DEVICE int depth(int chunk) const {
    return min(tiling_.chunk, depth_ - chunk * tiling_.chunk);
  }
  LOWRANK_DEVICE SharedMatrix factor(int chunk) const { return factor_.in(stage(chunk)); }
  LOWRANK_DEVICE SharedMatrix x(int chunk) const { return x_.in(x_stage(chunk)); }

  LOWRANK_DEVICE void copy_factor(int chunk) const {
    factor_.copy(stage(chunk), chunk * tiling_.chunk, depth(chunk));
  }
  LOWRANK_DEVICE void copy_x(int chunk) const {
    x_.copy(x_stage(chunk), chunk * tiling_.chunk, depth(chunk));
  }

  // Waits for a chunk, when each of the first kStages was committed, and each since as a stage
  // came free.
  LOWRANK_DEVICE void await(int chunk) const {
    if (has(chunk + kStages - 1)) {
      ptx::await_copies<kStages - 1>();
    } else if (has(chunk + 2)) {
      ptx::await_copies<2>();
    } else if (has(chunk + 1)) {
      ptx::await_copies<1>();
    } else {
      ptx::await_copies<0>();
    }
    __syncthreads();
  }

  LOWRANK_DEVICE void refill(int chunk) const {
    if (!has(chunk + kStages)) return;
    __syncthreads();
    copy_factor(chunk + kStages);
    if (stream_x_) copy_x(chunk + kStages);
    ptx::commit_copies();
  }

 private:
  LOWRANK_DEVICE char* stage(int chunk) const {
    return shared_at<char>(tiling_.work_offset + chunk % unsigned{kStages} * tiling_.stage_bytes);
  }
  LOWRANK_DEVICE char* x_stage(int chunk) const { return stage(chunk) + tiling_.factor.bytes; }

  const Tiling& tiling_;
  const StagedOperand& factor_;
  const StagedOperand& x_;
  int depth_;
  bool stream_x_;
};

// Multiplies the chunks as they arrive, and leaves the sums where the stages were.
template <class Math, class X, class VectorsOf>
LOWRANK_DEVICE void drain(const Ring& ring, const Tiling& tiling, int rows, int vectors,
                          VectorsOf vectors_of) {
  const int row = (warp_id() & ((1 << tiling.spread_log2) - 1)) * kWarpRows;
  const WarpShare share{row, rows - row, vectors, warp_id() >> tiling.spread_log2, tiling.parts};
  const bool works = share.rows > 0 && share.part < share.parts;
  Math math;
#pragma unroll 1
  for (int chunk = 0; ring.has(chunk); ++chunk) {
    ring.await(chunk);
    if (works) math.template multiply<X>(ring.factor(chunk), vectors_of(chunk), ring.depth(chunk), share);
    ring.refill(chunk);
  }
  __syncthreads();
  if (works) math.store(TileSums<Sum<typename Math::Element>>(tiling, vectors), share);
  __syncthreads();
}

template <class T>
LOWRANK_DEVICE StagedOperand staged_factor(const Tiling& tiling, const Pair::Factor& factor,
                                           const Task& task) {
  return {tiling.factor,     factor.data, task.start * factor.col_stride, factor.row_stride,
          factor.col_stride, sizeof(T),   Vectors{task.row, task.rows}};
}

template <class Math>
LOWRANK_DEVICE void staged_down(const Args& args, const Group& group, const Vectors& vectors) {
  using T = typename Math::Element;
  const Problem& problem = args.problem;
  const Tiling& tiling = args.plan.tiling[kDown];
  const Task task = task_of(args, kDown, group.rank);
  if (task.rows <= 0) return;
  const StagedOperand factor = staged_factor<T>(tiling, group.factor<T>(args, kDown), task);
  const StagedOperand x(tiling.vectors, problem.x.data, group.place.offset(problem.x, task.start),
                        problem.x.col_stride, problem.x.row_stride,
                        sizeof(T) == 4 ? size_of(problem.x.type) : sizeof(T), vectors);
  const Ring ring(tiling, factor, x, task.depth, true);
#pragma unroll 1
  for (int chunk = 0; chunk < kStages && ring.has(chunk); ++chunk) {
    ring.copy_factor(chunk);
    ring.copy_x(chunk);
    ptx::commit_copies();
  }
  prefetch_factor<T>(args, kUp, group.factor<T>(args, kUp), problem.n, group.rank);
  prefetch_terms(args, kDown, group.place, task, vectors);
  with_operand_type<T>(problem.x.type, [&]<class X>(X) {
    drain<Math, X>(ring, tiling, task.rows, vectors.count, [&](int chunk) { return ring.x(chunk); });
  });
  store_partials<T>(args, group.place, task, vectors, {args, group.problem, vectors});
  __syncthreads();
}

template <class Math>
LOWRANK_DEVICE void staged_up(const Args& args, const Group& group, const Vectors& vectors,
                              Handoff& handoff) {
  using T = typename Math::Element;
  using Value = Sum<T>;
  const Problem& problem = args.problem;
  const Plan& plan = args.plan;
  const Tiling& tiling = plan.tiling[kUp];
  const Task task = task_of(args, kUp, group.rank);
  if (task.rows <= 0) return;
  const Partials<Value> partials(args, group.problem, vectors);
  const StagedOperand factor = staged_factor<T>(tiling, group.factor<T>(args, kUp), task);
  const StagedOperand x(tiling.vectors, args.scratch,
                        group.problem * problem.vectors * plan.rank_pitch, plan.rank_pitch, 1,
                        sizeof(Value), vectors);
  const Ring ring(tiling, factor, x, task.depth, plan.streamed);
#pragma unroll 1
  for (int chunk = 0; chunk < kStages && ring.has(chunk); ++chunk) {
    ring.copy_factor(chunk);
    if (!plan.streamed) ptx::commit_copies();
  }
  prefetch_terms(args, kUp, group.place, task, vectors);
  Value scale = 0;
  if (group.rank > 0) {
    scale = scale_of<T>(problem, group.pair) * static_cast<Value>(group.entry ? group.entry->scale : 1);
  }

  handoff.wait();
  char* resident = shared_at<char>(tiling.vectors_offset);
  if (plan.streamed) {
#pragma unroll 1
    for (int chunk = 0; chunk < kStages && ring.has(chunk); ++chunk) {
      ring.copy_x(chunk);
      ptx::commit_copies();
    }
  } else if (group.rank > 0) {
    partials.template gather<8>(
        group.rank, ceil_div(group.rank, kPerWord<Value>), [&](int vector, int word, uint4 bits) {
          reinterpret_cast<uint4*>(resident + vector * tiling.vectors.pitch)[word] = bits;
        });
  }
  drain<Math, Value>(ring, tiling, task.rows, vectors.count, [&](int chunk) {
    const char* data =
        plan.streamed ? ring.x(chunk).data : resident + chunk * tiling.chunk * sizeof(Value);
    return SharedMatrix{data, tiling.vectors.pitch, sizeof(Value), true, false};
  });
  store_result<T, 4>(args, group.place, task, vectors, [&](int vector) {
    // An index out of range cannot raise without stalling the stream, so its result is NaN.
    const bool invalid =
        group.pair == Group::kNoPair && index_of(problem.index, vectors[vector]) != -1;
    return invalid ? static_cast<Value>(NAN) : scale;
  });
  keep_partials<T>(args, group.place, group.rank, vectors, partials);
  __syncthreads();
}

template <class Math>
__global__ __launch_bounds__(kThreads, kBlocksPerSm) void staged_kernel(
    const __grid_constant__ Args args, const __grid_constant__ PairTable table) {
  using T = typename Math::Element;
  Handoff handoff(args.launch);
  Group group = plain_group(args);
  if (args.launch.first == kDown) {
    prefetch_factor<T>(args, kDown, group.factor<T>(args, kDown), group.rank, args.problem.m);
  }
  handoff.begin();
  if (args.problem.index.data) group = indexed_group(args, table);

  // A cluster holds B X for one turn of vectors at a time. Scratch memory holds it for all.
  const int size = args.plan.group;
  int first = group.first_turn;
#pragma unroll 1
  do {
    const int end = args.plan.cluster > 0 ? min(group.count, (first + 1) * size) : group.count;
    if (args.launch.first == kDown) {
#pragma unroll 1
      for (int turn = first; turn * size < end; turn += group.turn_step) {
        staged_down<Math>(args, group, group.vectors(turn, size));
      }
      handoff.arrive();
    }
    if (args.launch.last == kUp) {
#pragma unroll 1
      for (int turn = first; turn * size < end; turn += group.turn_step) {
        staged_up<Math>(args, group, group.vectors(turn, size), handoff);
      }
      handoff.wait();
      handoff.leave();
      handoff.end();
    }
    first += group.turn_step;
  } while (args.plan.cluster > 0 && first * size < group.count);
}

}  // namespace lowrank
