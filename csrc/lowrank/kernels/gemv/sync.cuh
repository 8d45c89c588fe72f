// All that a tile's threads wait for: each other, the kernel before, the down phase, and the other
// blocks of their cluster.
#pragma once

#include "lowrank/arch/grid_barrier.cuh"
#include "lowrank/blocks/elements.cuh"
#include "lowrank/kernels/gemv/params.h"

namespace lowrank::gemv {

class Sync {
 public:
  // Comes before any access to global memory. The kernel that runs the down phase releases its
  // successor only once its own predecessor is done and flushed. So the successor may read all but
  // B X at once, as long as it reads from L2: only its own wait would make L1 safe.
  LOWRANK_DEVICE explicit Sync(const Params& params)
      : params_(params),
        half_(params.cluster_fused ? static_cast<int>(ptx::uniform_thread_y()) : 0) {
    if (params.first == kDown) ptx::griddepcontrol_wait();
    ptx::griddepcontrol_launch_dependents();
  }

  // For a block that has had so many tiles before.
  LOWRANK_DEVICE Sync in_turn(int turn) const {
    Sync sync = *this;
    sync.turn_ = turn;
    return sync;
  }

  // The phase that this thread begins with.
  LOWRANK_DEVICE Phase first() const { return static_cast<Phase>(params_.first + half_); }

  // Each phase has a named barrier of its own.
  LOWRANK_DEVICE void barrier(Phase phase) const { ptx::bar_sync(phase, kThreads); }

  // Every block of a cooperative launch calls this, with or without a tile.
  LOWRANK_DEVICE void finish_down() {
    if (params_.first != params_.last) token_ = grid_arrive();
  }

  // Waits until B X is in the workspace. The loads of A are issued before.
  LOWRANK_DEVICE void wait_for_down() const {
    if (LOWRANK_RARELY(params_.first != params_.last)) return grid_wait(token_);
    ptx::griddepcontrol_wait();
  }

  // A block without a tile waits too. Else its launch could end before the down phase's, and the
  // kernel after it would take both for done.
  LOWRANK_DEVICE void skip_up() const { ptx::griddepcontrol_wait(); }

  // Comes before st_async() and wait_for_bytes(), and best while loads are in flight. Every thread
  // of a cluster calls it, with or without a tile.
  LOWRANK_DEVICE void init_cluster(Phase phase) const {
    if (!params_.cluster_fused && params_.phase[phase].tiling.cluster_split_log2 == 0) return;
    if (thread_id() == 0 && turn_ == 0) ptx::mbarrier_init(mbarrier(phase));
    // After an earlier tile, the cluster is about to write where this block has just been reading.
    const bool reuses_memory = turn_ > 0 || (phase == kUp && params_.first != params_.last);
    reuses_memory ? ptx::cluster_arrive_shared() : ptx::cluster_arrive_relaxed();
    ptx::cluster_wait();
  }

  // Writes to that block of the cluster, for its `phase`, at the place that `shared` has in this
  // one.
  template <class Value>
  LOWRANK_DEVICE void st_async(Phase phase, int block, void* shared, const Value& value) const {
    constexpr int kPiece = sizeof(Value) < kChunkBytes ? sizeof(Value) : kChunkBytes;
#pragma unroll
    for (int at = 0; at < int{sizeof(Value)}; at += kPiece) {
      ptx::st_async<kPiece>(block, static_cast<char*>(shared) + at,
                            reinterpret_cast<const char*>(&value) + at, mbarrier(phase));
    }
  }

  // Waits for all that the cluster writes to this block, which must not end before.
  LOWRANK_DEVICE void wait_for_bytes(Phase phase, int bytes) const {
    if (thread_id() == 0) ptx::mbarrier_expect_tx(mbarrier(phase), bytes);
    ptx::mbarrier_wait(mbarrier(phase), turn_);
  }

 private:
  static LOWRANK_DEVICE uint64_t* mbarrier(Phase phase) { return shared_at<uint64_t>(0) + phase; }

  const Params& params_;
  int half_;
  int turn_ = 0;
  GridToken token_{};
};

}  // namespace lowrank::gemv
