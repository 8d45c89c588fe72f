// Sums across the lanes of a warp, the warps of a team and the blocks of a cluster, always in the
// same order.
#pragma once

#include "lowrank/kernels/task.cuh"
#include "lowrank/kernels/team.cuh"

namespace lowrank {

// Sums each of kCount values over the lanes whose numbers differ only in the bits from `bit` up to
// `end`, and calls emit(i, sum) once for each. At every step a lane hands half of its values to
// its partner, so the whole costs about kCount shuffles where a tree for each costs 5 kCount.
template <int kCount, int kStepsLeft = 5, class Value, class Emit>
LOWRANK_DEVICE void butterfly(Value* values, int bit, int end, Emit emit, int first = 0) {
  if constexpr (kCount == 1) {
#pragma unroll
    for (int step = 0; step < kStepsLeft; ++step) {
      if (bit << step >= end) break;
      values[0] += __shfl_xor_sync(kWholeWarp, values[0], bit << step);
    }
    if (bit >= end || (lane_id() & (end - bit)) == 0) emit(first, values[0]);
  } else if (LOWRANK_RARELY(bit >= end)) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) emit(first + i, values[i]);
  } else {
    constexpr int kHalf = kCount / 2;
    const bool upper = (lane_id() & bit) != 0;
#pragma unroll
    for (int i = 0; i < kHalf; ++i) {
      const Value kept = upper ? values[i + kHalf] : values[i];
      const Value given = upper ? values[i] : values[i + kHalf];
      values[i] = kept + __shfl_xor_sync(kWholeWarp, given, bit);
    }
    butterfly<kHalf, kStepsLeft - 1>(values, bit * 2, end, emit, first + (upper ? kHalf : 0));
  }
}

// The parts of a run of rows' sums.
template <class Value>
struct PartSums {
  const Value* first;
  int pitch;
  int count;

  template <int kRows>
  LOWRANK_DEVICE Run<Value, kRows> part(int number) const {
    return *reinterpret_cast<const Run<Value, kRows>*>(first + number * pitch);
  }

  template <int kRows>
  LOWRANK_DEVICE Run<Value, kRows> total() const {
    Run<Value, kRows> sums[kWarps] = {part<kRows>(0)};
    if (count == 1) return sums[0];
#pragma unroll
    for (int i = 1; i < kWarps; ++i) {
      if (i == 1 || count > (i < 4 ? 2 : 4)) sums[i] = part<kRows>(i);
    }
#pragma unroll
    for (int i = kWarps - 1; i > 0; --i) {  // A tree: each goes to i less its lowest bit.
#pragma unroll
      for (int row = 0; row < kRows; ++row) sums[i & (i - 1)].values[row] += sums[i].values[row];
    }
    return sums[0];
  }
};

// Sums in shared memory, as [part][slot][row]. One more part holds what the epilogue combines with
// their total.
template <class Value>
class TileSums {
 public:
  LOWRANK_DEVICE TileSums(Value* data, int pitch, int parts_log2, int rows, int slots)
      : data_(data),
        pitch_(pitch),
        part_pitch_(slots * pitch),
        parts_(1 << parts_log2),
        rows_(rows),
        slots_(slots) {}

  LOWRANK_DEVICE Value* at(int part, int slot, int row) const {
    return data_ + part * part_pitch_ + slot * pitch_ + row;
  }

  // A sum, or a run of them. It is dropped if it begins outside the tile.
  template <class Sums>
  LOWRANK_DEVICE void put(int part, int slot, int row, const Sums& sums) const {
    if (static_cast<unsigned>(row) < static_cast<unsigned>(rows_) && slot < slots_) {
      *reinterpret_cast<Sums*>(at(part, slot, row)) = sums;
    }
  }

  // The same sums, counted from that part and row.
  LOWRANK_DEVICE TileSums from(int part, int row) const {
    TileSums rest = *this;
    rest.data_ = at(part, 0, row);
    rest.rows_ = max(0, rows_ - row);
    return rest;
  }

  LOWRANK_DEVICE void pin() {
    ptx::pin_shared(data_);
    ptx::pin(rows_);
  }

  LOWRANK_DEVICE Value* extra(int slot, int row) const { return at(parts_, slot, row); }

  LOWRANK_DEVICE PartSums<Value> parts(int slot, int row) const {
    return {at(0, slot, row), part_pitch_, parts_};
  }

