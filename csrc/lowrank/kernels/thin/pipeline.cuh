// Brings the columns of X and B to shared memory by cp.async, a few steps ahead of the arithmetic.
// The blocks of a cluster take neighbouring steps, so together they read long runs of each vector.
#pragma once

#include "lowrank/kernels/thin/strips.cuh"
#include "lowrank/kernels/thin/tile.cuh"

namespace lowrank::thin {

// A stage's vectors, or its rows of B.
template <class T, int kCols>
struct StagedLines {
  static constexpr int kLineBytes = kCols * sizeof(T);
  static constexpr int kChunks = kLineBytes / kChunkBytes;
  static constexpr int kStep = kThreads / kChunks;  // From one of a thread's lines to its next.

  static LOWRANK_DEVICE int offset(int line, int col) {
    return line * kLineBytes + (col * int{sizeof(T)} ^ line_swizzle<T>(line));
  }

  // Line i begins start_of(i) bytes after `first`, and there are at most kLines. Zeros follow its
  // first `cols`. The lines past the last are left as they are.
  template <int kLines>
  static LOWRANK_DEVICE void copy(char* stage, const char* first, int lines, int cols,
                                  auto start_of) {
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

  // Fills all stages but one.
  LOWRANK_DEVICE void start() {
#pragma unroll 1
    for (int ahead = 0; ahead < params_.tiling.stages - 1; ++ahead)
      copy(first_col() + ahead * stride());
  }

  // Calls visit(stage, first) for each step, with its first column.
  LOWRANK_DEVICE void for_each_step(auto visit) {
    const Tiling& tiling = params_.tiling;
#pragma unroll 1
    for (int first = first_col(); first < params_.cols; first += stride()) {
      tiling.stages == 2   ? ptx::cp_async_wait<0>()
      : tiling.stages == 3 ? ptx::cp_async_wait<1>()
                           : ptx::cp_async_wait<2>();
      if (LOWRANK_RARELY(params_.dropout.seed != nullptr)) drop(after(free_stage_), first);
      __syncthreads();
      copy(first + (tiling.stages - 1) * stride());
      visit(shared_at<char>(kHeaderBytes + free_stage_), first);
    }
  }

 private:
  using Vectors = StagedLines<X, kCols>;

  LOWRANK_DEVICE int first_col() const { return block_in_cluster(params_.tiling) * kCols; }
  LOWRANK_DEVICE int stride() const { return kCols << params_.tiling.cluster_log2; }

  LOWRANK_DEVICE int after(int stage) const {
    stage += params_.tiling.stage_bytes;
    return stage == params_.tiling.stages * params_.tiling.stage_bytes ? 0 : stage;
  }

  LOWRANK_DEVICE void copy(int col) {
    if (col < params_.cols) {
      const Tile& tile = Tile::get();
      const FoundFactor b = tile.b;
      char* const stage = shared_at<char>(kHeaderBytes + free_stage_);
      Vectors::template copy<kMaxTileVectors>(
          stage, params_.x + times(col, sizeof(X)), tile.count, params_.cols - col,
          [&](int slot, int further) { return tile.x_starts[slot + further]; });
      StagedLines<F, kCols>::template copy<kRanks>(
          stage + params_.tiling.factor_offset, b.data + times(col, sizeof(F)), b.rank,
          params_.cols - col,
          [&](int row, int further) { return times(row, b.row_bytes) + further * b.row_bytes; });
    }
    ptx::cp_async_commit();
    free_stage_ = after(free_stage_);
  }

  // A thread clears what is dropped of the chunks that it has copied, so all have the same work.
  LOWRANK_DEVICE void drop(int stage, int first) const {
    const Tile& tile = Tile::get();
    const DropoutMask mask = tile.dropout;
    const unsigned thread = fresh_thread_id();
    const int col = thread % Vectors::kChunks * kPerChunk<X>;
#pragma unroll 2
    for (int slot = thread / Vectors::kChunks; slot < tile.count; slot += Vectors::kStep) {
      uint4& chunk = *shared_at<uint4>(kHeaderBytes + stage + Vectors::offset(slot, col));
      const uint64_t element = times(tile[slot], params_.cols) + first + col;
      chunk = masked(chunk, mask[element / kDrawElements]);
    }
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
