// T = B X, from a warp's sums to the totals of the cluster.
#pragma once

#include "lowrank/blocks/strip_product.cuh"
#include "lowrank/kernels/thin/pipeline.cuh"

namespace lowrank::thin {

// For the step that begins at column `first`.
template <class F, class X, int kRanks>
LOWRANK_DEVICE void add_step(DownSums<F, X, kRanks, kBands>& sums, const Params& params,
                             const char* stage, int first) {
  const WarpPlace place(params.tiling);
  constexpr int kCols = Pipeline<F, X, kRanks>::kCols;
  using Vectors = StagedLines<X, kCols>;
  using Rows = StagedLines<F, kCols>;
  place.for_each_strip(params.tiling, min(kCols, params.cols - first), [&](int strip, auto bands) {
    const char* x = stage + Vectors::offset(place.slot, strip + place.col);
    const int b = params.tiling.factor_offset + Rows::offset(place.lane / 4, strip + place.col);
    sums.template add<bands>(
        [&](int octet) {
          return *reinterpret_cast<const uint4*>(x + 8 * octet * Vectors::kLineBytes);
        },
        [&](int octet, int chunk) {
          return *reinterpret_cast<const uint4*>(stage + (b ^ chunk * kChunkBytes) +
                                                 8 * octet * Rows::kLineBytes);
        });
  });
}

// The warps' sums lie in shared memory as [part][slot][rank].
template <class F, class X, int kRanks>
LOWRANK_DEVICE void write_sums(const DownSums<F, X, kRanks, kBands>& sums, const Tiling& tiling) {
  const WarpPlace place(tiling);
  const int slot = place.slot;
  const int count = Tile::get().count;
  float* to = shared_at<float>(kHeaderBytes) +
              (place.part * tiling.tile_vectors.value + slot) * sums_pitch(kRanks) +
              place.lane % 4 * 2;
#pragma unroll
  for (int i = 0; i < 2 * kBands; ++i) {
    if (slot + 8 * i < count) sums.write(i, to + 8 * i * sums_pitch(kRanks));
  }
}

LOWRANK_DEVICE uint64_t* mbarrier(int number) { return shared_at<uint64_t>(0) + number; }

// Adds up the warps' sums, and then the cluster's: each block gets every block's sums of a share of
// T's chunks, and sends their totals to all. A total replaces only sums that have been sent.
template <class F, int kRanks>
LOWRANK_DEVICE void add_up(const Params& params) {
  const Tiling& tiling = params.tiling;
  const Tile& tile = Tile::get();
  const int chunks = tile.count * kRanks / kLaneRanks;
  const int thread = fresh_thread_id();
  const auto place_of = [&](int chunk) {
    return shared_at<uint4>(kHeaderBytes) + sums_chunk<kRanks>(chunk);
  };
  const auto sum_parts = [&](int chunk, float (&total)[4]) {
    sum_chunks<4>(place_of(chunk), tiling.tile_vectors.value * sums_pitch(kRanks) / 4,
                  1 << tiling.col_warps_log2, total);
  };
  const auto finish = [&](unsigned chunk, float (&total)[4]) {
    const int first = chunk * kLaneRanks % kRanks;
    for (float& value : total) value *= params.dropout.scale;
    if (params.saved_rows > 0) {
      save_ranks<F>(params.saved, min(params.saved_rows, tile.end_rank),
                    tile.vectors[chunk * kLaneRanks / kRanks], tile.first_rank + first,
                    tile.first_rank + tile.b.rank, total);
    }
    for (float& value : total) value *= tile.scale;
    return as_operand<F>(total, first, tile.b.rank);
  };
  const auto leave = [&](unsigned chunk, uint4 operand) {
    SharedDown<kRanks>(tiling.t_offset)
        .write(chunk * kLaneRanks / kRanks, chunk * kLaneRanks % kRanks, operand);
  };
  __syncthreads();
  if (tiling.cluster_log2 == 0) {
#pragma unroll 1
    for (int chunk = thread; chunk < chunks; chunk += kThreads) {
      float total[4] = {};
      sum_parts(chunk, total);
      leave(chunk, finish(chunk, total));
    }
    return __syncthreads();
  }

  uint4* const inbox = shared_at<uint4>(tiling.inbox_offset);
  const int blocks = 1 << tiling.cluster_log2;
  const int block = block_in_cluster(tiling);

  const int share = (chunks + blocks - 1) >> tiling.cluster_log2;
  const int own = max(0, min(share, chunks - block * share));
  const Divisor by_share(share);
  if (thread == 0) {
    ptx::mbarrier_expect_tx(mbarrier(0), own * blocks * kChunkBytes);
    ptx::mbarrier_expect_tx(mbarrier(1), chunks * kChunkBytes);
  }
  ptx::cluster_wait();
#pragma unroll 1
  for (int chunk = thread; chunk < chunks; chunk += kThreads) {
    float total[4] = {};
    sum_parts(chunk, total);
    const uint4 sent = pack(total);
    const int owner = by_share.divide(chunk);
    ptx::st_async<kChunkBytes>(owner, inbox + (block - owner) * share + chunk, &sent, mbarrier(0));
  }
  ptx::mbarrier_wait(mbarrier(0));
#pragma unroll 1
  for (int number = thread; number < own; number += kThreads) {
    float total[4] = {};
    sum_chunks<4>(inbox + number, share, blocks, total);
    const uint4 sent = finish(block * share + number, total);
#pragma unroll 2
    for (int other = 0; other < blocks; ++other) {
      ptx::st_async<kChunkBytes>(other, place_of(block * share + number), &sent, mbarrier(1));
    }
  }
  ptx::mbarrier_wait(mbarrier(1));
#pragma unroll 1
  for (int chunk = thread; chunk < chunks; chunk += kThreads) leave(chunk, *place_of(chunk));
  __syncthreads();
}

}  // namespace lowrank::thin
