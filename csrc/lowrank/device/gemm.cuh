// A tile of a matrix's rows times a tile of vectors, on the tensor cores of sm_80 and later. Both go
// from global memory straight to registers, so the warps of a block never wait for each other
// before they add up their sums.
#pragma once

#include "lowrank/core/gemm_tiling.h"
#include "lowrank/device/row_loader.cuh"
#include "lowrank/device/split.cuh"

namespace lowrank {

LOWRANK_DEVICE void gemm_barrier() { ptx::bar_sync(1, kGemmThreads); }

// This block's place among so many neighbours along x.
LOWRANK_DEVICE int block_in(int blocks_log2) {
  return ptx::opaque(static_cast<int>(blockIdx.x)) & ((1 << blocks_log2) - 1);
}

// The finished sums of the rows that this block is to store.
struct TileTotals {
  const float* data;  // [part][slot][row]
  int parts;
  int part_pitch;
  int pitch;
  int first_row;  // In the tile.
  int rows;

  template <int kCount>
  LOWRANK_DEVICE Fragment<float, kCount> at(int slot, int row) const {
    using Sums = Fragment<float, kCount>;
    const float* from = data + slot * pitch + row;
    Sums total = *reinterpret_cast<const Sums*>(from);
#pragma unroll 2
    for (int part = 1; part < parts; ++part) {
      const Sums next = *reinterpret_cast<const Sums*>(from + part * part_pitch);
#pragma unroll
      for (int i = 0; i < kCount; ++i) total.values[i] += next.values[i];
    }
    return total;
  }
};

// The rows of a tile that this block finishes: all, or in a cluster its share.
struct RowShare {
  int first;
  int count;

  LOWRANK_DEVICE RowShare(const GemmTiling& tiling, int rows)
      : first(block_in(tiling.cluster_log2) * tiling.share_rows),
        count(max(0, min(tiling.share_rows, rows - first))) {}
};

// With a cluster, every thread of a block calls this once, before TileGemm::totals().
LOWRANK_DEVICE void open_cluster(const GemmTiling& tiling) {
  if (tiling.cluster_log2 == 0) return;
  if (thread_id() == 0) ptx::mbarrier_init(shared_at<uint64_t>(0));
  ptx::cluster_arrive_relaxed();
}

// For the first kGemmThreads threads of a block. A lane has up to kInFlight chunks on their way.
template <class F, class X, WarpShape kWarp, int kInFlight = 12>
class TileGemm {
 public:
  LOWRANK_DEVICE TileGemm(const GemmTiling& tiling, int rows, int vectors, int cols)
      : tiling_(tiling), rows_(rows), vectors_(vectors), cols_(cols) {}

  template <PieceLoader Matrix, PieceLoader Vectors>
  LOWRANK_DEVICE void run(const Matrix& matrix, const Vectors& x) {
    const auto [top, first_slot, part] = place();
    if (top >= rows_ || first_slot >= vectors_) return;
    const int stride = kRoundCols << tiling_.col_warps_log2;
    int col = part * kRoundCols;
    if (matrix.is_aligned() && x.is_aligned()) {
      const char* rows[kRows];
      const char* vectors[kOctets];
      const int own = col + fresh_thread_id() % 4 * kLaneCols;
      find_rows(matrix, top, rows_, rows, own * sizeof(F));
      find_rows(x, first_slot, vectors_, vectors, own * sizeof(X));
#pragma unroll 1
      for (; col + kRoundCols <= cols_; col += stride) {
#pragma unroll
        for (int at = 0; at < kRoundCols; at += kSteps * kStepCols) {
          Piece<F> row_pieces[kSteps][kRows];
          Piece<X> vector_pieces[kSteps][kOctets];
          load_steps(matrix, rows, at, row_pieces);
          load_steps(x, vectors, at, vector_pieces);
          if (at == 0) prefetch(rows, tiling_.prefetch * stride, cols_ - col);
#pragma unroll
          for (int step = 0; step < kSteps; ++step) multiply(row_pieces[step], vector_pieces[step]);
        }
        for (const char*& row : rows) row += stride * sizeof(F);
        for (const char*& vector : vectors) vector += stride * sizeof(X);
      }
    }
#pragma unroll 1
    for (; col < cols_; col += (col + kStepCols) % kRoundCols == 0 ? stride - kRoundCols + kStepCols : kStepCols) {
      const WarpPlace own = place();
      const int own_col = col + fresh_thread_id() % 4 * kLaneCols;
      const char* rows[kRows];
      Piece<F> row_pieces[kRows];
      find_rows(matrix, own.top, rows_, rows);
      matrix.template load_any<kRows>(rows, own_col, cols_, row_pieces);
      const char* vectors[kOctets];
      Piece<X> vector_pieces[kOctets];
      find_rows(x, own.first_slot, vectors_, vectors);
      x.template load_any<kOctets>(vectors, own_col, cols_, vector_pieces);
      multiply(row_pieces, vector_pieces);
    }
  }

