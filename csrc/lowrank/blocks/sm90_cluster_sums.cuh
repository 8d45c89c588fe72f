// Split-K: the blocks of a cluster add up their sums, each for a share of the tile's rows.
//
// A scheduler has only one or two of these warps, so an instruction takes about eight cycles. All
// that does not depend on the sums is worked out before the mainloop, and pinned.
#pragma once

#include "lowrank/blocks/sm90_mainloop.cuh"

namespace lowrank {

LOWRANK_DEVICE uint64_t* inbox_mbarrier(const TmaTiling& tiling) {
  return shared_at<uint64_t>(0) + tiling.stages;
}

// What a thread finishes: two neighbouring rows, for two neighbouring vectors of some octets.
struct ThreadOutput {
  int row;      // In the matrix. It is inside if the thread has any vector.
  int vector;   // The first.
  int step;     // From one pair of vectors to the next.
  int vectors;  // From the first to the end of the tile. Not positive without work.

  // Calls visit(number, i) for vector i of each of the thread's pairs, from kFirst up to kEnd.
  template <int kFirst, int kEnd>
  LOWRANK_DEVICE void for_each(auto visit) const {
#pragma unroll
    for (int number = kFirst; number < kEnd; ++number) {
      if (number * step >= vectors) break;
      visit(number, 0);
      if (number * step + 1 < vectors) visit(number, 1);
    }
  }
};

// The inbox is [block][octet][pair of rows][lane in a quad] chunks.
template <Rows kRows>
class ClusterSums {
 public:
  LOWRANK_DEVICE ClusterSums(const TmaTiling& tiling, const TmaTile& tile) : tiling_(tiling) {
    const int share = 1 << tiling.share_log2;
    const int octets = (tile.vectors + kOctet - 1) >> floor_log2(kOctet);
    int row = first_row_of<kRows>(thread_id() >> 2);
    int octet = 0;
    output_.step = kOctet;
    owner_ = row >> tiling.share_log2;
    sent_octets_ = row < tiling.tile_rows ? octets : 0;
    to_ = tiling.inbox_offset + tile.part * tiling.part_bytes +
          (2 * (row & (share - 1)) + lane_in_quad()) * kChunkBytes;
    from_ = tiling.inbox_offset + thread_id() * kChunkBytes;
    if (tiling.split_log2 > 0) {
      row = tile.part * share + (thread_id() >> 2 << 1 & (share - 1));
      octet = thread_id() >> (tiling.share_log2 + 1);
      output_.step = kOctet * tiling.threads >> (tiling.share_log2 + 1);
      const int rows = max(0, min(share, tiling.tile_rows - tile.part * share));
      if (thread_id() == 0) {
        ptx::mbarrier_expect_tx(inbox_mbarrier(tiling),
                                2 * rows * octets * kChunkBytes << tiling.split_log2);
      }
    }
    const int slot = octet * kOctet + 2 * lane_in_quad();
    const bool inside = row < min(tiling.tile_rows, tiling.rows - tile.top);
    output_.row = inside ? tile.top + row : 0;
    output_.vector = tile.first_vector + slot;
    output_.vectors = inside ? tile.vectors - slot : 0;
    ptx::pin(owner_), ptx::pin(sent_octets_), ptx::pin(to_), ptx::pin(output_.vectors);
  }

  LOWRANK_DEVICE const ThreadOutput& output() const { return output_; }

  // Replaces the sums of the mainloop with the totals of output().
  template <int kOctets>
  LOWRANK_DEVICE void add_up(float (&sums)[kOctets][4]) const {
    if (tiling_.split_log2 == 0) return;
    if (tiling_.inbox_is_in_stages()) offer_stages_as_inbox(tiling_);
    ptx::cluster_wait();
    const int octet_bytes = 2 * kChunkBytes << tiling_.share_log2;
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      if (octet >= sent_octets_) break;
      ptx::st_async<kChunkBytes>(owner_, shared_at<char>(to_ + octet * octet_bytes), sums[octet],
                                 inbox_mbarrier(tiling_));
    }
    ptx::mbarrier_wait(inbox_mbarrier(tiling_));
    // Twice the blocks leave a thread half as many octets.
#pragma unroll
    for (int level = 1; level <= kMaxClusterLog2; ++level) {
      if (level > tiling_.split_log2) break;
#pragma unroll
      for (int number = 0; number < max(1, kOctets >> level); ++number) {
        if (number * output_.step >= output_.vectors) break;
        const char* from = shared_at<char>(from_ + number * tiling_.threads * kChunkBytes);
        if (level == 1) unpack<float>(*reinterpret_cast<const uint4*>(from), sums[number]);
#pragma unroll
        for (int part = 1 << (level - 1); part < 1 << level; ++part)
          add_chunk(sums[number],
                    *reinterpret_cast<const uint4*>(from + part * tiling_.part_bytes));
      }
    }
  }

 private:
  const TmaTiling& tiling_;
  ThreadOutput output_;
  int owner_;
  int sent_octets_;
  int to_;  // In the owner's shared memory.
  int from_;
};

}  // namespace lowrank
