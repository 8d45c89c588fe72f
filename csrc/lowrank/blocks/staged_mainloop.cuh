// Both operands go through shared memory by cp.async, a few stages ahead of the arithmetic, so a
// block reads each byte once. From 16 vectors up, L2 is too slow to serve every warp for itself.
// A warp holds 16 rows of the matrix in registers, and multiplies them by all vectors.
#pragma once

#include "lowrank/blocks/gemm.cuh"

namespace lowrank {

// The matrix's part of a stage. With kShifted its rows may begin anywhere within a chunk: they are
// copied by aligned chunks, and read element by element.
template <class T, bool kShifted>
class StagedMatrix {
 public:
  static constexpr int kCols = kStageRowBytes / sizeof(T);

  // Zeros follow a row's end. Rows past the last are left as they are, and their sums are dropped.
  static LOWRANK_DEVICE void copy(char* stage, const auto& loader, int rows, int col, int cols) {
    const int left = min(cols - col, kCols) * int{sizeof(T)};
    // Rows that are 8 apart have the same shift and the same swizzle.
    const auto copy_chunks = [&]<int kCount>(int row, int chunk) {
      const char* line = loader.row_at(row) + static_cast<uint32_t>(col) * sizeof(T);
      const int at = chunk * kChunkBytes - (kShifted ? misalignment(line) : 0);
      const int bytes = max(0, min(left - at, kChunkBytes));
      char* to = stage + offset(row, chunk * kChunkBytes);
      line += at;
#pragma unroll
      for (int i = 0; i < kCount; ++i, line += kRowStep * loader.row_bytes) {
        if (i > 0 && i % 2 == 0 && i * kRowStep >= rows) break;
        if (row + i * kRowStep < rows) ptx::cp_async_cg(to + i * kRowStep * kPitch, line, bytes);
      }
    };
    const int thread = fresh_thread_id() & (kGemmThreads - 1);
    copy_chunks.template operator()<kMaxStagedRows / kRowStep>(thread / kChunks, thread % kChunks);
    if (kShifted && thread < rows) copy_chunks.template operator()<1>(thread, kChunks);
  }

  // mma's first operand for each of kSteps steps, from that row and column on.
  template <int kSteps>
  static LOWRANK_DEVICE void read(const char* stage, const auto& loader, int top, int col,
                                  uint4 (&held)[kSteps]) {
    const unsigned lane = fresh_thread_id() & (kWarpSize - 1);
    if constexpr (kShifted) {
      const int row = top + lane / 4;
      const auto* first = reinterpret_cast<const uint16_t*>(stage + row * kPitch +
                                                            misalignment(loader.row_at(row))) +
                          col + lane % 4 * 2;
      const auto pair = [&](int step, int i) {
        const uint16_t* halves = first + step * kBand + i / 2 * 8 + i % 2 * 8 * kPitch / 2;
        return halves[0] | uint32_t{halves[1]} << 16;
      };
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
        held[step] = {pair(step, 0), pair(step, 1), pair(step, 2), pair(step, 3)};
    } else {
      const int first = offset(top + lane % kBand, (col + lane / kBand * 8) * int{sizeof(T)});
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
        held[step] = ptx::ldmatrix(stage + (first ^ step * kBand * int{sizeof(T)}));
    }
  }

 private:
  static constexpr int kPitch = stage_pitch(kShifted);
  static constexpr int kChunks = kStageRowBytes / kChunkBytes;
  static constexpr int kRowStep = kGemmThreads / kChunks;

  // The rows that a warp reads together must be in different banks.
  static LOWRANK_DEVICE int offset(int row, int byte) {
    const int swizzle = kShifted ? 0 : row * 8 * int{sizeof(T)} & (kCacheLineBytes - 1);
    return row * kPitch + (byte ^ swizzle);
  }
};

// The vectors' part of a stage, in the layout that wgmma calls K-major with a 128-byte swizzle:
// a panel for every 64 columns, with a cache line for each vector.
template <class T, int kCols, int kVectors>
class StagedVectors {
 public:
  static constexpr int kBytes = kVectors * kCols * sizeof(T);

  static LOWRANK_DEVICE void copy(char* stage, const auto& loader, int count, int col, int cols) {
    constexpr int kChunks = kCols / kPerChunk<T>;
    constexpr int kSlotStep = kGemmThreads / kChunks;
    const int thread = fresh_thread_id() & (kGemmThreads - 1);
    const int own = thread % kChunks * kPerChunk<T>;
    const int bytes = max(0, min(cols - col - own, int{kPerChunk<T>})) * int{sizeof(T)};
    char* to = stage + offset(thread / kChunks, own);
    const unsigned skipped = (col + own) * sizeof(T);
    if (LOWRANK_RARELY(loader.listed != nullptr)) {
#pragma unroll 1
      for (int slot = thread / kChunks; slot < count;
           slot += kSlotStep, to += kSlotStep * kCacheLineBytes) {
        ptx::cp_async_cg(to, loader.row_at(slot) + skipped, bytes);
      }
      return;
    }
    const char* from = loader.data + times(thread / kChunks, loader.row_bytes) + skipped;
#pragma unroll
    for (int first = 0; first < kVectors;
         first += kSlotStep, from += kSlotStep * loader.row_bytes) {
      if (first + thread / kChunks < count)
        ptx::cp_async_cg(to + first * kCacheLineBytes, from, bytes);
    }
  }

