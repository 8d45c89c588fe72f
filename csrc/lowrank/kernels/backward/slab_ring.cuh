// On sm_90, TMA brings a block's slabs to a ring of stages, where they are wgmma's second operand
// whether rows or columns are summed over. A stage holds a slab in swizzled panels of 64 columns,
// and then the same rows of the rank matrix. A block has two groups of four warps.
#pragma once

#include "lowrank/arch/tma.cuh"
#include "lowrank/blocks/dropout.cuh"
#include "lowrank/kernels/backward/params.h"

namespace lowrank::backward {

inline constexpr int kPanelCols = kCacheLineBytes / 2;
inline constexpr int kPanelBytes = kSlabRows * kCacheLineBytes;
inline constexpr int kGroupCols = kBlockCols / 2;
// The first of the named barriers for each group, and for each stage.
inline constexpr int kGroupBarriers = 1;
inline constexpr int kStageBarriers = 3;

// The shuffle tells the compiler that a warp never diverges by it.
LOWRANK_DEVICE int warp_group() { return __shfl_sync(kWholeWarp, thread_id() / kWgmmaThreads, 0); }
LOWRANK_DEVICE int first_column() { return static_cast<int>(blockIdx.x) * kBlockCols; }

class SlabRing {
 public:
  // It waits for the kernel before, and starts the first loads.
  LOWRANK_DEVICE explicit SlabRing(const StagedParams& params) : params_(params) {
    const int share = round_up(ceil_div(params.rows, static_cast<int>(gridDim.y)), kSlabRows);
    first_ = static_cast<int>(blockIdx.y) * share;
    end_ = min(params.rows, first_ + share);
    if (thread_id() == 0) {
      tma::prefetch(params.streamed_map);
      for (int stage = 0; stage < params.tiling.stages; ++stage)
        ptx::mbarrier_init(mbarrier(stage));
    }
    __syncthreads();
    ptx::griddepcontrol_wait();
    ptx::griddepcontrol_launch_dependents();
#pragma unroll 1
    for (int stage = 0; stage < params.tiling.stages; ++stage)
      fill(stage, first_ + stage * kSlabRows);
  }

  // Calls visit(offset, top) for each slab, with its stage's place and its first row.
  LOWRANK_DEVICE void for_each(auto visit) const {
    const int stages = params_.tiling.stages;
    const bool is_first_group = warp_group() == 0;
#pragma unroll 1
    for (int top = first_, stage = 0, turn = 0; top < end_; top += kSlabRows) {
      tma::wait(mbarrier(stage), turn);
      visit(offset(stage), top);
      // The second group runs ahead, so one can multiply while the other prepares its operands.
      if (is_first_group) {
        ptx::bar_sync(kStageBarriers + stage, kGemmThreads);
        fill(stage, top + stages * kSlabRows);
      } else {
        ptx::bar_arrive(kStageBarriers + stage, kGemmThreads);
      }
      if (++stage == stages) stage = 0, turn ^= 1;
    }
  }

 private:
  static LOWRANK_DEVICE uint64_t* mbarrier(int stage) { return shared_at<uint64_t>(0) + stage; }
  LOWRANK_DEVICE int offset(int stage) const {
    return kGemmHeaderBytes + stage * params_.tiling.stage_bytes;
  }

  LOWRANK_DEVICE void fill(int stage, int top) const {
    if (thread_id() == 0 && top < end_) {
      const int rank_bytes = params_.tiling.rank_bytes;
      char* to = shared_at<char>(offset(stage));
      ptx::mbarrier_expect_tx(mbarrier(stage), kSlabBytes + rank_bytes);
#pragma unroll
      for (int col = 0; col < kBlockCols; col += kPanelCols, to += kPanelBytes)
        tma::load(to, params_.streamed_map, top, first_column() + col, mbarrier(stage));
      if (rank_bytes > 0) tma::load(to, params_.rank_map, top, 0, mbarrier(stage));
    }
    ptx::converge_warp();
  }

  const StagedParams& params_;
  int first_;
  int end_;
};

// A lane has 8 chunks of a slab: two rows, and of every 32 columns of its group the same 8. The two
// rows that are read together are 4 apart, and so in different banks.
struct OwnChunk {
  static constexpr int kCount = 8;
  int row;
  int col;

  LOWRANK_DEVICE explicit OwnChunk(int number) {
    const unsigned thread = thread_id();
    row = thread / kWarpSize % 4 * kBand + thread / 4 % 2 * 4 + thread / 8 % 4 + number % 2 * 8;
    col = thread / kWgmmaThreads * kGroupCols + number / 2 * 32 + thread % 4 * 8;
  }

  LOWRANK_DEVICE int offset() const {
    const unsigned chunk = col / 8;
    return chunk / 8 * kPanelBytes + row * kCacheLineBytes + ((chunk ^ row) & 7) * kChunkBytes;
  }
};

// Clears what is dropped of a group's half of a slab. Calls visit(number, mask) for each of the
// lane's chunks.
LOWRANK_DEVICE void drop(const StagedParams& params, const DropoutMask& dropout, int stage, int top,
                         auto visit) {
  constexpr int kAtOnce = 4;
#pragma unroll
  for (int first = 0; first < OwnChunk::kCount; first += kAtOnce) {
    uint4 chunks[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      chunks[i] = *shared_at<uint4>(stage + OwnChunk(first + i).offset());
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const OwnChunk own(first + i);
      const uint64_t element = times(top + own.row, params.cols) + first_column() + own.col;
      const uint4 mask = dropout[element / kDrawElements];
      *shared_at<uint4>(stage + own.offset()) = masked(chunks[i], mask);
      visit(first + i, mask);
    }
  }
  ptx::fence_proxy_async();
  ptx::bar_sync(kGroupBarriers + warp_group(), kWgmmaThreads);
}

}  // namespace lowrank::backward
