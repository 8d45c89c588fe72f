// How a block finds its tile. blockIdx.x counts the blocks of a cluster and then the slices, and
// blockIdx.y the tiles of vectors.
#pragma once

#include "lowrank/arch/collectives.cuh"
#include "lowrank/blocks/dropout.cuh"
#include "lowrank/blocks/vector_tiles.cuh"
#include "lowrank/kernels/thin/params.h"

namespace lowrank::thin {

LOWRANK_DEVICE int block_in_cluster(const Tiling& tiling) {
  return static_cast<int>(blockIdx.x) & ((1 << tiling.cluster_log2) - 1);
}

// Some of the vectors that use one pair. kNoPair also stands for the entries that are out of range.
struct Group {
  int pair = 0;
  int count = 0;
  int skipped = 0;  // Those that the tiles before have.
};

// It lies in shared memory, where it takes no register from the mainloops.
struct Tile : Group {
  static constexpr int kOffset = kThreads * 4;  // What a scan uses comes before.

  FoundFactor b;
  FoundFactor a;
  int rows;
  int first_row;   // In Y.
  int first_rank;  // These two are in the saved T.
  int end_rank;
  float scale;
  DropoutMask dropout;
  int vectors[kMaxTileVectors];
  int64_t x_starts[kMaxTileVectors];  // In bytes.

  static LOWRANK_DEVICE Tile& get() { return *shared_at<Tile>(kOffset); }

  LOWRANK_DEVICE int operator[](int slot) const { return vectors[slot]; }

  LOWRANK_DEVICE void enter(const Params& params, int slot, int vector) {
    vectors[slot] = vector;
    x_starts[slot] = times(vector, params.vector_bytes);
  }

  LOWRANK_DEVICE void set(const Tiling& tiling, const FactorTable& table, const Group& group) {
    const int slice = static_cast<int>(blockIdx.x) >> tiling.cluster_log2;
    static_cast<Group&>(*this) = group;
    b = find_factor(table, slice, group.pair, kDown);
    a = find_factor(table, slice, group.pair, kUp);
    rows = table.span[slice].rows;
    first_row = table.span[slice].first_row;
    first_rank = table.span[slice].first_rank;
    end_rank = first_rank + table.span[slice].padded_rank;
  }
};
static_assert(Tile::kOffset + sizeof(Tile) <= kHeaderBytes);

// Every block counts each pair's entries in a window of the index, which is quicker than a launch
// that sorts it. A pair's vectors are cut into tiles of one size, so a pair with many has many
// clusters. The vectors without a pair count as the last one.
class Census {
 public:
  LOWRANK_DEVICE Census(const Tiling& tiling, const IndexParams& index)
      : first_(static_cast<int>(blockIdx.z) * tiling.run),
        size_(min(tiling.run, tiling.vectors - first_)) {
    int2 entries[kEach];
#pragma unroll
    for (int i = 0; i < kEach && i * kThreads < size_; ++i)
      entries[i] = load_entry(index, first_ + min(place(i), size_ - 1));
    int* const counts = shared_at<int>(kHeaderBytes);
    counts[thread_id()] = 0;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kEach; ++i) keys_[i] = kNoKey;
#pragma unroll
    for (int i = 0; i < kEach && i * kThreads < size_; ++i) {
      if (place(i) >= size_) continue;
      keys_[i] = key_of(index, pair_of(index, entries[i]));
      atomicAdd(counts + keys_[i], 1);
    }
    __syncthreads();
    count_ = counts[thread_id()];
  }

  // One thread finds the block's group, if there is one. The others get no count.
  LOWRANK_DEVICE Group find(const Tiling& tiling, const IndexParams& index) const {
    const int tiles = tiling.tile_vectors.divide(count_ + tiling.tile_vectors.value - 1);
    int before[] = {tiles};
    Block::exclusive_sum(before);
    const int own = static_cast<int>(blockIdx.y) - before[0];
    if (own < 0 || own >= tiles) return {};
    const int each = tiles > 1 ? round_up(ceil_div(count_, tiles), 8) : count_;
    return {thread_id() == index.pairs ? kNoPair : thread_id(), min(each, count_ - own * each),
            own * each};
  }

  LOWRANK_DEVICE void list(const Params& params, const IndexParams& index, Tile& tile) const {
    const Group group = tile;
    unsigned matches = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) matches |= keys_[i] == key_of(index, group.pair) ? 1U << i : 0;
    int slot[] = {__popc(matches)};
    Block::exclusive_sum(slot);
#pragma unroll 1
    for (slot[0] -= group.skipped; matches != 0; matches &= matches - 1, ++slot[0]) {
      if (slot[0] >= 0 && slot[0] < group.count)
        tile.enter(params, slot[0], first_ + place(__popc(~matches & (matches - 1))));
    }
  }

 private:
  using Block = BlockCollectives<kThreads, 1>;
  static constexpr int kEach = kMaxWindow / kThreads;
  static constexpr int kNoKey = -1;

  static LOWRANK_DEVICE int place(int number) { return number * kThreads + thread_id(); }
  static LOWRANK_DEVICE int key_of(const IndexParams& index, int pair) {
    return pair < 0 ? index.pairs : pair;
  }

  int first_;
  int size_;
  int count_;  // How many vectors the pair with this thread's number has.
  int keys_[kEach];
};

// False if the block has none.
LOWRANK_DEVICE bool find_tile(const Params& params, const FactorTable& table) {
  const Tiling& tiling = params.tiling;
  const IndexParams& index = table.index;
  Tile& tile = Tile::get();
  if (tiling.counts) {
    if (thread_id() == 0) tile.count = 0;
    const Census census(tiling, index);
    if (const Group group = census.find(tiling, index); group.count > 0)
      tile.set(tiling, table, group);
    __syncthreads();
    if (tile.count == 0) return false;
    census.list(params, index, tile);
  } else {
    const VectorTile run =
        tile_of_runs(tiling, tiling.tile_vectors.value, index, static_cast<int>(blockIdx.y));
    const int first = run.first;
    const int count = run.count;
    if (count <= 0) return false;
    if (thread_id() < count) tile.enter(params, thread_id(), first + thread_id());
    if (thread_id() == kThreads - 1)
      tile.set(tiling, table, {max(pair_of(index, first), kNoPair), count});
  }
  __syncthreads();
  return true;
}

}  // namespace lowrank::thin
