// The main kernel. Both phases are one routine, Y = epilogue(M X) over a tile, and a launch runs
// either or both. It lives for a few thousand cycles, so each walk gets a straight copy of it.
#pragma once

#include "lowrank/kernels/fill.cuh"
#include "lowrank/kernels/groups.cuh"
#include "lowrank/kernels/reduce.cuh"

namespace lowrank {

// The rows that a thread finishes at once.
template <class Walks>
inline constexpr int kStoreRows = Walks::kVectors == 1 ? 1 : 4;

// Calls visit(row) for the first of each run of kRows rows that is this thread's.
template <int kRows, class Visit>
LOWRANK_DEVICE void for_each_run(const Spread& spread, int rows, Visit visit) {
  int row = spread.first * kRows;
  if (!spread.active || row >= rows) return;
#pragma unroll 1
  do {
    visit(row);
    row += spread.step * kRows;
  } while (LOWRANK_RARELY(row < rows));
}

// Puts value(row of the problem) beside each of this thread's sums, while the factor is on its way.
template <int kRows, class Value, class ValueOf>
LOWRANK_DEVICE void stage_extra(const TileSums<Value>& sums, const Spread& spread, const Task& task,
                                ValueOf value) {
  for_each_run<kRows>(spread, task.rows, [&](int row) {
    Run<Value, kRows> run;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      run.values[i] = value(task.row + min(row + i, task.rows - 1) * task.row_step);
    }
    *reinterpret_cast<Run<Value, kRows>*>(sums.extra(spread.slot, row)) = run;
  });
}

template <class Walks, class Walker, bool kRagged, class Group>
LOWRANK_DEVICE void down_task(const Args& args, const PhaseArgs& phase, const Group& group,
                              const Vectors& vectors) {
  using T = typename Walks::Element;
  using Value = Sum<T>;
  constexpr int kRows = kStoreRows<Walks>;
  const Tiling& tiling = phase.tiling;
  const Source source = group.source(kDown, phase);
  const Task task = task_of < kDown, kRagged && Walker::kByRows > (source, tiling);
  if (task.rows <= 0) return;
  const SharedVectors<T> x{shared_at<char>(kGroupListBytes), tiling.vector_pitch, vectors.count};
  Walker walker(source, task, tiling);
  using Fill =
      std::conditional_t<kRagged, ScatterFill<T, Walks::kVectors>, WordFill<T, Walks::kVectors>>;
  Fill fill(args.x, group.x_offset, task, vectors, walker.shift(), x);
  walker.load();

  const TileSums<Value> sums(tiling, task.rows, vectors.count);
  const Spread spread = spread_over<Walks::kVectors>(vectors, false);
  const Partials<Value> partials(args, group.first_partial + spread.vector);
  fill.finish();
  if (LOWRANK_RARELY(args.has_extra[kDown])) {
    const Matrix& middle = args.problem.middle;
    stage_extra<kRows>(sums, spread, task,
                       [&](int row) { return read<T>(middle, group.place.offset(middle, row)); });
  }
  __syncthreads();
  walker.run(x, sums);
  __syncthreads();
  for_each_run<kRows>(spread, task.rows, [&](int row) {
    Run<Value, kRows> total = sums.template total<kRows>(spread.slot, row);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      Value& value = total.values[i];
      if (args.has_extra[kDown]) value *= sums.extra(spread.slot, row)[i];
      // Without splits, the up phase copies B X as it is.
      if constexpr (Walks::kRoundsToTf32) {
        if (tiling.splits_log2 == 0) value = ptx::round_to_tf32(value);
      }
    }
    // Neighbouring rows are whole words of the scratch memory, whose padding may hold anything.
    if (kRows == kPerWord<Value> && task.row_step == 1) {
      *reinterpret_cast<Run<Value, kRows>*>(partials.at(task.split, task.row + row)) = total;
      return;
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (row + i < task.rows)
        *partials.at(task.split, task.row + (row + i) * task.row_step) = total.values[i];
    }
  });
}

// Waits for B X, and brings it to shared memory.
template <class Walks, bool kShifted, class Value>
LOWRANK_DEVICE void fill_partials(const Args& args, int64_t first_partial, const Vectors& vectors,
                                  int rank, int shift, const SharedVectors<Value>& x,
                                  Handoff& handoff) {
  const Spread spread = spread_over<Walks::kVectors>(vectors, false);
  const Partials<Value> partials(args, first_partial + spread.vector);
  Value* to = x[spread.slot];
  if constexpr (kShifted) pad_with_zeros<typename Walks::Element>(to, shift, rank, spread);
  const auto finish = [](Value value) {
    if constexpr (Walks::kRoundsToTf32) return ptx::round_to_tf32(value);
    return value;
  };
  constexpr GatherShape kHeld = gather_shape(Walks::kVectors == 1);
  if (Walks::kVectors > 1 && !kShifted && args.phase[kDown].tiling.splits_log2 == 0) {
    handoff.wait();
    start_word_copies(to, partials.at(0, 0), rank, spread);
    ptx::await_copies<0>();
  } else {
    partials.template gather<kHeld.words, kHeld.layers, kShifted>(to + shift, rank, spread, handoff,
                                                                  finish);
  }
}

