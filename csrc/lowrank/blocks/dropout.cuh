// Applies core/dropout_mask.h to chunks of half-precision elements. It only selects: the scale goes
// on the sums.
#pragma once

#include "lowrank/blocks/row_loader.cuh"
#include "lowrank/core/dropout_mask.h"

namespace lowrank {

class DropoutMask {
 public:
  LOWRANK_DEVICE explicit DropoutMask(const Dropout& dropout)
      : seed_(dropout.seed == nullptr ? 0 : load_coherent<uint64_t>(dropout.seed, 0)),
        threshold_(dropout.threshold) {}

  // Ones in the elements of that chunk that are kept.
  LOWRANK_DEVICE uint4 operator[](uint64_t chunk) const {
    const std::array<uint32_t, 4> bits = dropout_bits(seed_, chunk);
    const auto pair = [&](int i) {
      return (is_kept(bits, i, threshold_) ? 0xffffU : 0) |
             (is_kept(bits, i + 1, threshold_) ? 0xffff0000U : 0);
    };
    return {pair(0), pair(2), pair(4), pair(6)};
  }

 private:
  uint64_t seed_;
  uint32_t threshold_;
};

// For a contiguous, aligned x, where a chunk's address gives its number.
template <class T>
struct DroppingLoader : AlignedLoader<T, Source::kL1> {
  using Plain = AlignedLoader<T, Source::kL1>;

  const char* origin;
  DropoutMask mask;

  LOWRANK_DEVICE Piece<T> load_aligned(const char* row, int col) const {
    return dropped(Plain::load_aligned(row, col), row, col);
  }

  // Its rows are whole chunks.
  template <int kRows>
  LOWRANK_DEVICE void load_any(const char* const* rows, int col, int end, Piece<T>* pieces) const {
#pragma unroll
    for (int i = 0; i < kRows; ++i) pieces[i] = col < end ? load_aligned(rows[i], col) : Piece<T>{};
  }

 private:
  LOWRANK_DEVICE Piece<T> dropped(Piece<T> piece, const char* row, int col) const {
    const auto chunk = static_cast<uint64_t>(row - origin) / kChunkBytes + col / kDrawElements;
    return {masked(piece.chunks[0], mask[chunk])};
  }
};

}  // namespace lowrank
