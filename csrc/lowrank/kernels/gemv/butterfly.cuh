// Sums across the lanes of a warp. cub::WarpReduce sums one value at a time, and has nothing that
// transposes as it goes.
#pragma once

#include "lowrank/blocks/elements.cuh"

namespace lowrank {

// Sums each of kCount values over the lanes whose numbers differ only in the bits from `bit` up to
// `end`, and calls emit(i, sum) once for each. At every step a lane hands half of its values to
// its partner, so the whole costs about kCount shuffles where a tree for each costs 5 kCount.
template <int kCount, int kStepsLeft = 5, class Value, class Emit>
LOWRANK_DEVICE void butterfly(Value* values, int bit, int end, Emit emit, int first = 0) {
  if constexpr (kCount == 1) {
#pragma unroll
    for (int step = 0; step < kStepsLeft; ++step) {
      if (bit << step >= end) break;
      values[0] += __shfl_xor_sync(kWholeWarp, values[0], bit << step);
    }
    if (bit >= end || (lane_id() & (end - bit)) == 0) emit(first, values[0]);
  } else if (LOWRANK_RARELY(bit >= end)) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) emit(first + i, values[i]);
  } else {
    constexpr int kHalf = kCount / 2;
    const bool upper = (lane_id() & bit) != 0;
#pragma unroll
    for (int i = 0; i < kHalf; ++i) {
      const Value own = upper ? values[i + kHalf] : values[i];
      const Value given = upper ? values[i] : values[i + kHalf];
      values[i] = own + __shfl_xor_sync(kWholeWarp, given, bit);
    }
    butterfly<kHalf, kStepsLeft - 1>(values, bit * 2, end, emit, first + (upper ? kHalf : 0));
  }
}

}  // namespace lowrank
