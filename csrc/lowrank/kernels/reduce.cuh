// Sums across the lanes of a warp and the warps of a block, always in the same order.
#pragma once

#include "lowrank/kernels/elements.cuh"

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
      const Value kept = upper ? values[i + kHalf] : values[i];
      const Value given = upper ? values[i] : values[i + kHalf];
      values[i] = kept + __shfl_xor_sync(kWholeWarp, given, bit);
    }
    butterfly<kHalf, kStepsLeft - 1>(values, bit * 2, end, emit, first + (upper ? kHalf : 0));
  }
}

// The sums that the warps of a block leave in shared memory, as [part][slot][row]. One more part
// holds what the epilogue combines with their total.
template <class Value>
class TileSums {
 public:
  LOWRANK_DEVICE TileSums(const Tiling& tiling, int rows, int slots)
      : data_(shared_at<Value>(tiling.sums_offset)),
        pitch_(tiling.sums_pitch),
        part_pitch_(slots * tiling.sums_pitch),
        parts_(1 << tiling.parts_log2),
        rows_(rows),
        slots_(slots) {}

  // Drops what is outside the tile.
  LOWRANK_DEVICE void put(int part, int slot, int row, Value sum) const {
    if (static_cast<unsigned>(row) < static_cast<unsigned>(rows_) && slot < slots_) {
      *at(part, slot, row) = sum;
    }
  }

  LOWRANK_DEVICE Value* extra(int slot, int row) const { return at(parts_, slot, row); }

  template <int kRows>
  LOWRANK_DEVICE Run<Value, kRows> total(int slot, int row) const {
    using Rows = Run<Value, kRows>;
    const Value* first = at(0, slot, row);
    Rows sum = *reinterpret_cast<const Rows*>(first);
    if (kRows > 1 && parts_ == 1) return sum;
#pragma unroll
    for (int part = 1; part < kWarps; ++part) {
      Rows more{};
      if (part < parts_) more = *reinterpret_cast<const Rows*>(first + part * part_pitch_);
#pragma unroll
      for (int i = 0; i < kRows; ++i) sum.values[i] += more.values[i];
    }
    return sum;
  }

 private:
  LOWRANK_DEVICE Value* at(int part, int slot, int row) const {
    return data_ + part * part_pitch_ + slot * pitch_ + row;
  }

  Value* data_;
  int pitch_;
  int part_pitch_;
  int parts_;
  int rows_;
  int slots_;
};

}  // namespace lowrank
