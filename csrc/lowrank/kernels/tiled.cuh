// Both phases are one routine, Y = epilogue(M X) over a tile. forms.cuh makes kernels of it.
#pragma once

#include "lowrank/kernels/partials.cuh"
#include "lowrank/kernels/reduce.cuh"
#include "lowrank/kernels/terms.cuh"

namespace lowrank {

// The rows that a thread finishes at once.
template <class Walks>
inline constexpr int kStoreRows = Walks::kVectors == 1 ? 1 : 4;

// With kPins, a task works out before each wait the addresses that it needs after it. That gains
// 0.2 us, but a kernel with every walk in it has no registers to spare.
template <class Walks, class Walker, bool kRagged, bool kPins, class Group>
LOWRANK_DEVICE void down_task(const Args& args, const Group& group, const Vectors& vectors,
                              const Team& team) {
  using T = typename Walks::Element;
  using Value = Sum<T>;
  constexpr int kRows = kStoreRows<Walks>;
  constexpr bool kPeriodic = kRagged && Walker::kByRows;
  const Tiling& tiling = args.phase[kDown].tiling;
  const Source source = group.source(args, kDown);
  const int ranks = 1 << args.standalone_log2;
  const Task task =
      task_of<kPeriodic>(source, tiling, args.standalone ? blockIdx.x & (ranks - 1) : blockIdx.x);
  if (LOWRANK_RARELY(task.rows <= 0)) return team.meet(kDown, vectors.turn);
  const SharedVectors<T> x(tiling, vectors);
  Walker walker(source, task, tiling);
  using Fill =
      std::conditional_t<kRagged, ScatterFill<T, Walks::kVectors>, WordFill<T, Walks::kVectors>>;
  Fill fill(args.x, group.x_offset, task, vectors, walker.shift(), x);
  walker.load();
  team.meet(kDown, vectors.turn);
  // Several scattered vectors hold too many registers to wait for what follows.
  constexpr bool kFillsFirst = kRagged && Walks::kVectors > 1;
  if constexpr (kFillsFirst) fill.finish();

  const Totals<Value, kRows> totals(tiling, task, vectors);
  const Spread spread = spread_over<Walks::kVectors>(vectors, false);
  const Partials<Value> partials(args, group.first_partial, spread);
  const int split = task.split >> tiling.peers_log2;
  const auto row_of = [&](int at) { return totals.row + at * task.row_step; };
  // In a standalone plan, a thread for each block of the cluster takes each run.
  Spread senders = spread;
  senders.first >>= args.standalone_log2;
  senders.step >>= args.standalone_log2;
  auto runs = totals.runs(senders, partials.at(split, row_of(senders.first * kRows)),
                          task.row_step << args.gather_log2);
  if constexpr (kPins) runs.pin();
  const TileSums<Value> sums = walker.template view<kPins>(totals.warps);
  if (LOWRANK_RARELY(args.has_extra[kDown])) {
    const Matrix& middle = args.problem.middle;
    totals.stage_extra(spread,
                       [&](int row) { return read<T>(middle, group.place.offset(middle, row)); });
  }
  if constexpr (!kFillsFirst) fill.finish();
  team.sync(kDown);
  walker.run(x, sums);
  totals.collect(team, kDown, spread);
  runs.for_each(args.has_extra[kDown], [&](auto total, const auto& extra) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      Value& value = total.values[i];
      if (args.has_extra[kDown]) value *= extra.values[i];
      // In one part, the up phase takes B X as it is.
      if constexpr (Walks::kRoundsToTf32) {
        if (args.partials_log2 == 0) value = ptx::round_to_tf32(value);
      }
    }
    put_partials(args, team, partials, runs, spread.first & (ranks - 1), split, row_of(runs.at),
                 task.row_step, total);
  });
}

