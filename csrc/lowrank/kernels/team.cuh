// The threads that do a task, and all that they wait for: each other, the kernel before, the down
// phase, and the other blocks of their cluster.
#pragma once

#include "lowrank/kernels/elements.cuh"

namespace lowrank {

class Team {
 public:
  // Comes before any access to global memory. The kernel that runs the down phase releases its
  // successor only once its own predecessor is done, so the successor may read all but B X at once.
  LOWRANK_DEVICE explicit Team(const Args& args)
      : args_(args), number_(args.standalone ? static_cast<int>(ptx::team_number()) : 0) {
    if (args.first == kDown) ptx::await_previous_kernel();
    ptx::release_next_kernel();
  }

  LOWRANK_DEVICE Phase first() const { return static_cast<Phase>(args_.first + number_); }
  LOWRANK_DEVICE Phase last() const { return static_cast<Phase>(args_.last + number_); }

  // Each phase has a barrier of its own.
  LOWRANK_DEVICE void sync(Phase phase) const { ptx::sync_team<kThreads>(phase); }

  // Every block of a fused launch calls this, with or without a task.
  LOWRANK_DEVICE void finish_down() {
    if (args_.first != args_.last) token_ = ptx::grid_arrive();
  }

  // Waits until B X is in scratch memory. The loads of A are issued before.
  LOWRANK_DEVICE void await_down(int turn) const {
    if (LOWRANK_RARELY(args_.first != args_.last)) {
      if (turn == 0) ptx::grid_wait(token_);
    } else {
      ptx::await_previous_kernel();
    }
  }

  // Opens the cluster's mailboxes. It comes before send() and receive(), and best while loads are
  // in flight. Every team of a cluster calls it, with or without a task.
  LOWRANK_DEVICE void meet(Phase phase, int turn) const {
    if (!has_mail(phase) || turn > 0) return;
    if (thread_id() == 0) ptx::open_mailbox(mailbox(phase));
    ptx::meet_cluster();
  }

  // Writes to the block of that rank, for its `phase`, at the place that `shared` has in this one.
  template <class Value>
  LOWRANK_DEVICE void send(Phase phase, int rank, void* shared, const Value& value) const {
    constexpr int kPiece = sizeof(Value) < kWordBytes ? sizeof(Value) : kWordBytes;
#pragma unroll
    for (int at = 0; at < int{sizeof(Value)}; at += kPiece) {
      ptx::send<kPiece>(rank, static_cast<char*>(shared) + at,
                        reinterpret_cast<const char*>(&value) + at, mailbox(phase));
    }
  }

  // Waits for all that is sent in one turn. A block must not end before.
  LOWRANK_DEVICE void receive(Phase phase, int turn, int bytes) const {
    if (thread_id() == 0) ptx::expect_delivery(mailbox(phase), bytes);
    ptx::await_delivery(mailbox(phase), turn);
  }

  // Waits until shared memory may be written again, by whoever writes it.
  LOWRANK_DEVICE void end_turn(Phase phase) const {
    has_mail(phase) ? ptx::sync_cluster() : sync(phase);
  }

 private:
  static LOWRANK_DEVICE uint64_t* mailbox(Phase phase) { return shared_at<uint64_t>(0) + phase; }

  LOWRANK_DEVICE bool has_mail(Phase phase) const {
    return args_.standalone || args_.phase[phase].tiling.peers_log2 > 0;
  }

  const Args& args_;
  int number_;
  ptx::GridToken token_{};
};

}  // namespace lowrank
