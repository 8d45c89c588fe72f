// The tiles of a block, and the ring of stages that their operands pass through. The two blocks of
// a cluster fill each other's stages, so they take the same steps.
#pragma once

#include "lowrank/arch/sm90_gemm.cuh"
#include "lowrank/blocks/elements.cuh"
#include "lowrank/kernels/base_gemm/params.h"

namespace lowrank::base_gemm {

LOWRANK_DEVICE int block_in_cluster() { return static_cast<int>(blockIdx.x) % 2; }

// A block's tile of Y, and that of the other block of its cluster.
struct Tile {
  int top;
  int left;
  int other_top;
  int other_left;
};

// A block stays for many tiles. Those that are computed at one time form about a square, so that
// they share the most of X and W in L2.
template <int kCols>
LOWRANK_DEVICE void for_each_tile(const Tiling& tiling, auto visit) {
  constexpr int kSquareTiles = 8;
#pragma unroll 1
  for (int tile = blockIdx.x / 2; tile < tiling.row_tiles * tiling.col_tiles;
       tile += gridDim.x / 2) {
    const int first = tile / (kSquareTiles * tiling.col_tiles) * kSquareTiles;
    const int height = min(kSquareTiles, tiling.row_tiles - first);
    const int within = tile - first * tiling.col_tiles;
    const auto place = [](int number, bool is_doubled, int block) {
      return is_doubled ? 2 * number + block : number;
    };
    const auto top = [&](int block) {
      return place(first + within % height, !tiling.shares_x, block) * tiling.block_rows;
    };
    const auto left = [&](int block) {
      return place(within / height, tiling.shares_x, block) * kCols;
    };
    const int own = block_in_cluster();
    visit(Tile{top(own), left(own), top(own ^ 1), left(own ^ 1)});
  }
}

// What a stage with T and A is to be added to. A tile's last step has none of those, but the bias.
struct AdapterStep {
  uint32_t rows[kMaxBlockRows / 32] = {};  // A bit each. In the last step, those with a bad index.
  int depth = 0;                           // How many wgmma it takes. 0 marks the last step.
  float scale = 1;
  uint32_t other_octets =
      0;  // A bit for each eight of the tile's columns that are another slice's.
};

// A place in the ring. A warp takes about six cycles for an instruction, and the step of a narrow
// tile 250, so it keeps offsets that need no multiplication.
class Stage {
 public:
  LOWRANK_DEVICE unsigned offset() const { return offset_; }
  LOWRANK_DEVICE uint64_t* full() const { return &state().full; }
  LOWRANK_DEVICE AdapterStep& step() const { return state().step; }

  LOWRANK_DEVICE void wait_until_full() const { tma::wait(full(), turn_); }
  LOWRANK_DEVICE void wait_until_empty() const { tma::wait(&state().empty, turn_ ^ 1); }
  // Each multiplying lane tells its own block, and each warp the other. Where only wgmma has read
  // the stage, one lane speaks for all.
  LOWRANK_DEVICE void release(bool lanes_have_read) const {
    if (lanes_have_read || lane_id() == 0)
      sm90::arrive(&state().empty, lanes_have_read ? 1 : kWarpSize);
    if (lane_id() == 0) sm90::arrive_in(block_in_cluster() ^ 1, &state().empty);
  }

  LOWRANK_DEVICE void advance(const Tiling& tiling) {
    offset_ += tiling.stage_bytes;
    state_offset_ += sizeof(State);
    if (offset_ == static_cast<unsigned>(tiling.boxes_offset)) *this = Stage(turn_ ^ 1);
  }

  // The two loading warps take turns. One lane of a warp leaves its place, and then all meet.
  LOWRANK_DEVICE void leave_for_other_warp() const { *shared_at<Stage>(kPlaceOffset) = *this; }
  static LOWRANK_DEVICE void meet_other_warp() { ptx::barrier_sync(kTurnBarrier, 2 * kWarpSize); }
  static LOWRANK_DEVICE Stage left_by_other_warp() { return *shared_at<Stage>(kPlaceOffset); }

  // By all threads of the cluster.
  static LOWRANK_DEVICE void open_ring(const Tiling& tiling) {
    if (thread_id() < tiling.stages) {
      State& own = shared_at<State>(0)[thread_id()];
      sm90::init_counter(&own.empty, (kWarpSize + 1) * tiling.math_warps);
      ptx::mbarrier_init(&own.full);
      if (thread_id() == 0) Stage().leave_for_other_warp();
    }
    __syncthreads();
    ptx::cluster_arrive_relaxed();
    ptx::cluster_wait();
  }

  LOWRANK_DEVICE explicit Stage(int turn = 0) : turn_(turn) {}

 private:
  // The header of shared memory has one for each stage.
  struct alignas(kChunkBytes) State {
    AdapterStep step;
    uint64_t full;
    uint64_t empty;
  };
  static constexpr int kPlaceOffset = kMaxStages * sizeof(State);
  static_assert(kPlaceOffset + kChunkBytes <= kGemmHeaderBytes);
  static constexpr int kTurnBarrier = 1;

  LOWRANK_DEVICE State& state() const { return *shared_at<State>(state_offset_); }

  unsigned offset_ = kGemmHeaderBytes;
  unsigned state_offset_ = 0;
  int turn_;
};

// Fills stages with panels of a tile's vectors and of W or A. Of the one that the cluster shares, a
// block loads half for both.
template <int kCols, bool kColumnMajor = false>
class Filler {
 public:
  LOWRANK_DEVICE Filler(const Tiling& tiling, const CUtensorMap& vectors, int top,
                        const CUtensorMap& matrix, int first_row, int number = 0)
      : bytes_((tiling.block_rows + kCols) * kCacheLineBytes) {
    const Box of_vectors{&vectors, 0, top, 0};
    const Box of_matrix{&matrix, tiling.matrix_offset, first_row, number};
    own_ = tiling.shares_x ? of_matrix : of_vectors;
    shared_ = tiling.shares_x ? of_vectors : of_matrix;
    const int skipped = block_in_cluster() * ((tiling.shares_x ? tiling.block_rows : kCols) >> 1);
    shared_.row += skipped;
    shared_.offset += skipped * kCacheLineBytes;
  }

  // By one thread, from that column on.
  LOWRANK_DEVICE void fill(const Stage& stage, int col) const {
    char* const start = shared_at<char>(stage.offset());
    ptx::mbarrier_expect_tx(stage.full(), bytes_);
#pragma unroll
    for (int row = 0; row < kCols / 2; row += kColumnMajor ? kStepCols : kCols) {
      sm90::load_for_both(start + shared_.offset + row * kCacheLineBytes, *shared_.map,
                          kColumnMajor ? sm90::Corner{col, shared_.row + row}
                                       : sm90::Corner{shared_.row, col, shared_.number},
                          stage.full());
    }
    sm90::load(start + own_.offset, *own_.map, {own_.row, col, own_.number}, stage.full());
  }

 private:
  struct Box {
    const CUtensorMap* map;
    int offset;  // In a stage.
    int row;
    int number;  // In a stack.
  };

  int bytes_;
  Box own_;
  Box shared_;
};

}  // namespace lowrank::base_gemm