  // For the columns from `start` on, which lie in one panel.
  LOWRANK_DEVICE StagedVectors(const char* stage, int start) : stage_(stage), start_(start) {
    if constexpr (ptx::kHasWgmma) address_ = ptx::wgmma_address(stage + offset(0, start));
  }

  // sums += rows times that step's 16 columns of all vectors. wgmma has only begun on return.
  LOWRANK_DEVICE void multiply(float (&sums)[kVectors / kOctet][4], uint4 rows, int step) const {
    if constexpr (ptx::kHasWgmma) {
      ptx::wgmma<T>(sums, rows, address_ + offset(0, step * kBand) / kChunkBytes);
    } else {
      const int col = start_ + step * kBand;
      const auto pair_at = [&](int slot, int first) {
        const int at = offset(quad_id(), first + 2 * lane_in_quad()) + slot * kCacheLineBytes;
        return *reinterpret_cast<const uint32_t*>(stage_ + at);
      };
#pragma unroll
      for (int slot = 0; slot < kVectors; slot += kOctet) {
        ptx::mma<T>(sums[slot / kOctet], rows, pair_at(slot, col), pair_at(slot, col + 8));
      }
    }
  }

 private:
  static LOWRANK_DEVICE int offset(int slot, int col) {
    const unsigned byte = col * sizeof(T);
    return (byte / kCacheLineBytes * kVectors + slot) * kCacheLineBytes +
           (byte % kCacheLineBytes ^ (slot & 7) * kChunkBytes);
  }

  const char* stage_;
  int start_;
  uint32_t address_ = 0;
};

// The loaders' rows are contiguous, and aligned but for the matrix with kShifted. The matrix's
// first stages are on their way before wait_for_vectors() is called.
template <bool kShifted = false, class F, class X, WarpShape kWarp>
LOWRANK_DEVICE void run_staged(TileGemm<F, X, kWarp>& gemm, int cols, const auto& matrix,
                               const auto& x, auto wait_for_vectors) {
  static_assert(kWarp.rows == kBand && std::is_same_v<F, X> && sizeof(F) == 2);
  using Matrix = StagedMatrix<F, kShifted>;
  constexpr int kCols = Matrix::kCols;
  using Vectors = StagedVectors<X, kCols, kWarp.vectors>;
  const GemmTiling& tiling = gemm.tiling;
  const int ahead = (tiling.stages - 1) * kCols;
  char* const first = shared_at<char>(kGemmHeaderBytes);

#pragma unroll 1
  for (int col = 0, stage = 0; col < min(ahead, cols); col += kCols, stage += tiling.stage_bytes) {
    Matrix::copy(first + stage + Vectors::kBytes, matrix, gemm.rows, col, cols);
  }
  wait_for_vectors();
  int stage = 0;
#pragma unroll 1
  for (int col = 0; col < ahead; col += kCols, stage += tiling.stage_bytes) {
    if (col < cols) Vectors::copy(first + stage, x, gemm.vectors, col, cols);
    ptx::cp_async_commit();
  }

#pragma unroll 1
  for (int col = 0; col < cols; col += kCols) {
    tiling.stages == 4   ? ptx::cp_async_wait<2>()
    : tiling.stages == 3 ? ptx::cp_async_wait<1>()
                         : ptx::cp_async_wait<0>();
    ptx::fence_proxy_async();
    gemm_barrier();
    if (col + ahead < cols) {
      Matrix::copy(first + stage + Vectors::kBytes, matrix, gemm.rows, col + ahead, cols);
      Vectors::copy(first + stage, x, gemm.vectors, col + ahead, cols);
    }
    ptx::cp_async_commit();
    stage += tiling.stage_bytes;
    if (stage == tiling.stages * tiling.stage_bytes) stage = 0;

    // With up to 64 rows, each group of four warps takes one half of the stage's columns.
    constexpr int kSteps = kCols / 2 / kBand;
    const WarpPlace own = gemm.place();
#pragma unroll 1
    for (int pass = 0; pass < 2 >> tiling.col_warps_log2; ++pass) {
      const int start = (own.part + pass) * (kCols / 2);
      uint4 held[kSteps];
      Matrix::read(first + stage + Vectors::kBytes, matrix, own.top < gemm.rows ? own.top : 0,
                   start, held);
      const Vectors vectors(first + stage, start);
      ptx::wgmma_fence();
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        vectors.multiply(gemm.sums[0], held[step], step);
      }
      ptx::wgmma_commit_and_wait(gemm.sums[0]);
    }
  }
  gemm_barrier();  // The sums take the stages' place.
}

}  // namespace lowrank
