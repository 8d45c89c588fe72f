// Which part of a phase a block computes.
#pragma once

#include "lowrank/kernels/elements.cuh"

namespace lowrank {

struct Task {
  int row = 0;
  int rows = 0;  // Not positive when the block has no task.
  int split = 0;
  int start = 0;
  int depth = 0;
};

LOWRANK_DEVICE Task task_of(const Args& args, Phase phase, int rank) {
  const Tiling& tiling = args.plan.tiling[phase];
  int number = static_cast<int>(blockIdx.x);
  if (phase == kUp) {
    const int row = number * tiling.tile_rows;
    return {row, min(tiling.tile_rows, static_cast<int>(args.problem.n) - row), 0, 0, rank};
  }
  // A cluster's size is a power of two, and each cluster does all of the down phase.
  if (args.plan.cluster > 0) number &= args.plan.cluster - 1;
  const int tile = tiling.splits.divide(number);
  const int split = number - tile * tiling.splits.value;
  const int row = tile * tiling.tile_rows;
  const int start = split * tiling.segment;
  return {row, min(tiling.tile_rows, rank - row), split, start,
          min(tiling.segment, static_cast<int>(args.problem.m) - start)};
}

// The vectors that a task multiplies: a run of them, or those that an index lists.
struct Vectors {
  int first = 0;
  int count = 1;
  const uint8_t* listed = nullptr;

  LOWRANK_DEVICE int operator[](int i) const { return first + (listed ? listed[i] : i); }
};

// Asks L2 for this block's share of a factor, so that DRAM has work while blocks wait. L2 is
// coherent, so this is right even while an earlier kernel is still writing the factor.
template <class T>
LOWRANK_DEVICE void prefetch_factor(const Args& args, Phase phase, const Pair::Factor& factor,
                                    int64_t rows, int64_t cols) {
  const int share = args.plan.prefetch[phase];
  if (share == 0 || thread_id() != kThreads - 1) return;
  const int64_t span = (rows - 1) * factor.row_stride + (cols - 1) * factor.col_stride + 1;
  const int64_t start = int64_t{share} * blockIdx.x;
  const int64_t left = span * int64_t{sizeof(T)} / kWordBytes * kWordBytes - start;
  if (left <= 0 || span > 2 * rows * cols) return;
  const char* data = static_cast<const char*>(factor.data);
  ptx::prefetch_range(data - lead_of(data) + start, left < share ? left : share);
}

template <class T>
LOWRANK_DEVICE Pair::Factor factor_at(const Matrix& matrix, Place place) {
  return {static_cast<const T*>(matrix.data) + place.offset(matrix, 0), matrix.row_stride,
          matrix.col_stride};
}

}  // namespace lowrank
