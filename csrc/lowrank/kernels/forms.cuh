// The kernels that run tiled.cuh. One does any launch. A task lives for a few thousand cycles, so
// the usual launches also have kernels of their own. These work on a copy of the parameters with
// constants written over it, and the compiler drops all that they rule out.
#pragma once

#include "lowrank/kernels/indexed_groups.cuh"
#include "lowrank/kernels/tiled.cuh"

namespace lowrank {

template <class Walks, class Table, class T = typename Walks::Element>
using GroupOf =
    std::conditional_t<std::is_same_v<Table, NoTable>, PlainGroup<T, Walks::kVectors>,
                       std::conditional_t<Walks::kVectors == 1, IndexedVector<T>, IndexedGroup<T>>>;

// Calls visit<walk, ragged>() as a tiling has them, on the host or the device.
template <class Walks, Phase kPhase, class Visit>
constexpr void with_walk(const Tiling& tiling, Visit visit) {
  const auto choose = [&]<bool kRagged>() {
    if (tiling.walk == Walk::kOneRow) return visit.template operator()<Walk::kOneRow, kRagged>();
    if (tiling.walk == Walk::kFewRows) return visit.template operator()<Walk::kFewRows, kRagged>();
    if constexpr (Walks::kHasManyRows) {
      if (tiling.walk == Walk::kManyRows) {
        return visit.template operator()<Walk::kManyRows, kRagged>();
      }
    }
    // A column walk takes any alignment of the factor, so only X can make it ragged.
    if constexpr (kPhase == kDown || !kRagged) visit.template operator()<Walk::kColumns, kRagged>();
  };
  if (LOWRANK_RARELY(tiling.ragged)) return choose.template operator()<true>();
  choose.template operator()<false>();
}

template <class Walks, Phase kPhase, class Group>
LOWRANK_DEVICE void run_phase(const Args& args, const Group& group, const Team& team) {
  with_walk<Walks, kPhase>(args.phase[kPhase].tiling, [&]<Walk kWalk, bool kRagged>() {
    group.for_each_turn(team, kPhase, [&](const Vectors& vectors) {
      // The offset is 0. If the compiler knew, it would compute every address of every walk ahead
      // of the loop over the turns, and spill them.
      run_task<Walks, kPhase, kWalk, kRagged, false>((&args)[vectors.turn >> 30], group, vectors,
                                                     team);
    });
  });
}

template <class Walks, class Table>
LOWRANK_DEVICE void run_phases(const Args& args, const Table& table) {
  Team team(args);
  const GroupOf<Walks, Table> group(args, table, team);
  if (team.first() == kDown) {
    run_phase<Walks, kDown>(args, group, team);
    team.finish_down();
  }
  if (team.last() == kUp) run_phase<Walks, kUp>(args, group, team);
}

// A block of two teams leaves each thread as many registers as two blocks of one do.
template <class Walks, class Table>
__global__ __launch_bounds__(kBlocksPerSm* kThreads,
                             1) void any_launch_kernel(const __grid_constant__ Args args,
                                                       const __grid_constant__ Table table) {
  run_phases<Walks>(args, table);
}

// A launch that begins with `phase`, has no batch and keeps nothing.
LOWRANK_DEVICE Args usual(Args args, Phase phase) {
  args.first = args.last = phase;
  args.batched = args.keeps = false;
  return args;
}

template <class Walks, class Table>
__global__ __launch_bounds__(kBlocksPerSm* kThreads,
                             1) void standalone_kernel(const __grid_constant__ Args given,
                                                       const __grid_constant__ Table table) {
  Args args = usual(given, kDown);
  args.standalone = true;
  args.phase[kDown].tiling.peers_log2 = args.phase[kUp].tiling.peers_log2 = 0;
  run_phases<Walks>(args, table);
}

// A launch of the chained schedule.
template <class Walks, class Table, Phase kPhase, Walk kWalk, bool kRagged>
__global__ __launch_bounds__(kThreads,
                             kBlocksPerSm) void phase_kernel(const __grid_constant__ Args given,
                                                             const __grid_constant__ Table table) {
  Args args = usual(given, kPhase);
  args.standalone = false;
  args.standalone_log2 = 0;
  const Team team(args);
  const GroupOf<Walks, Table> group(args, table, team);
  group.for_each_turn(team, kPhase, [&](const Vectors& vectors) {
    run_task<Walks, kPhase, kWalk, kRagged, true>(args, group, vectors, team);
  });
}

}  // namespace lowrank
