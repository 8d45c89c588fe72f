// Loads an up projection for mma, where the ranks are what is summed over. Their order within an
// instruction is free, so in each step of 16 a lane takes 4 neighbouring ones.
#pragma once

#include "lowrank/blocks/index.cuh"

namespace lowrank {

inline constexpr int kLaneRanks = 4;
inline constexpr int kStepRanks = 4 * kLaneRanks;

template <class F>
LOWRANK_DEVICE bool has_aligned_ranks(const FoundFactor& a) {
  return a.col_bytes == sizeof(F) && a.rank % kLaneRanks == 0 &&
         (misalignment(a.data) | a.row_bytes) % (kLaneRanks * sizeof(F)) == 0;
}

// A lane's elements of that row, from `rank` on, with zeros past the last. They come from L2, so a
// dependent kernel need not wait first.
template <class F, bool kAligned>
LOWRANK_DEVICE uint4 load_ranks(const FoundFactor& a, int row, int rank) {
  const char* from = a.data + times(row, a.row_bytes);
  if constexpr (kAligned) {
    if (rank >= a.rank) return {};
    if constexpr (sizeof(F) == 4) return ptx::ld_streaming(from + rank * sizeof(F));
    const auto bits = load_coherent<uint2>(from + rank * sizeof(F), 0);
    return {bits.x, bits.y};
  } else {
    from = ptx::opaque(from + times(rank, a.col_bytes));
    F values[kLaneRanks];
#pragma unroll
    for (int i = 0; i < kLaneRanks; ++i, from += a.col_bytes) {
      values[i] = rank + i < a.rank ? load_coherent<F>(from, 0) : F{};
    }
    uint4 chunk{};
    memcpy(&chunk, values, sizeof values);
    return chunk;
  }
}

}  // namespace lowrank
