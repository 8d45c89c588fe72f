// Both operands go through shared memory by cp.async, a few stages ahead of the arithmetic, so a
// block reads each byte once. With 32 vectors or more, L2 is too slow to serve every warp for
// itself.
#pragma once

#include "lowrank/device/gemm.cuh"

namespace lowrank {

// One operand's part of a stage. With kShifted its rows may begin anywhere within a chunk: they are
// copied by aligned chunks, and cut to size when they are read.
template <class T, int kCols, bool kShifted>
class StageOperand {
 public:
  static constexpr int kPitch = stage_pitch(kCols, sizeof(T), kShifted);

  // Zeros follow a row's end. Rows past the last are left as they are, and their sums are dropped.
  static LOWRANK_DEVICE void copy(char* stage, const auto& loader, int rows, int col, int cols) {
    const int thread = fresh_thread_id();
    const int left = (min(cols - col, kCols)) * int{sizeof(T)};
    const auto copy_chunk = [&](int row, const char* line, int chunk) {
      const int shift = kShifted ? misalignment(line) : 0;
      const int at = chunk * kChunkBytes - shift;
      ptx::cp_async_cg(stage + offset(row, chunk), line + at, max(0, min(left - at, kChunkBytes)));
    };
    const auto line_of = [&](int row) {
      return loader.row_at(row) + static_cast<uint32_t>(col) * sizeof(T);
    };
#pragma unroll
    for (int top = 0; top < kMaxStagedRows; top += kGemmThreads / 8) {
      const int row = top + thread / 8;
      if (row >= rows) break;
      const char* line = line_of(row);
#pragma unroll
      for (int chunk = 0; chunk < kChunks; chunk += 8) copy_chunk(row, line, chunk + thread % 8);
    }
    if (kShifted && thread < rows) copy_chunk(thread, line_of(thread), kChunks);
  }

  // A lane's pieces of one step, from `row` on.
  template <int kCount>
  static LOWRANK_DEVICE void read(const char* stage, int row, int step, int lane, int shift,
                                  Piece<T> (&pieces)[kCount]) {
#pragma unroll
    for (int i = 0; i < Piece<T>::kChunks; ++i) {
      const char* from = stage + offset(row, (4 * step + lane % 4) * Piece<T>::kChunks + i);
#pragma unroll
      for (int octet = 0; octet < kCount; ++octet) {
        const auto* chunks = reinterpret_cast<const uint4*>(from + octet * 8 * kPitch);
        pieces[octet].chunks[i] = kShifted ? cut_chunk<T>(chunks[0], chunks[1], shift) : chunks[0];
      }
    }
  }

 private:
  static constexpr int kChunks = kCols / kPerChunk<T>;

  // Two neighbouring rows are read together, so their chunks must be in different banks.
  static LOWRANK_DEVICE int offset(int row, int chunk) {
    const int swizzle = kShifted ? 0 : (row & 1) * (sizeof(T) == 2 ? 4 : 1);
    return row * kPitch + (chunk ^ swizzle) * kChunkBytes;
  }
};

// The loaders' rows are contiguous, and aligned but for the matrix with kShifted. The matrix's
// first stages are on their way before wait_for_vectors() is called.
template <bool kShifted = false, class F, class X, WarpShape kWarp>
LOWRANK_DEVICE void run_staged(TileGemm<F, X, kWarp>& gemm, int cols, const auto& matrix,
                               const auto& x, auto wait_for_vectors) {
  constexpr int kCols = stage_cols(sizeof(F), sizeof(X));
  using Matrix = StageOperand<F, kCols, kShifted>;
  using Vectors = StageOperand<X, kCols, false>;
  const GemmTiling& tiling = gemm.tiling;
  const int ahead = (tiling.stages - 1) * kCols;
  char* const first = shared_at<char>(kGemmHeaderBytes);
  const auto after = [&](int stage) {
    return stage + tiling.stage_bytes == tiling.stages * tiling.stage_bytes
               ? 0
               : stage + tiling.stage_bytes;
  };

#pragma unroll 1
  for (int col = 0, stage = 0; col < min(ahead, cols); col += kCols, stage += tiling.stage_bytes) {
    Matrix::copy(first + stage, matrix, gemm.rows, col, cols);
  }
  wait_for_vectors();
  int free = 0;
#pragma unroll 1
  for (int col = 0; col < ahead; col += kCols, free += tiling.stage_bytes) {
    if (col < cols) Vectors::copy(first + free + tiling.x_offset, x, gemm.vectors, col, cols);
    ptx::cp_async_commit();
  }

#pragma unroll 1
  for (int col = 0; col < cols; col += kCols) {
    tiling.stages == 4   ? ptx::cp_async_wait<2>()
    : tiling.stages == 3 ? ptx::cp_async_wait<1>()
                         : ptx::cp_async_wait<0>();
    gemm_barrier();
    if (col + ahead < cols) {
      Matrix::copy(first + free, matrix, gemm.rows, col + ahead, cols);
      Vectors::copy(first + free + tiling.x_offset, x, gemm.vectors, col + ahead, cols);
    }
    ptx::cp_async_commit();
    free = after(free);

    const auto [top, first_slot, part] = gemm.place();
    if (top >= gemm.rows || first_slot >= gemm.vectors) continue;
    const int lane = fresh_thread_id() % kWarpSize;
    const int shift = kShifted ? misalignment(matrix.row_at(lane / 4)) : 0;
#pragma unroll 1
    for (int step = part; step < kCols / kStepCols; step += 1 << tiling.col_warps_log2) {
      Piece<F> row_pieces[kWarp.rows / 8];
      Piece<X> vector_pieces[kWarp.vectors / kOctet];
      Matrix::read(first + free, top + lane / 4, step, lane, shift, row_pieces);
      Vectors::read(first + free + tiling.x_offset, first_slot + lane / 4, step, lane, 0,
                    vector_pieces);
      gemm.multiply(row_pieces, vector_pieces);
    }
  }
  gemm_barrier();  // The sums take the stages' place.
}

}  // namespace lowrank
