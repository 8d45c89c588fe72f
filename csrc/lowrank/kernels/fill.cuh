// How the vectors reach shared memory: X in the down phase, and B X in the up phase. They are put
// `shift` elements in, which is how far the factor's rows start into their first word, and zeros
// fill the first and last words.
#pragma once

#include "lowrank/kernels/handoff.cuh"
#include "lowrank/kernels/task.cuh"

namespace lowrank {

template <class T>
LOWRANK_DEVICE void start_word_copies(T* to, const T* from, int count, const Spread& spread) {
  constexpr int kUnroll = 4;
  const int step = spread.step * kPerWord<T>;
  int at = spread.active ? spread.first * kPerWord<T> : count;
#pragma unroll 1
  do {
#pragma unroll
    for (int i = 0; i < kUnroll; ++i, at += step) {
      if (at < count) ptx::copy_word(to + at, from + at);
    }
  } while (LOWRANK_RARELY(at < count));
  ptx::commit_copies();
}

// X, in two steps, so that the factor's loads are issued while the first of these are in flight.
template <class T, int kVectors, bool kRagged>
class InputFill {
 public:
  LOWRANK_DEVICE InputFill(const End& x, int64_t offset, const Task& task, const Vectors& vectors,
                           int shift, const SharedVectors<T>& shared)
      : spread_(spread_over<kVectors>(vectors, kRagged && x.vectors_adjacent)),
        to_(shared[spread_.slot]),
        type_(x.type),
        depth_(task.depth),
        shift_(shift) {
    offset += spread_.vector * x.vector_stride;
    if constexpr (kRagged) {
      const int size = sizeof(T) == 4 ? size_of(x.type) : sizeof(T);
      end_ = spread_.active ? round_up(shift + max(task.depth, 0), kPerWord<T>) : 0;
      next_ = static_cast<const char*>(x.data) +
              (offset + (task.start + spread_.first - shift) * x.row_stride) * size;
      step_bytes_ = spread_.step * x.row_stride * size;
      load(spread_.first);
    } else {
      start_word_copies(to_, static_cast<const T*>(x.data) + offset + task.start, depth_, spread_);
    }
  }

  LOWRANK_DEVICE void finish() {
    if constexpr (kRagged) {
#pragma unroll 1
      for (int at = spread_.first;; load(at)) {
        store(at);
        at += kLoads * spread_.step;
        if (at >= end_) break;
      }
    } else {
      ptx::await_copies<0>();
    }
  }

 private:
  static constexpr int kLoads = (kVectors == 1 ? 16 : 32) / (sizeof(T) == 8 ? 2 : 1);
  static constexpr int kRun = 4;  // Loads that are skipped together, by a branch.
  using Bits = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;
  template <class Element>
  using BitsOf = std::conditional_t<sizeof(Element) == 2, uint16_t, Bits>;

  LOWRANK_DEVICE void load(int at) {
    const auto load_as = [&]<class Raw>(Raw) {
#pragma unroll
      for (int i = 0; i < kLoads; ++i, at += spread_.step, next_ += step_bytes_) {
        if (i % kRun == 0 && at >= end_) break;
        const bool inside = at >= shift_ && at - shift_ < depth_;
        held_[i] = inside ? *reinterpret_cast<const Raw*>(next_) : 0;
      }
    };
    if (sizeof(T) == 4 && type_ != DType::kFloat32) return load_as(uint16_t{});
    load_as(BitsOf<T>{});
  }

  LOWRANK_DEVICE void store(int at) {
    with_operand_type<T>(type_, [&]<class Element>(Element) {
#pragma unroll
      for (int i = 0; i < kLoads; ++i, at += spread_.step) {
        if (i % kRun == 0 && at >= end_) break;
        Bits bits = held_[i];
        if constexpr (sizeof(Element) < sizeof(T)) bits = __float_as_uint(widen_pair<Element>(bits).x);
        if (at < end_) reinterpret_cast<BitsOf<T>*>(to_)[at] = static_cast<BitsOf<T>>(bits);
      }
    });
  }

  Spread spread_;
  T* to_;
  DType type_;
  int depth_;
  int shift_;
  int end_ = 0;
  const char* next_ = nullptr;
  int64_t step_bytes_ = 0;
  Bits held_[kLoads];
};

// The splits' partial sums of B X in scratch memory. The splits of a word are summed by `sharers`
// neighbouring lanes, so the order is [vector][split / sharers][word][split % sharers].
template <class Value>
class Partials {
 public:
  static constexpr int kValues = kPerWord<Value>;

  LOWRANK_DEVICE Partials(const Args& args, int64_t vector)
      : sharers_log2_(args.gather_log2),
        layers_(1 << (args.phase[kDown].tiling.splits_log2 - args.gather_log2)),
        layer_(args.rank_pitch << args.gather_log2),
        data_(static_cast<Value*>(args.scratch) + vector * layers_ * layer_) {}

  LOWRANK_DEVICE Value* at(int split, int row) const {
    const int sharer = split & ((1 << sharers_log2_) - 1);
    const auto word = static_cast<unsigned>(row) / kValues;
    return data_ + (split >> sharers_log2_) * layer_ + ((word << sharers_log2_) + sharer) * kValues +
           static_cast<unsigned>(row) % kValues;
  }

  // Waits for the down phase, and sums the splits into shared memory. A thread has
  // kWords x kLayers loads in flight. finish(value) is the last that happens to each sum.
  template <int kWords, int kLayers, bool kShifted, class Finish>
  LOWRANK_DEVICE void gather(Value* to, int rank, const Spread& spread, Handoff& handoff,
                             Finish finish) const {
    const int items = ceil_div(rank, kValues) << sharers_log2_;
    const int end = spread.active ? items : 0;
    int base = 0;
    handoff.wait();
#pragma unroll 1
    do {
      const int first = base + spread.first;
      Value sum[kWords][kValues] = {};
      int layer = 0;
#pragma unroll 1
      do {
        uint4 loaded[kWords][kLayers] = {};
#pragma unroll
        for (int i = 0; i < kWords * kLayers; ++i) {
          const int item = first + i / kLayers * spread.step;
          if (item < end && layer + i % kLayers < layers_) {
            loaded[i / kLayers][i % kLayers] =
                ptx::load_fresh(data_ + (layer + i % kLayers) * layer_ + item * kValues);
          }
        }
#pragma unroll
        for (int i = 0; i < kWords * kLayers; ++i) {
          Value values[kValues];
          unpack<Value>(loaded[i / kLayers][i % kLayers], values);
#pragma unroll
          for (int e = 0; e < kValues; ++e) sum[i / kLayers][e] += values[e];
        }
        layer += kLayers;
      } while (LOWRANK_RARELY(layer < layers_));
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

// The zeros before and after `count` elements at `shift`, where a factor's word has kPerWord<T>.
template <class T>
LOWRANK_DEVICE void pad_with_zeros(Sum<T>* to, int shift, int count, const Spread& spread) {
  if (!spread.active || spread.first >= kPerWord<T>) return;
  if (spread.first < shift) to[spread.first] = 0;
  to[shift + count + spread.first] = 0;
}

}  // namespace lowrank
