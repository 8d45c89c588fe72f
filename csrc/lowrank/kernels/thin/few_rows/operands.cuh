// How a block finds its vectors, and asks for its share of the factors.
#pragma once

#include "lowrank/kernels/thin/few_rows/params.h"
#include "lowrank/kernels/thin/few_rows/up_product.cuh"

namespace lowrank::few_rows {

// The start of shared memory.
struct Header {
  uint64_t mbarrier;
  alignas(8) uint8_t matches[kWarps];
  float scale;
  uint8_t listed[kMaxVectors];

  static LOWRANK_DEVICE Header& get() { return *shared_at<Header>(0); }
};
static_assert(sizeof(Header) <= kHeaderBytes);

// The vectors that use one pair, which the header lists. kNoPair also stands for the entries that
// are out of range.
struct Group {
  int pair = 0;
  int count = 0;
};

// In two steps, so that other loads can be issued while the index is on its way.
class Search {
 public:
  LOWRANK_DEVICE explicit Search(const Params& params) {
    const Slots slots = params.tiling.slots;
    if (slots != Slots::kTiles && thread_id() < params.vectors)
      entry_ = load_entry(params.index, thread_id());
    if (slots == Slots::kVectors) slots_entry_ = load_entry(params.index, slot());
  }

  static LOWRANK_DEVICE int slot() { return static_cast<int>(blockIdx.y); }

  // The pair of a block whose slot is not a vector.
  static LOWRANK_DEVICE int slots_pair(const Params& params) {
    return params.tiling.slots == Slots::kTiles ? 0
           : slot() < params.index.pairs        ? slot()
                                                : kNoPair;
  }

  LOWRANK_DEVICE Group finish(const Params& params) const {
    Header& header = Header::get();
    const Tiling& tiling = params.tiling;
    if (tiling.slots == Slots::kTiles)
      return {0, min(int{tiling.tile_vectors}, params.vectors - slot() * tiling.tile_vectors)};
    const bool by_vector = tiling.slots == Slots::kVectors;
    const int pair =
        by_vector ? max(pair_of(params.index, slots_entry_), kNoPair) : slots_pair(params);
    const bool mine =
        thread_id() < params.vectors && max(pair_of(params.index, entry_), kNoPair) == pair;
    const unsigned matches = __ballot_sync(kWholeWarp, mine);
    if (lane_id() == 0) header.matches[warp_id()] = __popc(matches);
    if (__syncthreads_count(by_vector && mine && thread_id() < slot()) > 0) return {};
    const uint64_t by_warp = *reinterpret_cast<const uint64_t*>(header.matches);
    const int before = sum_of_bytes(by_warp & ((uint64_t{1} << 8 * warp_id()) - 1));
    if (mine) header.listed[before + __popc(matches & ((1U << lane_id()) - 1))] = thread_id();
    return {pair, __syncthreads_count(mine)};
  }

  // The block's vector with that number.
  static LOWRANK_DEVICE int vector(const Tiling& tiling, int number) {
    return tiling.slots == Slots::kTiles ? slot() * tiling.tile_vectors + number
                                         : Header::get().listed[number];
  }

 private:
  // The sum is below 256.
  static LOWRANK_DEVICE int sum_of_bytes(uint64_t bytes) {
    return static_cast<int>(
        (static_cast<uint32_t>(bytes) + static_cast<uint32_t>(bytes >> 32)) * 0x01010101U >> 24);
  }

  int2 entry_{};
  int2 slots_entry_{};
};

// A block's columns of B, and its rows of a part's A.
struct Share {
  int first_col;
  int cols;
  int top;  // In the part.
  int rows;