// Copies a task's part of B X out for the backward pass, with zeros past the rank.
template <class T>
LOWRANK_DEVICE void keep(const Problem& problem, Place place, const Sum<T>* from, const Task& task,
                         int segment, const Spread& spread) {
  const int rows = min(segment, static_cast<int>(problem.k) - task.start);
  for_each_run<1>(spread, rows, [&](int row) {
    const int64_t offset = place.offset(problem.kept, task.start + row, spread.vector);
    static_cast<Kept<T>*>(problem.kept.data)[offset] =
        static_cast<Kept<T>>(row < task.depth ? from[row] : 0);
  });
}

template <class Walks, class Walker, bool kRagged, bool kPins, class Group>
LOWRANK_DEVICE void up_task(const Args& args, const Group& group, const Vectors& vectors,
                            const Team& team) {
  using T = typename Walks::Element;
  using Value = Sum<T>;
  constexpr int kRows = kStoreRows<Walks>;
  const Tiling& tiling = args.phase[kUp].tiling;
  const Source source = group.source(args, kUp);
  const Task task = task_of<kRagged>(source, tiling, blockIdx.x);
  if (LOWRANK_RARELY(task.rows <= 0)) {
    team.meet(kUp, vectors.turn);
    if (args.standalone) receive_partials<Value>(args, team, vectors, task.depth);
    return;
  }
  Walker walker(source, task, tiling);
  walker.load();

  const SharedVectors<Value> x(tiling, vectors);
  const Totals<Value, kRows> totals(tiling, task, vectors);
  const Spread spread = spread_over<Walks::kVectors>(vectors, args.y.vectors_adjacent);
  const Value scale = group.scale(spread.vector);
  const int size = operand_size<T>(args.y.type);
  const int64_t first = group.y_offset + times(spread.vector, args.y.vector_stride) +
                        times(totals.row + spread.first * kRows * task.row_step, args.y.row_stride);
  const int64_t stride = times(task.row_step, args.y.row_stride);
  auto runs = totals.runs(spread, static_cast<char*>(args.y.data) + first * size, stride * size);
  PartialsFill<Walks, kRagged> fill(args, group.first_partial, vectors, task, walker.shift(), x);
  if constexpr (kPins) {
    runs.pin();
    fill.pin();
  }
  const TileSums<Value> sums = walker.template view<kPins>(totals.warps);
  if (LOWRANK_RARELY(args.has_extra[kUp])) {
    totals.stage_extra(spread, [&](int row) {
      return terms_of<T>(args.problem, group.place, row, spread.vector);
    });
  }
  team.meet(kUp, vectors.turn);
  fill.finish(args, team, vectors);
  team.sync(kUp);
  walker.run(x, sums);
  totals.collect(team, kUp, spread);
  runs.for_each(args.has_extra[kUp], [&](auto total, const auto& extra) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) total.values[i] = total.values[i] * scale + extra.values[i];
    with_operand_type<T>(args.y.type, [&]<class Element>(Element) {
      store_run<kRows>(reinterpret_cast<Element*>(runs.to), stride, runs.left, total.values);
    });
  });
  if (LOWRANK_RARELY(args.keeps && task.row == 0)) {
    keep<T>(args.problem, group.place, x[spread.slot] + walker.shift(), task, tiling.segment,
            spread);
  }
}

template <class Walks, Phase kPhase, Walk kWalk, bool kRagged, bool kPins, class Group>
LOWRANK_DEVICE void run_task(const Args& args, const Group& group, const Vectors& vectors,
                             const Team& team) {
  using Walker = std::conditional_t<kWalk == Walk::kColumns, typename Walks::Columns,
                                    typename Walks::template Rows<kWalk, kRagged>>;
  if constexpr (kPhase == kDown) {
    down_task<Walks, Walker, kRagged, kPins>(args, group, vectors, team);
  } else {
    up_task<Walks, Walker, kRagged, kPins>(args, group, vectors, team);
  }
}

}  // namespace lowrank
