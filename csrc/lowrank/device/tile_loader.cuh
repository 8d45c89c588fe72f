// Brings a tile of a matrix to shared memory for gemm.cuh, a stage of columns at a time.
#pragma once

#include "lowrank/core/gemm_tiling.h"
#include "lowrank/device/elements.cuh"

namespace lowrank {

// A stage's rows lie one after the other. Neighbouring rows have their chunks in different orders,
// so that those that a warp reads together are in different banks.
template <class T>
struct StageLayout {
  int chunks_log2;  // Of a row.

  LOWRANK_DEVICE explicit StageLayout(const GemmTiling& tiling)
      : chunks_log2(tiling.stage_cols_log2 - (sizeof(T) == 2 ? 3 : 2)) {}

  LOWRANK_DEVICE int swizzle(int row) const {
    return sizeof(T) == 4 ? (row & 3) << 1 : chunks_log2 > 2 ? row & 7 : row >> 1 & 3;
  }
  LOWRANK_DEVICE int offset(int row, int chunk) const {
    return ((row << chunks_log2) + (chunk ^ swizzle(row))) * kChunkBytes;
  }
};

// Any strides and any alignment. Columns past the last become zeros up to a whole step. Rows past
// the last are left as they are, and their sums are dropped.
template <class T>
struct TileLoader {
  const char* data;
  int64_t row_bytes;
  int64_t col_bytes;
  int rows;
  int cols;
  const int* listed = nullptr;  // Which rows of `data` the tile has, if not the first.

  // Only then are the loads asynchronous, and past L1.
  LOWRANK_DEVICE bool is_aligned() const {
    return col_bytes == sizeof(T) && (misalignment(data) | row_bytes % kChunkBytes) == 0;
  }

  LOWRANK_DEVICE const char* row_at(int row) const {
    return data + times(listed ? listed[row] : row, row_bytes);
  }

  // A thread's part of a stage: one chunk of every `step`-th row.
  struct Share {
    int chunk;
    int row;
    int step;
    int col;
    int count;  // The chunk's elements that are inside the matrix.
  };

  LOWRANK_DEVICE Share share_of(const StageLayout<T>& layout, int first_col) const {
    const int thread = fresh_thread_id();
    const int chunk = thread & ((1 << layout.chunks_log2) - 1);
    const int col = first_col + chunk * kPerChunk<T>;
    const bool wanted = (col & -kStepCols) < cols;
    return {chunk, wanted ? thread >> layout.chunks_log2 : rows, kGemmThreads >> layout.chunks_log2,
            min(col, cols - 1 & -kPerChunk<T>), max(0, min(cols - col, int{kPerChunk<T>}))};
  }

  LOWRANK_DEVICE void load_aligned(char* stage, const StageLayout<T>& layout, int first_col) const {
    const Share share = share_of(layout, first_col);
    char* to = stage + layout.offset(share.row, share.chunk);
#pragma unroll 2
    for (int row = share.row; row < rows; row += share.step, to += kGemmThreads * kChunkBytes) {
      ptx::cp_async_cg(to, row_at(row) + share.col * sizeof(T), share.count * int{sizeof(T)});
    }
  }

  LOWRANK_DEVICE void load(char* stage, const StageLayout<T>& layout, int first_col) const {
    if (!LOWRANK_RARELY(!is_aligned())) return load_aligned(stage, layout, first_col);
    col_bytes == sizeof(T) ? load_shifted(stage, layout, first_col)
                           : load_strided(stage, layout, first_col);
  }

 private:
  // Each chunk is cut from the two aligned ones that hold it.
  LOWRANK_DEVICE void load_shifted(char* stage, const StageLayout<T>& layout, int first_col) const {
    constexpr int kAtOnce = 4;
    const Share share = share_of(layout, first_col);
    const ChunkMask<T> mask(0, share.count);
#pragma unroll 1
    for (int first = share.row; first < rows; first += kAtOnce * share.step) {
      uint4 low[kAtOnce];
      uint4 high[kAtOnce];
      int shift[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const char* from = row_at(min(first + i * share.step, rows - 1)) + share.col * sizeof(T);
        shift[i] = misalignment(from);
        const bool straddles = shift[i] + share.count * int{sizeof(T)} > kChunkBytes;
        low[i] = ptx::ld_cached(from - shift[i]);
        high[i] = ptx::ld_cached(from - shift[i] + (straddles ? kChunkBytes : 0));
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int row = first + i * share.step;
        if (row >= rows) break;
        *reinterpret_cast<uint4*>(stage + layout.offset(row, share.chunk)) =
            mask(cut(low[i], high[i], shift[i]));
      }
    }
  }

  static LOWRANK_DEVICE uint4 cut(uint4 low, uint4 high, int shift) {
    uint32_t bits[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (int i = 0; i < 6; ++i) bits[i] = (shift & 8) != 0 ? bits[i + 2] : bits[i];
#pragma unroll
    for (int i = 0; i < 5; ++i) bits[i] = (shift & 4) != 0 ? bits[i + 1] : bits[i];
#pragma unroll
    for (int i = 0; i < 4; ++i) bits[i] = __funnelshift_r(bits[i], bits[i + 1], shift % 4 * 8);
    return {bits[0], bits[1], bits[2], bits[3]};
  }

  // Neighbouring lanes take neighbouring rows, which are adjacent in a column-major matrix.
  LOWRANK_DEVICE void load_strided(char* stage, const StageLayout<T>& layout, int first_col) const {
    const int rows_log2 = 32 - __clz(rows - 1);
    const int chunks =
        min(1 << layout.chunks_log2, round_up(cols - first_col, int{kStepCols}) / kPerChunk<T>);
    const int thread = fresh_thread_id();
    const int row = thread & ((1 << rows_log2) - 1);
    if (row >= rows) return;
    const char* line = row_at(row);
#pragma unroll 1
    for (int chunk = thread >> rows_log2; chunk < chunks; chunk += kGemmThreads >> rows_log2) {
      const int col = first_col + chunk * kPerChunk<T>;
      const char* from = ptx::opaque(line + times(col, col_bytes));
      Fragment<T, kPerChunk<T>> values;
#pragma unroll
      for (int i = 0; i < kPerChunk<T>; ++i) {
        values.values[i] = col + i < cols ? *reinterpret_cast<const T*>(from) : T{};
        from += col_bytes;
      }
      *reinterpret_cast<decltype(values)*>(stage + layout.offset(row, chunk)) = values;
    }
  }
};

// For a matrix that is known to be aligned.
template <class T>
struct AlignedLoader {
  TileLoader<T> tile;

  LOWRANK_DEVICE void load(char* stage, const StageLayout<T>& layout, int first_col) const {
    tile.load_aligned(stage, layout, first_col);
  }
};

}  // namespace lowrank