// Copies B X out for the backward pass, with zeros past the rank.
template <class T>
LOWRANK_DEVICE void keep(const Problem& problem, Place place, const Sum<T>* from, int rank,
                         const Spread& spread) {
#pragma unroll 1
  for (int row = spread.first; spread.active && row < problem.k; row += spread.step) {
    static_cast<Kept<T>*>(problem.kept.data)[place.offset(problem.kept, row, spread.vector)] =
        static_cast<Kept<T>>(row < rank ? from[row] : 0);
  }
}

template <class Walks, class Walker, bool kRagged, class Group>
LOWRANK_DEVICE void up_task(const Args& args, const PhaseArgs& phase, const Group& group,
                            const Vectors& vectors, Handoff& handoff) {
  using T = typename Walks::Element;
  using Value = Sum<T>;
  constexpr int kRows = kStoreRows<Walks>;
  const Tiling& tiling = phase.tiling;
  const Source source = group.source(kUp, phase);
  const Task task = task_of<kUp, kRagged>(source, tiling);
  if (task.rows <= 0) return;
  Walker walker(source, task, tiling);
  walker.load();

  const SharedVectors<Value> x{shared_at<char>(kGroupListBytes), tiling.vector_pitch,
                               vectors.count};
  const TileSums<Value> sums(tiling, task.rows, vectors.count);
  const Spread spread = spread_over<Walks::kVectors>(vectors, args.y.vectors_adjacent);
  const Value scale = group.scale(spread.vector);
  const int64_t corner =
      group.y_offset + spread.vector * args.y.vector_stride + task.row * args.y.row_stride;
  const int64_t stride = args.y.row_stride * task.row_step;
  if (LOWRANK_RARELY(args.has_extra[kUp])) {
    stage_extra<kRows>(sums, spread, task, [&](int row) {
      return terms_of<T>(args.problem, group.place, row, spread.vector);
    });
  }
  fill_partials<Walks, kRagged>(args, group.first_partial, vectors, task.depth, walker.shift(), x,
                                handoff);
  __syncthreads();
  walker.run(x, sums);
  __syncthreads();
  for_each_run<kRows>(spread, task.rows, [&](int row) {
    Run<Value, kRows> total = sums.template total<kRows>(spread.slot, row);
    Run<Value, kRows> extra{};
    if (args.has_extra[kUp])
      extra = *reinterpret_cast<Run<Value, kRows>*>(sums.extra(spread.slot, row));
#pragma unroll
    for (int i = 0; i < kRows; ++i) total.values[i] = total.values[i] * scale + extra.values[i];
    with_operand_type<T>(args.y.type, [&]<class Element>(Element) {
      Element* to = static_cast<Element*>(args.y.data) + corner + row * stride;
      store_run<kRows>(to, stride, task.rows - row, total.values);
    });
  });
  if (LOWRANK_RARELY(args.keeps && blockIdx.x == 0)) {
    keep<T>(args.problem, group.place, x[spread.slot] + walker.shift(), task.depth, spread);
  }
}

template <class Walks, Phase kPhase, class Group>
LOWRANK_DEVICE void run_phase(const Args& args, const Group& group, Handoff& handoff) {
  const Tiling& tiling = args.phase[kPhase].tiling;
  const auto run = [&]<class Walker, bool kRagged>() {
    group.for_each_turn(kPhase, [&](const PhaseArgs& phase, const Vectors& vectors) {
      if constexpr (kPhase == kDown) {
        down_task<Walks, Walker, kRagged>(args, phase, group, vectors);
      } else {
        up_task<Walks, Walker, kRagged>(args, phase, group, vectors, handoff);
      }
    });
  };
  const auto choose = [&]<bool kRagged>() {
    const auto by_rows = [&]<Walk kWalk>() {
      run.template operator()<typename Walks::template Rows<kWalk, kRagged>, kRagged>();
    };
    if (tiling.walk == Walk::kOneRow) return by_rows.template operator()<Walk::kOneRow>();
    if (tiling.walk == Walk::kFewRows) return by_rows.template operator()<Walk::kFewRows>();
    if constexpr (Walks::kHasManyRows) {
      if (tiling.walk == Walk::kManyRows) return by_rows.template operator()<Walk::kManyRows>();
    }
    // A column walk takes any alignment of the factor, so only X can make it ragged.
    if constexpr (kPhase == kDown || !kRagged)
      run.template operator()<typename Walks::Columns, kRagged>();
  };
  if (LOWRANK_RARELY(tiling.ragged)) return choose.template operator()<true>();
  choose.template operator()<false>();
}

template <class Walks, class Group>
LOWRANK_DEVICE void run_phases(const Args& args, const Group& group, Handoff& handoff) {
  if (args.first == kDown) {
    run_phase<Walks, kDown>(args, group, handoff);
    handoff.arrive();
  }
  if (args.last == kUp) run_phase<Walks, kUp>(args, group, handoff);
}

template <class Walks>
__global__ __launch_bounds__(kThreads,
                             kBlocksPerSm) void tiled_kernel(const __grid_constant__ Args args) {
  Handoff handoff(args);
  handoff.begin();
  prefetch_b(args);
  run_phases<Walks>(args, PlainGroup<typename Walks::Element, Walks::kVectors>(args), handoff);
}

template <class Walks>
__global__ __launch_bounds__(kThreads, kBlocksPerSm) void indexed_kernel(
    const __grid_constant__ Args args, const __grid_constant__ PairTable table) {
  Handoff handoff(args);
  handoff.begin();
  prefetch_b(args);
  run_phases<Walks>(args, IndexedGroup<typename Walks::Element>(args, table), handoff);
}

}  // namespace lowrank
