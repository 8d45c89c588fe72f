// Sums across the lanes of a warp and the warps of a block, always in the same order.
#pragma once

#include "lowrank/kernels/elements.cuh"

namespace lowrank {

// Sums each of kCount values over the lanes whose numbers differ only in the bits from `bit` up to
// `end`, and calls emit(i, sum) once for each. At every step a lane hands half of its values to
// its partner, so the whole costs about kCount shuffles where a tree for each costs 5 kCount.
template <int kCount, class Value, class Emit>
LOWRANK_DEVICE void butterfly(Value* values, int bit, int end, Emit emit, int first = 0) {
  if constexpr (kCount == 1) {
    const bool owner = bit >= end || (lane_id() & (end - bit)) == 0;
    for (; bit < end; bit *= 2) values[0] += __shfl_xor_sync(kWholeWarp, values[0], bit);
    if (owner) emit(first, values[0]);
  } else if (bit >= end) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) emit(first + i, values[i]);
  } else {
    constexpr int kHalf = kCount / 2;
    const bool upper = (lane_id() & bit) != 0;
#pragma unroll
    for (int i = 0; i < kHalf; ++i) {
      const Value kept = upper ? values[i + kHalf] : values[i];
      const Value given = upper ? values[i] : values[i + kHalf];
      values[i] = kept + __shfl_xor_sync(kWholeWarp, given, bit);
    }
    butterfly<kHalf>(values, bit * 2, end, emit, first + (upper ? kHalf : 0));
  }
}

// The sums that the warps of a block leave in shared memory, as [part][vector][row].
template <class Value>
struct TileSums {
  Value* data;
  int pitch;
  int part_pitch;
  int parts;

  LOWRANK_DEVICE TileSums(const Tiling& tiling, int vectors)
      : data(shared_at<Value>(tiling.work_offset)),
        pitch(tiling.sums_pitch),
        part_pitch(vectors * tiling.sums_pitch),
        parts(tiling.parts) {}

  LOWRANK_DEVICE Value& at(int part, int vector, int row) const {
    return data[part * part_pitch + vector * pitch + row];
  }

  LOWRANK_DEVICE Value total(int vector, int row) const {
    const Value* first = &at(0, vector, row);
    Value sum = *first;
    // Parts come in powers of two. Whole runs of them are read side by side.
    if (parts > 1) sum += first[part_pitch];
    if (parts > 2) sum += first[2 * part_pitch] + first[3 * part_pitch];
    if (parts > 4) {
      sum += (first[4 * part_pitch] + first[5 * part_pitch]) +
             (first[6 * part_pitch] + first[7 * part_pitch]);
    }
    return sum;
  }
};

}  // namespace lowrank
