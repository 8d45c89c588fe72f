// The main kernel. Both phases are one routine, Y = epilogue(M X) over a tile, and a launch runs
// either or both. It lives for a few thousand cycles, so each walk gets a straight copy of it.
#pragma once

#include "lowrank/kernels/indexed_groups.cuh"
#include "lowrank/kernels/partials.cuh"
#include "lowrank/kernels/reduce.cuh"

namespace lowrank {

// The rows that a thread finishes at once.
template <class Walks>
inline constexpr int kStoreRows = Walks::kVectors == 1 ? 1 : 4;

template <class Walks, class Walker, bool kRagged, class Group>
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
      task_of<kPeriodic>(source, tiling, args.standalone() ? blockIdx.x & (ranks - 1) : blockIdx.x);
  if (LOWRANK_RARELY(task.rows <= 0)) return team.meet(kDown, vectors.turn);
  const SharedVectors<T> x(tiling, vectors);
  Walker walker(source, task, tiling);
  using Fill =
      std::conditional_t<kRagged, ScatterFill<T, Walks::kVectors>, WordFill<T, Walks::kVectors>>;
  Fill fill(args.x, group.x_offset, task, vectors, walker.shift(), x);
  walker.load();

  const Totals<Value, kRows> totals(tiling, task, vectors);
  const Spread spread = spread_over<Walks::kVectors>(vectors, false);
  const Partials<Value> partials(args, group.first_partial, spread);
  team.meet(kDown, vectors.turn);
  fill.finish();
  if (LOWRANK_RARELY(args.has_extra[kDown])) {
    const Matrix& middle = args.problem.middle;
    totals.stage_extra(spread,
                       [&](int row) { return read<T>(middle, group.place.offset(middle, row)); });
  }
  team.sync(kDown);
  walker.run(x, totals.warps);
  totals.collect(team, kDown, spread);
  // In a standalone plan, a thread for each block of the cluster takes each run.
  for_each_run<kRows>(spread, round_up(totals.rows, kRows) * ranks, [&](int item) {
    const unsigned run = static_cast<unsigned>(item) / kRows;
    const int at = static_cast<int>(run >> args.standalone_log2) * kRows;
    Run<Value, kRows> total = totals.total(spread.slot, at);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      Value& value = total.values[i];
      if (args.has_extra[kDown]) value *= totals.extra(spread.slot, at).values[i];
      // In one part, the up phase takes B X as it is.
      if constexpr (Walks::kRoundsToTf32) {
        if (args.partials_log2 == 0) value = ptx::round_to_tf32(value);
      }
    }
    put_partials(args, team, partials, run & (ranks - 1), task.split >> tiling.peers_log2,
                 totals.row + at * task.row_step, task.row_step, totals.rows - at, total);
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

template <class Walks, class Walker, bool kRagged, class Group>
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
    if (args.standalone()) receive_partials<Value>(args, team, vectors, task.depth);
    return;
  }
  Walker walker(source, task, tiling);
  walker.load();

  const SharedVectors<Value> x(tiling, vectors);
  const Totals<Value, kRows> totals(tiling, task, vectors);
  const Spread spread = spread_over<Walks::kVectors>(vectors, args.y.vectors_adjacent);
  const Value scale = group.scale(spread.vector);
  const int64_t corner = group.y_offset + times(spread.vector, args.y.vector_stride) +
                         times(totals.row, args.y.row_stride);
  const int64_t stride = times(task.row_step, args.y.row_stride);
  if (LOWRANK_RARELY(args.has_extra[kUp])) {
    totals.stage_extra(spread, [&](int row) {
      return terms_of<T>(args.problem, group.place, row, spread.vector);
    });
  }
  team.meet(kUp, vectors.turn);
  fill_partials<Walks, kRagged>(args, team, group.first_partial, vectors, task, walker.shift(), x);
  team.sync(kUp);
  walker.run(x, totals.warps);
  totals.collect(team, kUp, spread);
  for_each_run<kRows>(spread, totals.rows, [&](int at) {
    Run<Value, kRows> total = totals.total(spread.slot, at);
    Run<Value, kRows> extra{};
    if (args.has_extra[kUp]) extra = totals.extra(spread.slot, at);
#pragma unroll
    for (int i = 0; i < kRows; ++i) total.values[i] = total.values[i] * scale + extra.values[i];
    with_operand_type<T>(args.y.type, [&]<class Element>(Element) {
      Element* to = static_cast<Element*>(args.y.data) + corner + times(at, stride);
      store_run<kRows>(to, stride, totals.rows - at, total.values);
    });
  });
  if (LOWRANK_RARELY(args.keeps && task.row == 0)) {
    keep<T>(args.problem, group.place, x[spread.slot] + walker.shift(), task, tiling.segment,
            spread);
  }
}

template <class Walks, Phase kPhase, class Group>
LOWRANK_DEVICE void run_phase(const Args& args, const Group& group, const Team& team) {
  const Tiling& tiling = args.phase[kPhase].tiling;
  const auto run = [&]<class Walker, bool kRagged>() {
    group.for_each_turn(team, kPhase, [&](const Args& own, const Vectors& vectors) {
      if constexpr (kPhase == kDown) {
        down_task<Walks, Walker, kRagged>(own, group, vectors, team);
      } else {
        up_task<Walks, Walker, kRagged>(own, group, vectors, team);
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
LOWRANK_DEVICE void run_phases(const Args& args, const Group& group, Team& team) {
  if (team.first() == kDown) {
    run_phase<Walks, kDown>(args, group, team);
    team.finish_down();
  }
  if (team.last() == kUp) run_phase<Walks, kUp>(args, group, team);
}

// A block of two teams leaves each thread as many registers as two blocks of one do.
template <class Walks>
__global__ __launch_bounds__(kBlocksPerSm* kThreads,
                             1) void tiled_kernel(const __grid_constant__ Args args) {
  Team team(args);
  if (team.first() == kDown) prefetch_b(args);
  run_phases<Walks>(args, PlainGroup<typename Walks::Element, Walks::kVectors>(args), team);
}

template <class Walks>
__global__ __launch_bounds__(kBlocksPerSm* kThreads,
                             1) void indexed_kernel(const __grid_constant__ Args args,
                                                    const __grid_constant__ PairTable table) {
  Team team(args);
  using T = typename Walks::Element;
  using Group = std::conditional_t<Walks::kVectors == 1, IndexedVector<T>, IndexedGroup<T>>;
  run_phases<Walks>(args, Group(args, table, team), team);
}

}  // namespace lowrank
