// Which part of a phase a block computes, and how its threads share the vectors.
#pragma once

#include "lowrank/blocks/elements.cuh"
#include "lowrank/kernels/gemv/params.h"

namespace lowrank::gemv {

struct Tile {
  int row;
  int row_step;
  int rows;  // Not positive when the block has no tile.
  int split;
  int start;
  int cols;
  bool stays_in_l2 = false;
  const char* corner;  // The factor's element (row, start).
};

template <bool kPeriodic>
LOWRANK_DEVICE Tile tile_of(const FactorView& factor, const Tiling& tiling, unsigned number) {
  const int period_log2 = kPeriodic ? tiling.period_log2 : 0;
  const int row_tile = static_cast<int>(number >> tiling.split_k_log2);
  Tile tile;
  tile.row_step = 1 << period_log2;
  tile.row = ((row_tile >> period_log2) * tiling.tile_rows << period_log2) +
             (row_tile & (tile.row_step - 1));
  tile.rows =
      min(int{tiling.tile_rows}, (factor.rows - tile.row + tile.row_step - 1) >> period_log2);
  tile.split = static_cast<int>(number) & ((1 << tiling.split_k_log2) - 1);
  tile.start = tile.split * tiling.split_cols;
  tile.cols = max(0, min(tiling.split_cols, factor.cols - tile.start));
  tile.corner =
      factor.data + times(tile.row, factor.row_bytes) + times(tile.start, factor.col_bytes);
  return tile;
}

// The vectors that a tile multiplies.
struct Vectors {
  int first = 0;
  int count = 1;
  const int* listed = nullptr;  // Or else they follow `first`.

  LOWRANK_DEVICE int operator[](int slot) const { return listed ? listed[slot] : first + slot; }
};

// In every copy to or from a tile, a thread serves one vector, at positions first, first + step...
struct ThreadMap {
  int slot;  // Among the tile's vectors.
  int vector;
  int first;
  int step;
  bool active;
};

// With `vectors_adjacent`, neighbouring threads take neighbouring vectors, not positions.
template <int kVectors>
LOWRANK_DEVICE ThreadMap map_threads(const Vectors& vectors, bool vectors_adjacent,
                                     int thread = thread_id()) {
  if constexpr (kVectors == 1) return {0, vectors.first, thread, kThreads, true};
  const int slots_log2 = 32 - __clz(vectors.count - 1);
  const int step = kThreads >> slots_log2;
  const int slot =
      vectors_adjacent ? thread & ((1 << slots_log2) - 1) : thread >> (kThreadsLog2 - slots_log2);
  const int first = vectors_adjacent ? thread >> slots_log2 : thread & (step - 1);
  return {slot, vectors[min(slot, vectors.count - 1)], first, step, slot < vectors.count};
}

// Calls visit(row) for the first of each fragment of kRows rows that is this thread's.
template <int kRows, class Visit>
LOWRANK_DEVICE void for_each_fragment(const ThreadMap& map, int rows, Visit visit) {
  int row = map.first * kRows;
  if (!map.active || row >= rows) return;
#pragma unroll 1
  do {
    visit(row);
    row += map.step * kRows;
  } while (LOWRANK_RARELY(row < rows));
}

// A tile's part of the vectors in shared memory, placed to match the chunks of the factor.
template <class X>
struct SharedVectors {
  char* data;
  int pitch;
  int count;

  LOWRANK_DEVICE SharedVectors(const Tiling& tiling, const Vectors& vectors)
      : data(shared_at<char>(tiling.vectors_offset)),
        pitch(tiling.vector_pitch),
        count(vectors.count) {}

  // Slots past the last repeat it. Their sums are dropped.
  LOWRANK_DEVICE X* operator[](int slot) const {
    return reinterpret_cast<X*>(data + (slot == 0 ? 0 : min(slot, count - 1) * pitch));
  }
};

// Asks L2 for this block's share of the start of B, so that DRAM is at work while the block finds
// its tile.
LOWRANK_DEVICE void prefetch_b(const Params& params, const char* data) {
  const int start = params.prefetch_share * static_cast<int>(blockIdx.y * gridDim.x + blockIdx.x);
  const int bytes = min(params.prefetch_share, params.prefetch_bytes - start);
  if (bytes > 0 && thread_id() == kThreads - 1) {
    ptx::prefetch_bulk_l2(data - misalignment(data) + start, bytes);
  }
}

}  // namespace lowrank::gemv