  // Adds up the warps' sums, and the cluster's.
  LOWRANK_DEVICE TileTotals totals() const {
    float* sums = shared_at<float>(kGemmHeaderBytes);
    const int pitch = tiling_.sums_pitch();
    const TileTotals own{sums, 1 << tiling_.col_warps_log2, tiling_.tile_vectors * pitch, pitch, 0,
                         rows_};
    const auto [top, first_slot, part] = place();
    const int lane = fresh_thread_id() % kWarpSize;
    const int row = top + lane / 4;
    float* to = sums + part * own.part_pitch + (first_slot + lane % 4 * 2) * pitch + row;
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet, to += kOctet * pitch) {
      if (first_slot + octet * kOctet >= vectors_) break;
#pragma unroll
      for (int i = 0; i < 2 * kRows; ++i) {
        if (row + i / 2 * 8 < rows_) to[i % 2 * pitch + i / 2 * 8] = sum_[i / 4][octet][i % 4];
      }
    }
    gemm_barrier();
    return tiling_.cluster_log2 == 0 ? own : exchange(own);
  }

 private:
  static constexpr bool kSplit = sizeof(F) == 4 || sizeof(X) == 4;
  using Mma = std::conditional_t<kSplit, BFloat16, F>;
  // What a lane reads. The loads of kSteps steps are issued together. A round is at least a cache line, so
  // that its first step brings the second's columns to L2.
  static constexpr int kRows = kWarp.rows / 8;
  static constexpr int kOctets = kWarp.vectors / kOctet;
  static constexpr int kStepChunks = kRows * Piece<F>::kChunks + kOctets * Piece<X>::kChunks;
  static constexpr int kSteps = 1 << floor_log2(std::max(1, kInFlight / kStepChunks));
  static constexpr int kRoundCols = std::max(2, kSteps) * kStepCols;

  struct WarpPlace {
    int top;
    int first_slot;
    int part;  // Of the columns.
  };

  LOWRANK_DEVICE WarpPlace place() const {
    const int warp = fresh_thread_id() / kWarpSize;
    const int rest = warp >> tiling_.row_warps_log2;
    return {(warp & ((1 << tiling_.row_warps_log2) - 1)) * kWarp.rows,
            (rest & ((1 << tiling_.vector_warps_log2) - 1)) * kWarp.vectors,
            rest >> tiling_.vector_warps_log2};
  }

  // A lane has one row of every 8. Rows past the last repeat it, and their sums are dropped.
  template <class Loader, int kCount>
  static LOWRANK_DEVICE void find_rows(const Loader& loader, int first, int end,
                                       const char* (&rows)[kCount], size_t offset = 0) {
    const int own = first + fresh_thread_id() % kWarpSize / 4;
#pragma unroll
    for (int i = 0; i < kCount; ++i) rows[i] = loader.row_at(min(own + 8 * i, end - 1)) + offset;
  }

  template <class Loader, class T, int kCount>
  static LOWRANK_DEVICE void load_steps(const Loader& loader, const char* const* rows, int col,
                                        Piece<T> (&pieces)[kSteps][kCount]) {
#pragma unroll
    for (int i = 0; i < kCount * kSteps; ++i) {
      pieces[i % kSteps][i / kSteps] =
          loader.load_aligned(rows[i / kSteps], col + i % kSteps * kStepCols);
    }
  }

