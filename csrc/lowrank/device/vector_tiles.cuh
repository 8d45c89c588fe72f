// How a block finds the vectors of its tile. All of its first kSearchWindow threads take part.
#pragma once

#include "lowrank/core/gemm_tiling.h"
#include "lowrank/core/vector_tiling.h"
#include "lowrank/device/index.cuh"

namespace lowrank {

struct VectorTile {
  int pair = 0;  // kNoPair also stands for the entries that are out of range.
  int count = 0;
  int first = 0;
  bool is_listed = false;  // Or else the vectors follow `first`.
  int number = 0;          // Among the tiles of its window.

  LOWRANK_DEVICE const int* listed() const;
  LOWRANK_DEVICE int operator[](int slot) const { return is_listed ? listed()[slot] : first + slot; }
};

// It lies in the header of shared memory, after the mbarrier.
struct alignas(kChunkBytes) SearchState {
  static constexpr int kOffset = 16;
  int keys[kSearchWindow];
  int listed[kMaxTileVectors];
  int leaders[kSearchWindow / kWarpSize];  // By warp.
  int pair;
  int ordinal;
  VectorTile tile;
};
static_assert(SearchState::kOffset + sizeof(SearchState) <= kGemmHeaderBytes);

LOWRANK_DEVICE const int* VectorTile::listed() const {
  return is_listed ? shared_at<SearchState>(SearchState::kOffset)->listed : nullptr;
}

// Each thread has one entry of the window. A vector leads a tile if the earlier ones of its pair
// fill whole tiles, and tiles are numbered in the order of their leaders. Nothing is sorted, since
// a sort by CUB takes longer than the rest of a small call.
LOWRANK_DEVICE VectorTile search_tile(const VectorTiling& tiling, const IndexParams& index,
                                      int number) {
  SearchState& state = *shared_at<SearchState>(SearchState::kOffset);
  const int first = ptx::opaque(static_cast<int>(blockIdx.z)) * kSearchWindow;
  const int count = min(kSearchWindow, tiling.vectors - first);
  const int thread = fresh_thread_id();
  const bool inside = thread < count;
  const int key =
      inside ? max(pair_of(index, load_entry(index, first + thread)), kNoPair) : kOutOfRange;
  state.keys[thread] = key;
  if (thread == 0) state.pair = kOutOfRange;
  int ordinal = __popc(__match_any_sync(kWholeWarp, key) & ((1U << (thread % kWarpSize)) - 1));
  __syncthreads();
  if (inside) {
#pragma unroll 8
    for (int at = 0; at < (thread / kWarpSize) * kWarpSize; at += 4) {
      const int4 four = *reinterpret_cast<const int4*>(state.keys + at);
      ordinal += (four.x == key) + (four.y == key) + (four.z == key) + (four.w == key);
    }
  }
  const bool leads = inside && (ordinal & (tiling.tile_vectors - 1)) == 0;
  const unsigned leaders = __ballot_sync(kWholeWarp, leads);
  if (thread % kWarpSize == 0) state.leaders[(thread / kWarpSize)] = __popc(leaders);
  __syncthreads();
  int before = __popc(leaders & ((1U << (thread % kWarpSize)) - 1));
#pragma unroll
  for (int warp = 0; warp < kSearchWindow / kWarpSize; ++warp) {
    if (warp < (thread / kWarpSize)) before += state.leaders[warp];
  }
  if (leads && before == number) {
    state.pair = key;
    state.ordinal = ordinal;
  }
  __syncthreads();
  const int pair = state.pair;
  const auto slot = static_cast<unsigned>(ordinal - state.ordinal);
  const bool mine = inside && key == pair && slot < static_cast<unsigned>(tiling.tile_vectors);
  if (mine) state.listed[slot] = first + thread;
  return {pair, __syncthreads_count(mine), 0, true};
}

LOWRANK_DEVICE VectorTile sorted_tile(const VectorTiling& tiling, const SortedIndex& sorted,
                                      int number) {
  const int* starts =
      sorted.tiles + times(static_cast<int>(blockIdx.z), SortedIndex::pitch(tiling)) + 2 * number;
  const int start = load_coherent<int>(starts, 0);
  const int pair = load_coherent<int>(starts, 1);
  const int count = load_coherent<int>(starts, 2) - start;
  int* listed = shared_at<SearchState>(SearchState::kOffset)->listed;
  const int thread = fresh_thread_id();
  if (thread < count) listed[thread] = load_coherent<int>(sorted.order, start + thread);
  return {pair, count, 0, true};
}

// Calls visit(tile) for each tile of this block and this launch.
template <class Visit>
LOWRANK_DEVICE void for_each_vector_tile(const VectorTiling& tiling, const IndexParams& index,
                                         const SortedIndex& sorted, Visit visit) {
#pragma unroll 1
  for (int number = static_cast<int>(blockIdx.y);;) {
    VectorTile tile;
    if (tiling.grouping == Grouping::kRuns) {
      const int run = index.data == nullptr ? 0 : number / tiling.tiles_per_run;
      const int within = (number - run * tiling.tiles_per_run) * tiling.tile_vectors;
      tile.first = run * tiling.run + within;
      tile.count = min(tiling.tile_vectors, min(tiling.run - within, tiling.vectors - tile.first));
      if (tile.count > 0) tile.pair = max(pair_of(index, tile.first), kNoPair);
    } else {
      tile = tiling.grouping == Grouping::kSearch ? search_tile(tiling, index, number)
                                                  : sorted_tile(tiling, sorted, number);
    }
    if (tile.count <= 0) return;
    // It waits in shared memory, where it takes no register from the mainloop.
    VectorTile& kept = shared_at<SearchState>(SearchState::kOffset)->tile;
    tile.number = number;
    if (thread_id() == 0) kept = tile;
    __syncthreads();
    if (is_in_this_launch(index, tile.pair)) visit(kept);
    number = kept.number + static_cast<int>(gridDim.y);
    if (number >= tiling.most_tiles) return;
    __syncthreads();
  }
}

// A tile without a pair holds both the vectors of index -1 and those out of range.
template <class T>
LOWRANK_DEVICE Scale<Acc<T>> scale_in_tile(const Scale<Acc<T>>& of_tile, const IndexParams& index,
                                           const VectorTile& tile, int vector) {
  const bool bad = tile.pair < 0 && pair_of(index, vector) == kOutOfRange;
  return bad ? Scale<Acc<T>>::out_of_range() : of_tile;
}

}  // namespace lowrank
