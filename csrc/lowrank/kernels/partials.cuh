// How B X gets from the down phase to the up phase: through scratch memory, or in a standalone plan
// through the shared memory of every block of the cluster.
#pragma once

#include "lowrank/kernels/fill.cuh"
#include "lowrank/kernels/team.cuh"

namespace lowrank {

// The partial sums of one vector. Those of a word are summed by `sharers` neighbouring lanes, so
// the order is [vector][split / sharers][word][split % sharers].
template <class Value>
class Partials {
 public:
  static constexpr int kValues = kPerWord<Value>;

  LOWRANK_DEVICE Partials(const Args& args, int64_t first_vector, const Spread& spread)
      : sharers_log2_(args.gather_log2),
        layers_(1 << (args.partials_log2 - args.gather_log2)),
        layer_(args.rank_pitch << args.gather_log2),
        data_(args.standalone()
                  ? shared_at<Value>(args.partials_offset) + spread.slot * layers_ * layer_
                  : static_cast<Value*>(args.scratch) +
                        (first_vector + spread.vector) * layers_ * layer_) {}

  LOWRANK_DEVICE Value* at(int split, int row) const {
    const int sharer = split & ((1 << sharers_log2_) - 1);
    const auto word = static_cast<unsigned>(row) / kValues;
    return data_ + (split >> sharers_log2_) * layer_ +
           ((word << sharers_log2_) + sharer) * kValues + static_cast<unsigned>(row) % kValues;
  }

  // Calls wait(), and sums `rank` rows from `start` on into shared memory. A thread has
  // kWords x kLayers loads in flight. finish(value) is the last that happens to each sum.
  template <int kWords, int kLayers, bool kShifted, class Wait, class Finish>
  LOWRANK_DEVICE void gather(Value* to, int start, int rank, const Spread& spread, Wait wait,
                             Finish finish) const {
    const Value* from = data_ + (start << sharers_log2_);
    const int items = ceil_div(rank, kValues) << sharers_log2_;
    const int end = spread.active ? items : 0;
    int base = 0;
    wait();
#pragma unroll 1
    do {
      const int first = base + spread.first;
      uint4 loaded[kWords][kLayers] = {};
#pragma unroll
      for (int i = 0; i < kWords * kLayers; ++i) {
        const int item = first + i / kLayers * spread.step;
        if (item < end && i % kLayers < layers_) {
          loaded[i / kLayers][i % kLayers] =
              ptx::load_fresh(from + i % kLayers * layer_ + item * kValues);
        }
      }
      Value sum[kWords][kValues];
#pragma unroll
      for (int i = 0; i < kWords * kLayers; ++i) {
        Value values[kValues];
        unpack<Value>(loaded[i / kLayers][i % kLayers], values);
#pragma unroll
        for (int e = 0; e < kValues; ++e) {
          sum[i / kLayers][e] = i % kLayers == 0 ? values[e] : sum[i / kLayers][e] + values[e];
        }
      }
#pragma unroll 1
      for (int bit = 1; LOWRANK_RARELY(bit >> sharers_log2_ == 0); bit *= 2) {
#pragma unroll
        for (int i = 0; i < kWords * kValues; ++i) {
          Value& value = sum[i / kValues][i % kValues];
          value += __shfl_xor_sync(kWholeWarp, value, bit);
        }
      }
#pragma unroll
      for (int i = 0; i < kWords; ++i) {
        const int item = first + i * spread.step;
        const int at = (item >> sharers_log2_) * kValues;
        const bool mine = item < end && (item & ((1 << sharers_log2_) - 1)) == 0;
#pragma unroll
        for (int e = 0; e < kValues; ++e) {
          sum[i][e] = finish(sum[i][e]);
          if (kShifted && mine && at + e < rank) to[at + e] = sum[i][e];
        }
        if (!kShifted && mine) *reinterpret_cast<uint4*>(to + at) = pack(sum[i]);
      }
      base += kWords * spread.step;
    } while (LOWRANK_RARELY(base < items));
  }

 private:
  int sharers_log2_;
  int layers_;
  int layer_;
  Value* data_;
};

// Hands on the first `count` values, for rows `step` apart. In a standalone plan they go to the
// block of that rank.
template <class Value, int kRows>
LOWRANK_DEVICE void put_partials(const Args& args, const Team& team,
                                 const Partials<Value>& partials, int rank, int split, int row,
                                 int step, int count, const Run<Value, kRows>& run) {
  const auto put = [&]<class Piece>(Value* to, const Piece& piece) {
    if (args.standalone()) return team.send(kUp, rank, to, piece);
    *reinterpret_cast<Piece*>(to) = piece;
  };
  if (kRows == 1 || (kRows == kPerWord<Value> && step == 1 && count >= kRows)) {
    put(partials.at(split, row), run);
  } else if constexpr (kRows > 1) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (i < count) put(partials.at(split, row + i * step), run.values[i]);
    }
  }
}

// Waits for what the down teams of a standalone plan send.
template <class Value>
LOWRANK_DEVICE void receive_partials(const Args& args, const Team& team, const Vectors& vectors,
                                     int rank) {
  team.receive(kUp, vectors.turn, rank * vectors.count * int{sizeof(Value)} << args.partials_log2);
}

// Waits for B X, and brings the task's part of it to shared memory.
template <class Walks, bool kShifted, class Value>
LOWRANK_DEVICE void fill_partials(const Args& args, const Team& team, int64_t first_vector,
                                  const Vectors& vectors, const Task& task, int shift,
                                  const SharedVectors<Value>& x) {
  const Spread spread = spread_over<Walks::kVectors>(vectors, false);
  const Partials<Value> partials(args, first_vector, spread);
  Value* to = x[spread.slot];
  if constexpr (kShifted) pad_with_zeros<typename Walks::Element>(to, shift, task.depth, spread);
  const auto wait = [&] {
    if (args.standalone()) return receive_partials<Value>(args, team, vectors, task.depth);
    team.await_down(vectors.turn);
  };
  const auto finish = [](Value value) {
    if constexpr (Walks::kRoundsToTf32) return ptx::round_to_tf32(value);
    return value;
  };
  if (!kShifted && args.partials_offset == args.phase[kUp].tiling.vectors_offset) {
    receive_partials<Value>(args, team, vectors, task.depth);
  } else if (!kShifted && args.partials_log2 == 0) {
    team.await_down(vectors.turn);
    start_word_copies(to, partials.at(0, task.start), task.depth, spread);
    ptx::await_copies<0>();
  } else {
    constexpr GatherShape kHeld = gather_shape(Walks::kVectors == 1);
    partials.template gather<kHeld.words, kHeld.layers, kShifted>(to + shift, task.start,
                                                                  task.depth, spread, wait, finish);
  }
}

}  // namespace lowrank
