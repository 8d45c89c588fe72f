// Brings the operands to shared memory by cp.async, a few steps ahead of the arithmetic. A block's
// first steps are columns of X and B, and the rest are rows of `add` and A. The blocks of a cluster
// take neighbouring steps, so together they read and write long runs of each vector.
//
//   steps        0 .. d-1: the down phase         d ..: the up phase
//   a stage      [ columns of X | of B ]          [ rows of `add` | of A ]
#pragma once

#include "lowrank/kernels/thin/strips.cuh"
#include "lowrank/kernels/thin/tile.cuh"

namespace lowrank::thin {

// A stage's vectors, or its rows of B.
template <class T, int kCols>
struct StagedLines {
  static constexpr int kLineBytes = kCols * sizeof(T);

  static LOWRANK_DEVICE int offset(int line, int col) {
    return line * kLineBytes + (col * int{sizeof(T)} ^ line_swizzle<T>(line));
  }

  // Line i begins start_of(i) bytes after `first`, and there are at most kLines. Zeros follow its
  // first `cols`. The lines past the last are left as they are.
  template <int kLines>
  static LOWRANK_DEVICE void copy(char* stage, const char* first, int lines, int cols,
                                  auto start_of) {
    constexpr int kChunks = kLineBytes / kChunkBytes;
    constexpr int kStep = kThreads / kChunks;
    constexpr int kAtOnce = std::clamp(kLines / kStep, 1, 4);
    const unsigned thread = fresh_thread_id();
    const int line = thread / kChunks;
    const int col = thread % kChunks * kPerChunk<T>;
    const int bytes = col < cols ? kChunkBytes : 0;
    first += col < cols ? col * sizeof(T) : 0;
    char* to = stage + offset(line, col);
#pragma unroll
    for (int done = 0; done < kLines; done += kAtOnce * kStep) {
      if (done > 0 && done >= lines) break;
      const char* from[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) from[i] = first + start_of(line, done + i * kStep);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int further = done + i * kStep;
        if (line + further < lines) ptx::cp_async_cg(to + further * kLineBytes, from[i], bytes);
      }
    }
  }
};

template <class F, class X, int kRanks>
class Pipeline {
 public:
  static constexpr int kCols = step_cols(dtype_of<F>(), kRanks);

  LOWRANK_DEVICE explicit Pipeline(const Params& params) : params_(params) {}

  // Fills all stages but one, with the first steps of that phase, and perhaps of the next.
  template <Phase kPhase>
  LOWRANK_DEVICE void start() {
    free_stage_ = 0;
#pragma unroll 1
    for (int ahead = 0; ahead < params_.tiling.stages - 1; ++ahead)
      copy<kPhase>(first_col() + ahead * stride());
  }

  // Calls visit(stage, first) for each step of the phase, with its first column of B or row of A.
  template <Phase kPhase>
  LOWRANK_DEVICE void for_each_step(auto visit) {
    const Tiling& tiling = params_.tiling;
#pragma unroll 1
    for (int first = first_col(); first < (kPhase == kDown ? params_.cols : Tile::get().rows);
         first += stride()) {
      tiling.stages == 2   ? ptx::cp_async_wait<0>()
      : tiling.stages == 3 ? ptx::cp_async_wait<1>()
                           : ptx::cp_async_wait<2>();
      __syncthreads();
      copy<kPhase>(first + (tiling.stages - 1) * stride());
      visit(shared_at<char>(kHeaderBytes + free_stage_), first);
    }
  }

 private:
  LOWRANK_DEVICE int first_col() const { return block_in_cluster(params_.tiling) * kCols; }
  LOWRANK_DEVICE int stride() const { return kCols << params_.tiling.cluster_log2; }

  // The steps of the up phase follow those of the down phase.
  template <Phase kPhase>
  LOWRANK_DEVICE void copy(int first) {
    const Tiling& tiling = params_.tiling;
    char* const stage = shared_at<char>(kHeaderBytes + free_stage_);
    if (kPhase == kUp) {
      copy_up(stage, first);
    } else if (first < params_.cols) {
      copy_down(stage, first);
    } else if (tiling.loads_ahead) {
      copy_up(stage, first - ((params_.cols - first_col() + stride() - 1) & -stride()));
    }
    ptx::cp_async_commit();
    free_stage_ += tiling.stage_bytes;
    if (free_stage_ == tiling.stages * tiling.stage_bytes) free_stage_ = 0;
  }

  LOWRANK_DEVICE void copy_vectors(char* stage, const char* first, const int64_t* starts,
                                   int cols) const {
    StagedLines<X, kCols>::template copy<kMaxTileVectors>(
        stage, first, Tile::get().count, cols,
        [&](int slot, int further) { return starts[slot + further]; });
  }

  LOWRANK_DEVICE void copy_down(char* stage, int col) const {
    const FoundFactor b = Tile::get().b;
    copy_vectors(stage, params_.x + times(col, sizeof(X)), Tile::get().x_starts,
                 params_.cols - col);
    StagedLines<F, kCols>::template copy<kRanks>(
        stage + params_.tiling.factor_offset, b.data + times(col, sizeof(F)), b.rank,
        params_.cols - col,
        [&](int row, int further) { return times(row, b.row_bytes) + further * b.row_bytes; });
  }

  LOWRANK_DEVICE void copy_up(char* stage, int top) const {
    const Tile& tile = Tile::get();
    const int rows = min(kCols, tile.rows - top);
    if (rows <= 0) return;
    if (const void* add = params_.epilogue.add.data; add != nullptr) {
      copy_vectors(stage, static_cast<const char*>(add) + times(tile.first_row + top, sizeof(X)),
                   tile.add_starts, rows);
    }
    using A = StagedA<F, kRanks>;
    char* const to = stage + params_.tiling.factor_offset;
    if (LOWRANK_RARELY(params_.tiling.copies_words))
      return A::template copy<kThreads, kWordBytes>(to, tile.a, top, rows);
    A::template copy<kThreads>(to, tile.a, top, rows);
  }

  const Params& params_;
  int free_stage_ = 0;  // In bytes.
};

// A warp's vectors are two of mma's bands.
inline constexpr int kBands = 2;
inline constexpr int kBandVectors = kWarpVectors / kBands;

// What a warp takes of each step.
struct WarpPlace {
  int part;  // Which part of the columns the warp has.
  int first_slot;
  int lane;
  int slot;  // The lane's first.
  int col;   // The lane's first, in a strip.

  LOWRANK_DEVICE explicit WarpPlace(const Tiling& tiling) {
    const unsigned thread = fresh_thread_id();
    part = thread / kWarpSize & ((1 << tiling.col_warps_log2) - 1);
    first_slot = (thread / kWarpSize >> tiling.col_warps_log2) * kWarpVectors;
    lane = thread % kWarpSize;
    slot = first_slot + thread % kWarpSize / 4;
    col = thread % 4 * kLaneCols;
  }

  // Calls visit(col, bands) for the first of each strip that is this warp's, up to `cols`. The
  // bands that it has vectors for are a constant.
  LOWRANK_DEVICE void for_each_strip(const Tiling& tiling, int cols, auto visit) const {
    const int left = Tile::get().count - first_slot;
    const auto run = [&](auto bands) {
#pragma unroll 1
      for (int strip = part * kWarpCols; strip < cols; strip += kWarpCols << tiling.col_warps_log2)
        visit(strip, bands);
    };
    if (left > kBandVectors) {
      run(std::integral_constant<int, 2>{});
    } else if (left > 0) {
      run(std::integral_constant<int, 1>{});
    }
  }
};

}  // namespace lowrank::thin
