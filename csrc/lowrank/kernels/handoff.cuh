// The waits of a kernel. Between arrive() and wait() a block issues its loads of A.
#pragma once

#include "lowrank/kernels/elements.cuh"

namespace lowrank {

class Handoff {
 public:
  LOWRANK_DEVICE explicit Handoff(const Args& args) : first_(args.first), last_(args.last) {}

  // Comes before any access to global memory. The kernel that runs the down phase releases its
  // successor only once its own predecessor is done, so the successor may read all but B X at once.
  LOWRANK_DEVICE void begin() const {
    if (first_ == kDown) ptx::await_previous_kernel();
    ptx::release_next_kernel();
  }

  // Every block of a fused launch arrives, with or without a task.
  LOWRANK_DEVICE void arrive() {
    if (first_ != last_) token_ = ptx::grid_arrive();
  }

  LOWRANK_DEVICE void wait() {
    if (LOWRANK_RARELY(first_ != last_)) {
      ptx::grid_wait(token_);
      first_ = last_;
    } else {
      ptx::await_previous_kernel();
    }
  }

 private:
  Phase first_;
  Phase last_;
  ptx::GridToken token_{};
};

}  // namespace lowrank
