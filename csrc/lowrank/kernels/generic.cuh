// The plain kernel: a warp for each row, any strides, any rank, and no shared operand.
#pragma once

#include "lowrank/kernels/indexed_groups.cuh"
#include "lowrank/kernels/tiled.cuh"

namespace lowrank {

// Calls emit(row, sum) in one lane for each row from `first` up to `end` of the factor times
// weight(0), weight(1) and so on.
template <class T, class Weight, class Emit>
LOWRANK_DEVICE void plain_product(const Source& source, int first, int end, Weight weight,
                                  Emit emit) {
  for (int row = first + warp_id(); row < end; row += kWarps) {
    Sum<T> sum = 0;
    const char* line = source.data + row * source.row_bytes;
#pragma unroll 4
    for (int at = lane_id(); at < source.depth; at += kWarpSize) {
      sum += static_cast<Sum<T>>(*reinterpret_cast<const T*>(line + at * source.col_bytes)) *
             weight(at);
    }
    butterfly<1>(&sum, 1, kWarpSize, [&](int, Sum<T> total) { emit(row, total); });
  }
}

template <class T>
__global__ __launch_bounds__(kThreads, kBlocksPerSm) void generic_kernel(
    const __grid_constant__ Args args, const __grid_constant__ PairTable table) {
  using Value = Sum<T>;
  const Problem& problem = args.problem;
  Team team(args);
  const IndexedGroup<T> group(args, table, team);
  // Calls visit(source, task, vector, its B X) for each vector of the group.
  const auto for_each_vector = [&](Phase phase, auto visit) {
    const Source source = group.source(args, phase);
    const Task task = task_of<false>(source, args.phase[phase].tiling, blockIdx.x);
    group.for_each_turn(team, phase, [&](const Vectors& vectors) {
      for (int slot = 0; slot < vectors.count; ++slot) {
        visit(source, task, vectors[slot], Partials<Value>(args, vectors[slot], {}).at(0, 0));
      }
    });
  };
  if (team.first() == kDown) {
    for_each_vector(kDown, [&](const Source& source, const Task& task, int vector, Value* t) {
      plain_product<T>(
          source, task.row, task.row + task.rows,
          [&](int at) { return read<T>(problem.x, Place{}.offset(problem.x, at, vector)); },
          [&](int row, Value sum) { t[row] = sum; });
    });
    team.finish_down();
  }
  if (team.last() != kUp) return;
  team.await_down(0);
  for_each_vector(kUp, [&](const Source& source, const Task& task, int vector, Value* t) {
    plain_product<T>(
        source, task.row, task.row + task.rows, [&](int at) { return t[at]; },
        [&](int row, Value sum) {
          write<T>(problem.y, Place{}.offset(problem.y, row, vector),
                   sum * group.scale(vector) + terms_of<T>(problem, {}, row, vector));
        });
    if (args.keeps && blockIdx.x == 0) {
      keep<T>(problem, {}, t, task, args.phase[kUp].tiling.segment,
              {0, vector, thread_id(), kThreads, true});
    }
  });
}

}  // namespace lowrank