  // Asks for the round that many columns ahead, if it is among those that are left.
  static LOWRANK_DEVICE void prefetch(const char* const* rows, int ahead, int left) {
    if (ahead == 0 || ahead + kRoundCols > left) return;
    const int col = ahead + fresh_thread_id() % 4 * (kRoundCols / 4 - kLaneCols);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      ptx::prefetch_l2(rows[i] + static_cast<uint32_t>(col) * sizeof(F));
    }
  }

  LOWRANK_DEVICE void multiply(const Piece<F>* rows, const Piece<X>* vectors) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Terms<X, kSplit> x[kOctets][2];
#pragma unroll
      for (int i = 0; i < 2 * kOctets; ++i) {
        x[i / 2][i % 2] = Terms<X, kSplit>::at(vectors[i / 2].chunks, 2 * half + i % 2);
      }
#pragma unroll
      for (int band = 0; band < kRows / 2; ++band) {
        Terms<F, kSplit> own[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          own[i] = Terms<F, kSplit>::at(rows[2 * band + i % 2].chunks, 2 * half + i / 2);
        }
#pragma unroll
        for (int octet = 0; octet < kOctets; ++octet) {
          mma_terms<Mma>(sum_[band][octet], own, x[octet]);
        }
      }
    }
  }

  // Each block of the cluster sends every other one the sums of that one's rows.
  LOWRANK_DEVICE TileTotals exchange(const TileTotals& own) const {
    uint64_t* mbarrier = shared_at<uint64_t>(0);
    const RowShare share(tiling_, rows_);
    const int blocks = 1 << tiling_.cluster_log2;
    float* inbox = shared_at<float>(tiling_.inbox_offset);
    const int pitch = tiling_.share_rows;
    const TileTotals all{inbox, blocks,      tiling_.tile_vectors * pitch,
                         pitch, share.first, share.count};
    ptx::cluster_wait();
    const int lanes_log2 = 32 - __clz((rows_ - 1) / 4);
    const int row = (fresh_thread_id() & ((1 << lanes_log2) - 1)) * 4;
    if (row < rows_) {
      const int block = row / pitch;
      float* to = inbox + block_in(tiling_.cluster_log2) * all.part_pitch + row -
                  block * pitch;
#pragma unroll 2
      for (int slot = fresh_thread_id() >> lanes_log2; slot < vectors_;
           slot += kGemmThreads >> lanes_log2) {
        const auto sums = own.template at<4>(slot, row);
        ptx::st_async<sizeof sums>(block, to + slot * pitch, &sums, mbarrier);
      }
    }
    if (thread_id() == 0) {
      ptx::mbarrier_expect_tx(mbarrier,
                              blocks * vectors_ * round_up(share.count, 4) * int{sizeof(float)});
    }
    ptx::mbarrier_wait(mbarrier);
    return all;
  }

  const GemmTiling& tiling_;
  int rows_;
  int vectors_;
  int cols_;
  float sum_[kRows / 2][kOctets][4] = {};
};

// Shares a tile's totals among the threads, as fragments of kCount rows. A thread keeps to one.
template <int kCount>
struct OutputMap {
  int row;
  int count;  // Of the fragment's rows, those inside the tile. Not positive without work.
  int first_slot;
  int slot_step;

  LOWRANK_DEVICE explicit OutputMap(int rows) {
    const int lanes_log2 = 32 - __clz(max(rows - 1, 0) / kCount);
    const int thread = fresh_thread_id();
    row = (thread & ((1 << lanes_log2) - 1)) * kCount;
    count = min(kCount, rows - row);
    first_slot = thread >> lanes_log2;
    slot_step = kGemmThreads >> lanes_log2;
  }
};

// Which run of a tile's columns a block multiplies.
struct ColumnSplit {
  int first;
  int count;

  LOWRANK_DEVICE ColumnSplit(const GemmTiling& tiling, int cols)
      : first(block_in(tiling.split_k_log2) * tiling.split_cols),
        count(max(0, min(tiling.split_cols, cols - first))) {}
};

}  // namespace lowrank
