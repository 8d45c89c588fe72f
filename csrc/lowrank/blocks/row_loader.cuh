// Loads the operands of gemm.cuh from global memory straight into registers. The order of the
// columns within an mma is free, so a lane simply takes 8 neighbouring ones, and a quad of
// lanes 32.
#pragma once

#include <concepts>

#include "lowrank/blocks/elements.cuh"

namespace lowrank {

inline constexpr int kLaneCols = 8;
inline constexpr int kStepCols = 4 * kLaneCols;

// A lane's columns of one row.
template <class T>
struct Piece {
  static constexpr int kChunks = kLaneCols / kPerChunk<T>;

  uint4 chunks[kChunks];
};

// The chunk that begins `shift` bytes into the first of two.
template <class T>
LOWRANK_DEVICE uint4 cut_chunk(uint4 low, uint4 high, int shift) {
  uint32_t bits[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int i = 0; i < 6; ++i) bits[i] = (shift & 8) != 0 ? bits[i + 2] : bits[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) bits[i] = (shift & 4) != 0 ? bits[i + 1] : bits[i];
  if constexpr (sizeof(T) == 2) {
#pragma unroll
    for (int i = 0; i < 4; ++i) bits[i] = __funnelshift_r(bits[i], bits[i + 1], shift % 4 * 8);
  }
  return {bits[0], bits[1], bits[2], bits[3]};
}

template <class Loader>
concept PieceLoader =
    requires(const Loader loader, const char* rows[1], Piece<typename Loader::Element> pieces[1]) {
      { loader.row_at(0) } -> std::same_as<const char*>;
      // Whether load_aligned() may be used.
      { loader.is_aligned() } -> std::same_as<bool>;
      // The piece of a row that begins at that column.
      pieces[0] = loader.load_aligned(rows[0], 0);
      // The same of so many rows, with zeros from the second column on.
      loader.template load_any<1>(rows, 0, 0, pieces);
    };

enum class Source : uint8_t {
  kL1,  // For what several warps read. A dependent kernel must wait first.
  kL2,
};

// For rows that are contiguous and begin on a chunk.
template <class T, Source kSource>
struct AlignedLoader {
  using Element = T;

  const char* data;
  int64_t row_bytes;
  const int* listed = nullptr;  // Which rows of `data` the tile has, if not the first.

  LOWRANK_DEVICE bool is_aligned() const { return true; }

  LOWRANK_DEVICE const char* row_at(int row) const {
    return data + times(listed ? listed[row] : row, row_bytes);
  }

  static LOWRANK_DEVICE uint4 load_chunk(const char* row, int col) {
    const T* from = reinterpret_cast<const T*>(row) + col;
    return kSource == Source::kL1 ? ptx::ld_cached_line(from) : ptx::ld_streaming(from);
  }

  static LOWRANK_DEVICE Piece<T> load_aligned(const char* row, int col) {
    Piece<T> piece;
#pragma unroll
    for (int i = 0; i < Piece<T>::kChunks; ++i) {
      piece.chunks[i] = load_chunk(row, col + i * kPerChunk<T>);
    }
    return piece;
  }

  template <int kRows>
  static LOWRANK_DEVICE void load_any(const char* const* rows, int col, int end, Piece<T>* pieces) {
#pragma unroll
    for (int i = 0; i < Piece<T>::kChunks; ++i, col += kPerChunk<T>) {
      const ChunkMask<T> mask(0, max(0, min(end - col, int{kPerChunk<T>})));
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        pieces[row].chunks[i] = mask(load_chunk(rows[row], col < end ? col : 0));
      }
    }
  }
};

// For any strides and any alignment.
template <class T>
struct AnyLoader : AlignedLoader<T, Source::kL1> {
  int64_t col_bytes;

  LOWRANK_DEVICE bool is_aligned() const {
    return col_bytes == sizeof(T) &&
           (misalignment(this->data) | this->row_bytes % kChunkBytes) == 0;
  }

  template <int kRows>
  LOWRANK_DEVICE void load_any(const char* const* rows, int col, int end, Piece<T>* pieces) const {
    if (is_aligned()) {
      AlignedLoader<T, Source::kL1>::template load_any<kRows>(rows, col, end, pieces);
    } else if (col_bytes == sizeof(T)) {
#pragma unroll
      for (int row = 0; row < kRows; ++row) pieces[row] = load_shifted(rows[row], col, end);
    } else {
#pragma unroll
      for (int row = 0; row < kRows; ++row) pieces[row] = load_strided(rows[row], col, end);
    }
  }

 private:
  // Each chunk is cut from the two aligned ones that hold it.
  static LOWRANK_DEVICE Piece<T> load_shifted(const char* row, int col, int end) {
    Piece<T> piece;
#pragma unroll
    for (int i = 0; i < Piece<T>::kChunks; ++i, col += kPerChunk<T>) {
      const int count = max(0, min(end - col, int{kPerChunk<T>}));
      const char* from = row + (count > 0 ? col : 0) * int64_t{sizeof(T)};
      const int shift = misalignment(from);
      const bool straddles = shift + count * int{sizeof(T)} > kChunkBytes;
      const uint4 low = ptx::ld_cached_line(from - shift);
      const uint4 high = ptx::ld_cached_line(from - shift + (straddles ? kChunkBytes : 0));
      piece.chunks[i] = ChunkMask<T>(0, count)(cut_chunk<T>(low, high, shift));
    }
    return piece;
  }

  LOWRANK_DEVICE Piece<T> load_strided(const char* row, int col, int end) const {
    const char* from = row + times(col, col_bytes);
    T values[kLaneCols];
#pragma unroll
    for (int i = 0; i < kLaneCols; ++i, from += col_bytes) {
      values[i] = col + i < end ? *reinterpret_cast<const T*>(from) : T{};
    }
    Piece<T> piece;
    memcpy(&piece, values, sizeof piece);
    return piece;
  }
};

}  // namespace lowrank
