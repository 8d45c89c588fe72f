// How B X gets from the down phase to the up phase: through scratch memory, or in a standalone plan
// through the shared memory of every block of the cluster.
#pragma once

#include "lowrank/kernels/fill.cuh"
#include "lowrank/kernels/reduce.cuh"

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
        data_(args.standalone
                  ? shared_at<Value>(args.partials_offset) + spread.slot * layers_ * layer_
                  : static_cast<Value*>(args.scratch) +
                        (first_vector + spread.vector) * layers_ * layer_) {}

  LOWRANK_DEVICE Value* at(int split, int row) const {
    const int sharer = split & ((1 << sharers_log2_) - 1);
    const auto word = static_cast<unsigned>(row) / kValues;
    return data_ + (split >> sharers_log2_) * layer_ +
           ((word << sharers_log2_) + sharer) * kValues + static_cast<unsigned>(row) % kValues;
  }

  // The words of all the splits of `rank` rows from `start` on, in the first layer.
  LOWRANK_DEVICE WordShare share(Value* to, int start, int rank, const Spread& spread) const {
    return {to, data_ + (start << sharers_log2_), items_of(rank), spread};
  }

  // Sums such a share into shared memory. A thread has kWords x kLayers loads in flight.
  // finish(value) is the last that happens to each sum.
  template <int kWords, int kLayers, bool kShifted, class Finish>
  LOWRANK_DEVICE void gather(Value* to, WordShare share, int rank, const Spread& spread,
                             Finish finish) const {
    const int items = items_of(rank);
    const int end = spread.active ? items : 0;
    int base = 0;
#pragma unroll 1
    do {
      const int first = base + spread.first;
      uint4 loaded[kWords][kLayers] = {};
#pragma unroll
      for (int i = 0; i < kWords; ++i, share.advance()) {
        const char* address = share.from;
#pragma unroll
        for (int j = 0; j < kLayers; ++j, address += layer_ * unsigned{sizeof(Value)}) {
          if (share.left > 0 && (j == 0 || j < layers_)) loaded[i][j] = ptx::load_fresh(address);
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
  LOWRANK_DEVICE int items_of(int rank) const {
    return static_cast<int>(ceil_div<unsigned>(rank, kValues)) << sharers_log2_;
  }

  int sharers_log2_;
  int layers_;
  int layer_;
  Value* data_;
};

// Hands on the current run of `runs`, whose rows are `step` apart from `row` on. In a standalone
// plan it goes to the block of that rank.
template <class Value, int kRows>
LOWRANK_DEVICE void put_partials(const Args& args, const Team& team,
                                 const Partials<Value>& partials,
                                 const OwnRuns<Value, kRows, Value>& runs, int rank, int split,
                                 int row, int step, const Run<Value, kRows>& run) {
  const auto put = [&]<class Piece>(Value* to, const Piece& piece) {
    if (args.standalone) return team.send(kUp, rank, to, piece);
    *reinterpret_cast<Piece*>(to) = piece;
  };
  if (kRows == 1 || (kRows == kPerWord<Value> && step == 1 && runs.left >= kRows)) {
    put(runs.to, run);
  } else if constexpr (kRows > 1) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (i < runs.left) put(partials.at(split, row + i * step), run.values[i]);
    }
  }
}

// Waits for what the down teams of a standalone plan send.
template <class Value>
LOWRANK_DEVICE void receive_partials(const Args& args, const Team& team, const Vectors& vectors,
                                     int rank) {
  team.receive(kUp, vectors.turn, rank * vectors.count * int{sizeof(Value)} << args.partials_log2);
}

// Brings a task's part of B X to shared memory.
template <class Walks, bool kShifted, class Value = Sum<typename Walks::Element>>
class PartialsFill {
 public:
  LOWRANK_DEVICE PartialsFill(const Args& args, int64_t first_vector, const Vectors& vectors,
                              const Task& task, int shift, const SharedVectors<Value>& x)
      : spread_(spread_over<Walks::kVectors>(vectors, false)),
        partials_(args, first_vector, spread_),
        to_(x[spread_.slot] + shift),
        rank_(task.depth),
        share_(partials_.share(to_, task.start, rank_, spread_)) {
    if constexpr (kShifted) {
      pad_with_zeros<typename Walks::Element>(x[spread_.slot], shift, rank_, spread_);
    }
  }

  LOWRANK_DEVICE void pin() {
    if constexpr (!kShifted) ptx::pin_shared(share_.to);
    ptx::pin(share_.from);
    ptx::pin(share_.left);
  }

  // Waits for the down phase first.
  LOWRANK_DEVICE void finish(const Args& args, const Team& team, const Vectors& vectors) {
    const bool as_it_is = !kShifted && args.partials_log2 == 0;
    if (args.standalone) {
      receive_partials<Value>(args, team, vectors, rank_);
      if (as_it_is) return;
    } else {
      team.await_down(vectors.turn);
      if (as_it_is) {
        share_.start_copies();
        return ptx::await_copies<0>();
      }
    }
    constexpr GatherShape kHeld = gather_shape(Walks::kVectors == 1);
    partials_.template gather<kHeld.words, kHeld.layers, kShifted>(
        to_, share_, rank_, spread_, [](Value value) {
          if constexpr (Walks::kRoundsToTf32) return ptx::round_to_tf32(value);
          return value;
        });
  }

 private:
  Spread spread_;
  Partials<Value> partials_;
  Value* to_;
  int rank_;
  WordShare share_;
};

}  // namespace lowrank
