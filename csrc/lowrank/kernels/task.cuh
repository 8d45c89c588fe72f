// Which part of a phase a block computes, and how its threads share the vectors.
#pragma once

#include "lowrank/kernels/elements.cuh"

namespace lowrank {

struct Task {
  int row;
  int row_step;
  int rows;  // Not positive when the block has no task.
  int split;
  int start;
  int depth;
  const char* corner;  // The factor's element (row, start).
};

template <bool kPeriodic>
LOWRANK_DEVICE Task task_of(const Source& source, const Tiling& tiling, unsigned number) {
  const int period_log2 = kPeriodic ? tiling.period_log2 : 0;
  const int tile = static_cast<int>(number >> tiling.splits_log2);
  Task task;
  task.row_step = 1 << period_log2;
  task.row =
      ((tile >> period_log2) * tiling.tile_rows << period_log2) + (tile & (task.row_step - 1));
  task.rows =
      min(int{tiling.tile_rows}, (source.rows - task.row + task.row_step - 1) >> period_log2);
  task.split = static_cast<int>(number) & ((1 << tiling.splits_log2) - 1);
  task.start = task.split * tiling.segment;
  task.depth = max(0, min(tiling.segment, source.depth - task.start));
  task.corner =
      source.data + times(task.row, source.row_bytes) + times(task.start, source.col_bytes);
  return task;
}

template <class T>
LOWRANK_DEVICE Source source_at(const Args& args, Phase phase, Place place) {
  Source source = args.phase[phase].source;
  source.data += place.offset(args.problem.factor[phase], 0) * int64_t{sizeof(T)};
  return source;
}

// The vectors that a task multiplies: a run of them, or those that an index lists.
struct Vectors {
  int first = 0;
  int count = 1;
  const uint8_t* listed = nullptr;
  int turn = 0;  // How many tasks the team has done before.

  LOWRANK_DEVICE int operator[](int i) const { return first + (listed ? listed[i] : i); }
};

// In every copy to or from a tile, a thread serves one vector, at positions first, first + step...
struct Spread {
  int slot;  // Among the task's vectors.
  int vector;
  int first;
  int step;
  bool active;
};

// With `vectors_adjacent`, neighbouring threads take neighbouring vectors, not positions.
template <int kVectors>
LOWRANK_DEVICE Spread spread_over(const Vectors& vectors, bool vectors_adjacent) {
  if constexpr (kVectors == 1) return {0, vectors.first, thread_id(), kThreads, true};
  const int slots_log2 = 32 - __clz(vectors.count - 1);
  const int step = kThreads >> slots_log2;
  const int slot = vectors_adjacent ? thread_id() & ((1 << slots_log2) - 1)
                                    : thread_id() >> (kThreadsLog2 - slots_log2);
  const int first = vectors_adjacent ? thread_id() >> slots_log2 : thread_id() & (step - 1);
  return {slot, vectors[min(slot, vectors.count - 1)], first, step, slot < vectors.count};
}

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

// A task's part of the vectors in shared memory, placed to match the words of the factor.
template <class Weight>
struct SharedVectors {
  char* data;
  int pitch;
  int count;

  LOWRANK_DEVICE SharedVectors(const Tiling& tiling, const Vectors& vectors)
      : data(shared_at<char>(tiling.vectors_offset)),
        pitch(tiling.vector_pitch),
        count(vectors.count) {}

  // Slots past the last repeat it. Their sums are dropped.
  LOWRANK_DEVICE Weight* operator[](int slot) const {
    return reinterpret_cast<Weight*>(data + (slot == 0 ? 0 : min(slot, count - 1) * pitch));
  }
};

// Asks L2 for this block's share of the start of B, so that DRAM is at work while the block finds
// its task.
LOWRANK_DEVICE void prefetch_b(const Args& args) {
  const int start = args.prefetch_share * static_cast<int>(blockIdx.y * gridDim.x + blockIdx.x);
  const int bytes = min(args.prefetch_share, args.prefetch_bytes - start);
  if (bytes > 0 && thread_id() == kThreads - 1) {
    const char* data = args.phase[kDown].source.data;
    ptx::prefetch_range(data - lead_of(data) + start, bytes);
  }
}

}  // namespace lowrank
