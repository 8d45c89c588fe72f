// How the vectors reach shared memory: X in the down phase, and B X in the up phase. They are put
// `shift` elements in, which is how far the factor's rows start into their first word, and zeros
// fill the first and last words.
#pragma once

#include <cstring>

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

// The zeros before and after `count` elements at `shift`, for a factor of T.
template <class T, class Weight>
LOWRANK_DEVICE void pad_with_zeros(Weight* to, int shift, int count, const Spread& spread) {
  if (!spread.active || spread.first >= kPerWord<T>) return;
  if (spread.first < shift) to[spread.first] = Weight{};
  to[shift + count + spread.first] = Weight{};
}

// A fill of X has two steps, so that the factor's loads are issued while its own are in flight.
// This one is for vectors that are whole words of the factor's type, and need no shift.
template <class T, int kVectors>
class WordFill {
 public:
  LOWRANK_DEVICE WordFill(const End& x, int64_t offset, const Task& task, const Vectors& vectors,
                          int /*shift*/, const SharedVectors<T>& shared) {
    const Spread spread = spread_over<kVectors>(vectors, false);
    const T* from = static_cast<const T*>(x.data) + offset + spread.vector * x.vector_stride;
    start_word_copies(shared[spread.slot], from + task.start, task.depth, spread);
  }

  LOWRANK_DEVICE void finish() const { ptx::await_copies<0>(); }
};

// Any other X. A run of memory is loaded by aligned words, and each element is stored on its own.
// The run is one vector, or all of them interleaved, as the columns of an (m, b) matrix are.
template <class T, int kVectors>
class ScatterFill {
 public:
  LOWRANK_DEVICE ScatterFill(const End& x, int64_t offset, const Task& task, const Vectors& vectors,
                             int shift, const SharedVectors<T>& shared)
      : x_(x),
        spread_(spread_over<kVectors>(vectors, false)),
        pitch_(shared.pitch),
        slots_(vectors.count) {
    const int size = sizeof(T) == 4 ? size_of(x.type) : sizeof(T);
    const int depth = max(task.depth, 0);
    pad_with_zeros<T>(shared[spread_.slot], shift, depth, spread_);
    count_ = spread_.active ? depth : 0;
    interleaved_ = kVectors > 1 && x.interleaved && !vectors.listed;
    if (interleaved_) {
      const int width = static_cast<int>(x.row_stride);
      const int step = static_cast<int>(__umulhi(kThreads, x.reciprocal)) * width;
      spread_ = {0, vectors.first, thread_id(), step, thread_id() < step};
      count_ = spread_.active ? (depth - 1) * width + vectors.count : 0;
    }
    to_ = shared[spread_.slot] + shift;
    from_ = static_cast<const char*>(x.data) +
            (offset + spread_.vector * x.vector_stride + task.start * x.row_stride) * size;
    const bool by_words = (interleaved_ || x.row_stride == 1) && depth > 0 && count_ > 0;
    words_ = by_words ? ceil_div(lead_of(from_) + count_ * size, kWordBytes) : 0;
    load(spread_.first);
  }

  LOWRANK_DEVICE void finish() {
    with_operand_type<T>(x_.type, [&]<class Element>(Element) {
      if (LOWRANK_RARELY(!interleaved_ && x_.row_stride != 1)) return copy_strided<Element>();
      scatter<Element>();
    });
  }

 private:
  static constexpr int kLoads = kVectors == 1 ? 4 : 6;
  static constexpr int kNowhere = INT32_MIN;

  LOWRANK_DEVICE void load(int word) {
    const char* first = from_ - lead_of(from_);
#pragma unroll
    for (int i = 0; i < kLoads; ++i, word += spread_.step) {
      if (word < words_) held_[i] = ptx::load_shared_by_many(first + word * kWordBytes);
    }
  }

  // A thread's words are a whole number of rows apart, so each element's place within its word
  // decides its vector once and for all.
  template <class Element>
  LOWRANK_DEVICE void scatter() {
    constexpr int kCount = kPerWord<Element>;
    int first = spread_.first * kCount - lead_of(from_) / int{sizeof(Element)};
    int place[kCount];  // In bytes from to_, or kNowhere.
    int advance = spread_.step * kCount;
#pragma unroll
    for (int e = 0; e < kCount; ++e) place[e] = (first + e) * int{sizeof(T)};
    if (interleaved_) {
      const int width = static_cast<int>(x_.row_stride);
      advance = static_cast<int>(__umulhi(advance, x_.reciprocal));
#pragma unroll
      for (int e = 0; e < kCount; ++e) {
        const int at =
            static_cast<int>(__umulhi(first + e + kCount * width, x_.reciprocal)) - kCount;
        const int slot = first + e - at * width;
        place[e] = slot < slots_ ? slot * pitch_ + at * int{sizeof(T)} : kNowhere;
      }
    }
    char* to = reinterpret_cast<char*>(to_);
#pragma unroll 1
    for (int word = spread_.first;; load(word)) {
#pragma unroll
      for (int i = 0; i < kLoads;
           ++i, word += spread_.step, first += spread_.step * kCount, to += advance * sizeof(T)) {
        if (word >= words_) return;
        Element values[kCount];
        memcpy(static_cast<void*>(values), &held_[i], sizeof values);
#pragma unroll
        for (int e = 0; e < kCount; ++e) {
          const bool inside = static_cast<unsigned>(first + e) < static_cast<unsigned>(count_);
          if (inside && (kVectors == 1 || place[e] != kNowhere)) {
            *reinterpret_cast<T*>(to + place[e]) = static_cast<T>(values[e]);
          }
        }
      }
    }
  }

  template <class Element>
  LOWRANK_DEVICE void copy_strided() const {
#pragma unroll 4
    for (int at = spread_.first; at < count_; at += spread_.step) {
      to_[at] = static_cast<T>(reinterpret_cast<const Element*>(from_)[at * x_.row_stride]);
    }
  }

  const End& x_;
  Spread spread_;
  int pitch_;
  int slots_;
  bool interleaved_;
  T* to_;
  const char* from_;
  int count_;  // Elements in the run.
  int words_;
  uint4 held_[kLoads];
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
    return data_ + (split >> sharers_log2_) * layer_ +
           ((word << sharers_log2_) + sharer) * kValues + static_cast<unsigned>(row) % kValues;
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
      uint4 loaded[kWords][kLayers] = {};
#pragma unroll
      for (int i = 0; i < kWords * kLayers; ++i) {
        const int item = first + i / kLayers * spread.step;
        if (item < end && i % kLayers < layers_) {
          loaded[i / kLayers][i % kLayers] =
              ptx::load_fresh(data_ + i % kLayers * layer_ + item * kValues);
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

}  // namespace lowrank