 private:
  Value* data_;
  int pitch_;
  int part_pitch_;
  int parts_;
  int rows_;
  int slots_;
};

// The runs of totals that a thread finishes, and where they go.
template <class Value, int kRows, class Target>
struct OwnRuns {
  PartSums<Value> parts;
  Target* to;
  int64_t pitch;
  int at;
  int step;
  int left;  // Rows, from `at` on.

  LOWRANK_DEVICE void pin() {
    ptx::pin_shared(parts.first);
    ptx::pin(to);
    ptx::pin(left);
  }

  // Calls visit(total, extra) at each run.
  template <class Visit>
  LOWRANK_DEVICE void for_each(bool has_extra, Visit visit) {
    if (left <= 0) return;
#pragma unroll 1
    do {
      const auto extra = has_extra ? parts.template part<kRows>(parts.count) : Run<Value, kRows>{};
      visit(parts.template total<kRows>(), extra);
      parts.first += step;
      to += times(step, pitch);
      at += step;
      left -= step;
    } while (LOWRANK_RARELY(left > 0));
  }
};

// From the sums that a team's warps leave to the totals that it finishes. A block without peers
// finishes its whole tile. Peers each finish a share of the rows, and send the others theirs.
template <class Value, int kRows>
class Totals {
 public:
  const TileSums<Value> warps;
  const int row;  // The first that this block finishes. The others follow as the task's do.
  const int rows;

  LOWRANK_DEVICE Totals(const Tiling& tiling, const Task& task, const Vectors& vectors)
      : warps(shared_at<Value>(tiling.sums_offset), tiling.sums_pitch, tiling.parts_log2, task.rows,
              vectors.count),
        row(task.row + (peer_of(tiling, task) << tiling.share_log2) * task.row_step),
        rows(max(0, min(task.rows - (peer_of(tiling, task) << tiling.share_log2),
                        1 << tiling.share_log2))),
        tiling_(tiling),
        task_(task),
        vectors_(vectors),
        last_(tiling.peers_log2 == 0 ? warps
                                     : TileSums<Value>(warps.extra(0, 0), tiling.shares_pitch(),
                                                       tiling.peers_log2, rows, vectors.count)) {}

  // Puts value(row of the problem) beside each total, while the factor is on its way.
  template <class ValueOf>
  LOWRANK_DEVICE void stage_extra(const Spread& spread, ValueOf value) const {
    for_each_run<kRows>(spread, rows, [&](int at) {
      Run<Value, kRows> run;
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        run.values[i] = value(row + min(at + i, rows - 1) * task_.row_step);
      }
      *reinterpret_cast<Run<Value, kRows>*>(last_.extra(spread.slot, at)) = run;
    });
  }

  // Waits for the warps, and for the peers.
  LOWRANK_DEVICE void collect(const Team& team, Phase phase, const Spread& spread) const {
    team.sync(phase);
    if (!LOWRANK_RARELY(tiling_.peers_log2 > 0)) return;
    const int peer = peer_of(tiling_, task_);
    const int first_peer = static_cast<int>(ptx::cluster_rank()) - peer;
    for_each_run<kRows>(spread, task_.rows, [&](int at) {
      team.send(phase, first_peer + (at >> tiling_.share_log2),
                last_.at(peer, spread.slot, at & ((1 << tiling_.share_log2) - 1)),
                warps.parts(spread.slot, at).template total<kRows>());
    });
    const int bytes = round_up(rows, kRows) * vectors_.count * int{sizeof(Value)};
    team.receive(phase, vectors_.turn, bytes << tiling_.peers_log2);
  }

  // The runs that are this thread's. The first goes to `to`, which moves by `pitch` a row.
  template <class Target>
  LOWRANK_DEVICE OwnRuns<Value, kRows, Target> runs(const Spread& spread, Target* to,
                                                    int64_t pitch) const {
    const int first = spread.first * kRows;
    return {last_.parts(spread.slot, first), to, pitch, first, spread.step * kRows,
            spread.active ? rows - first : 0};
  }

 private:
  static LOWRANK_DEVICE int peer_of(const Tiling& tiling, const Task& task) {
    return task.split & ((1 << tiling.peers_log2) - 1);
  }

  const Tiling& tiling_;
  const Task& task_;
  const Vectors& vectors_;
  const TileSums<Value> last_;
};

}  // namespace lowrank
