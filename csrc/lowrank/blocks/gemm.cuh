// A tile of a matrix's rows times a tile of vectors, on the tensor cores of sm_80 and later.
// direct_mainloop.cuh and staged_mainloop.cuh are the two ways for the operands to get there.
#pragma once

#include "lowrank/blocks/gemm_tiling.h"
#include "lowrank/blocks/limbs.cuh"
#include "lowrank/blocks/row_loader.cuh"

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

// With a cluster, every thread of a block calls this for each tile, before TileGemm::totals().
// `turn` counts the tiles that the block has had before.
LOWRANK_DEVICE void open_cluster(const GemmTiling& tiling, int turn = 0) {
  if (!LOWRANK_RARELY(tiling.cluster_log2 > 0)) return;
  if (turn > 0) return ptx::cluster_arrive_shared();
  if (thread_id() == 0) ptx::mbarrier_init(shared_at<uint64_t>(0));
  ptx::cluster_arrive_relaxed();
}

// What a warp multiplies of a tile.
struct WarpPlace {
  int top;
  int first_slot;
  int part;  // Which part of the columns the warp has.
};

// The sums of a tile, for the first kGemmThreads threads of a block. A mainloop feeds it.
template <class F, class X, WarpShape kWarp>
class TileGemm {
 public:
  // A lane has one row of every 8, and one vector.
  static constexpr int kRows = kWarp.rows / 8;
  static constexpr int kOctets = kWarp.vectors / kOctet;

  const GemmTiling& tiling;
  const int rows;
  const int vectors;
  float sums[kRows / 2][kOctets][4] = {};  // By band and octet, as mma leaves them.

  LOWRANK_DEVICE TileGemm(const GemmTiling& tiling, int rows, int vectors)
      : tiling(tiling), rows(rows), vectors(vectors) {}

  LOWRANK_DEVICE WarpPlace place() const {
    const int warp = fresh_thread_id() / kWarpSize;
    const int rest = warp >> tiling.row_warps_log2;
    return {(warp & ((1 << tiling.row_warps_log2) - 1)) * kWarp.rows,
            (rest & ((1 << tiling.vector_warps_log2) - 1)) * kWarp.vectors,
            rest >> tiling.vector_warps_log2};
  }

  // One step of columns.
  LOWRANK_DEVICE void multiply(const Piece<F>* row_pieces, const Piece<X>* vector_pieces) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Limbs<X, kSplit> x[kOctets][2];
#pragma unroll
      for (int i = 0; i < 2 * kOctets; ++i) {
        x[i / 2][i % 2] = Limbs<X, kSplit>::at(vector_pieces[i / 2].chunks, 2 * half + i % 2);
      }
#pragma unroll
      for (int band = 0; band < kRows / 2; ++band) {
        Limbs<F, kSplit> own[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const uint4* chunks = row_pieces[2 * band + i % 2].chunks;
          own[i] = kOctets > 1 ? Limbs<F, kSplit>::copy_at(chunks, 2 * half + i / 2)
                               : Limbs<F, kSplit>::at(chunks, 2 * half + i / 2);
        }
#pragma unroll
        for (int octet = 0; octet < kOctets; ++octet) {
          mma_limbs<Mma>(sums[band][octet], own, x[octet]);
        }
      }
    }
  }

  // Adds up the warps' sums, and the cluster's.
  LOWRANK_DEVICE TileTotals totals(int turn = 0) const {
    float* parts = shared_at<float>(kGemmHeaderBytes);
    const int pitch = tiling.sums_pitch();
    const TileTotals own{parts, 1 << tiling.col_warps_log2, tiling.tile_vectors * pitch, pitch, 0,
                         rows};
    const auto [top, first_slot, part] = place();
    const int lane = fresh_thread_id() % kWarpSize;
    const int row = top + lane / 4;
    float* to = parts + part * own.part_pitch + (first_slot + lane % 4 * 2) * pitch + row;
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet, to += kOctet * pitch) {
      if (first_slot + octet * kOctet >= vectors) break;
#pragma unroll
      for (int i = 0; i < 2 * kRows; ++i) {
        if (row + i / 2 * 8 < rows) to[i % 2 * pitch + i / 2 * 8] = sums[i / 4][octet][i % 4];
      }
    }
    gemm_barrier();
    return LOWRANK_RARELY(tiling.cluster_log2 > 0) ? exchange(own, turn) : own;
  }

 private:
  static constexpr bool kSplit = sizeof(F) == 4 || sizeof(X) == 4;
  using Mma = std::conditional_t<kSplit, BFloat16, F>;
  // Each block of the cluster sends every other one the sums of that one's rows.
  LOWRANK_DEVICE TileTotals exchange(const TileTotals& own, int turn) const {
    uint64_t* mbarrier = shared_at<uint64_t>(0);
    const RowShare share(tiling, rows);
    const int blocks = 1 << tiling.cluster_log2;
    float* inbox = shared_at<float>(tiling.inbox_offset);
    const int pitch = tiling.share_rows;
    const TileTotals all{inbox, blocks,      tiling.tile_vectors * pitch,
                         pitch, share.first, share.count};
    ptx::cluster_wait();
    const int lanes_log2 = 32 - __clz((rows - 1) / 4);
    const int row = (fresh_thread_id() & ((1 << lanes_log2) - 1)) * 4;
    if (row < rows) {
      const int block = row / pitch;
      float* to = inbox + block_in(tiling.cluster_log2) * all.part_pitch + row - block * pitch;
#pragma unroll 2
      for (int slot = fresh_thread_id() >> lanes_log2; slot < vectors;
           slot += kGemmThreads >> lanes_log2) {
        const auto four = own.template at<4>(slot, row);
        ptx::st_async<sizeof four>(block, to + slot * pitch, &four, mbarrier);
      }
    }
    if (thread_id() == 0) {
      ptx::mbarrier_expect_tx(mbarrier,
                              blocks * vectors * round_up(share.count, 4) * int{sizeof(float)});
    }
    ptx::mbarrier_wait(mbarrier, turn);
    return all;
  }
};

// Shares a tile's totals among the threads, as fragments of kCount rows. A thread keeps to one.
template <int kCount>
struct OutputMap {
  int row;
  int count;  // How many of the fragment's rows are inside the tile, which may be negative.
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