  LOWRANK_DEVICE explicit Share(const Params& params) {
    // Without opaque(), all that follows from it would be held in registers through a block's
    // turns.
    const int block = ptx::opaque(static_cast<int>(blockIdx.x));
    const Part& part = params.parts[blockIdx.z];
    first_col = block * params.tiling.block_cols;
    cols = min(params.tiling.block_cols, params.cols - first_col);
    top = block * part.block_rows;
    rows = min(part.block_rows, part.rows - top);
  }
};

// Asks L2 for x and `add`, of which the blocks do not yet know who needs what.
LOWRANK_DEVICE void prefetch_vectors(const Params& params) {
  const Share share(params);
  const int first = Search::slot() * params.prefetched_vectors;
  const int end = min(first + params.prefetched_vectors, params.vectors);
  const int cols = blockIdx.z == 0 ? share.cols : 0;
  const int rows = params.add != nullptr ? share.rows : 0;
#pragma unroll 1
  for (int vector = first + warp_id(); vector < end; vector += kWarps) {
    const char* x = params.x + times(vector, params.x_bytes) + times(share.first_col, 2);
    const char* add = params.add + times(vector, params.add_bytes) +
                      times(params.parts[blockIdx.z].first_row + share.top, 2);
#pragma unroll 1
    for (int at = lane_id() * kCacheLineBytes; at < 2 * max(cols, rows);
         at += kWarpSize * kCacheLineBytes) {
      if (at < 2 * cols) ptx::prefetch_l2(x + at);
      if (at < 2 * rows) ptx::prefetch_l2(add + at);
    }
  }
}

// Finds a factor of a pair that is not negative. A begins at the part's first row.
template <class F>
LOWRANK_DEVICE FoundFactor find_factor(const Params& params, const PairList& list, int pair,
                                       Phase phase) {
  const Part& part = params.parts[blockIdx.z];
  if (params.index.listed_pairs == 0) {
    return {part.factor[phase] + times(pair, part.pair_bytes[phase]), part.row_bytes[phase],
            sizeof(F), true_rank(params.ranks, params.slice_of_part[blockIdx.z], pair, part.rank)};
  }
  FoundFactor found = factor_of(list[pair], phase, sizeof(F));
  found.data += times(phase == kUp ? part.first_row : 0, found.row_bytes);
  return found;
}

// Starts a group of copies, and returns the rank.
template <class F, int kRanks>
LOWRANK_DEVICE int copy_b(const Params& params, const PairList& list, int pair) {
  if (pair < 0) return 0;
  const Share share(params);
  const FoundFactor b = find_factor<F>(params, list, pair, kDown);
  const int line_bytes = params.tiling.block_cols * int{sizeof(F)};
  const char* from = b.data + times(warp_id(), b.row_bytes) + times(share.first_col, sizeof(F));
  char* to = shared_at<char>(kHeaderBytes + warp_id() * line_bytes);
  const int end = ((share.cols + kStepCols - 1) & -kStepCols) * int{sizeof(F)};
#pragma unroll 1
  for (int at = lane_id() * kChunkBytes; at < end; at += kWarpSize * kChunkBytes) {
    // Zeros fill the last strip.
    const bool is_inside = at < share.cols * int{sizeof(F)};
#pragma unroll
    for (int row = 0; row < kRanks; row += kWarps) {
      if (row + warp_id() >= b.rank) continue;
      ptx::cp_async_cg(to + row * line_bytes + (at ^ line_swizzle<F>(warp_id())),
                       from + row * b.row_bytes + (is_inside ? at : 0),
                       is_inside ? kChunkBytes : 0);
    }
  }
  ptx::cp_async_commit();
  return b.rank;
}

// Also leaves the scale in the header.
template <class F, int kRanks>
LOWRANK_DEVICE void copy_a(const Params& params, const PairList& list, int pair) {
  const Share share(params);
  const FoundFactor a = find_factor<F>(params, list, pair, kUp);
  StagedA<F, kRanks>::template copy<kThreads>(shared_at<char>(params.tiling.a_offset), a, share.top,
                                              share.rows);
  ptx::cp_async_commit();
  if (thread_id() == kThreads - 1)
    Header::get().scale = scale_for<float>(params.epilogue, pair, a.rank, a.scale).factor;
}

}  // namespace lowrank::few_rows
