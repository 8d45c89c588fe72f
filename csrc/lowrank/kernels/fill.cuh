// How the vectors reach shared memory. They are put `shift` elements in, which is how far the
// factor's rows start into their first word, and zeros fill the first and last words.
#pragma once

#include <cstring>

#include "lowrank/kernels/task.cuh"

namespace lowrank {

// A thread's share of bringing a run of words to shared memory: every `step`-th from here on.
struct WordShare {
  char* to;
  const char* from;
  int left;
  int step;

  LOWRANK_DEVICE WordShare(void* shared, const void* source, int words, const Spread& spread)
      : to(static_cast<char*>(shared) + spread.first * kWordBytes),
        from(ptx::opaque(static_cast<const char*>(source) +
                         static_cast<unsigned>(spread.first * kWordBytes))),
        left(spread.active ? words - spread.first : 0),
        step(spread.step) {}

  LOWRANK_DEVICE void advance() {
    to += step * kWordBytes;
    from += step * unsigned{kWordBytes};
    left -= step;
  }

  LOWRANK_DEVICE void start_copies() {
    constexpr int kUnroll = 4;
#pragma unroll 1
    do {
#pragma unroll
      for (int i = 0; i < kUnroll; ++i, advance()) {
        if (left > 0) ptx::copy_word(to, from);
      }
    } while (LOWRANK_RARELY(left > 0));
    ptx::commit_copies();
  }
};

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
    const T* from = static_cast<const T*>(x.data) + offset + times(spread.vector, x.vector_stride);
    const int words = static_cast<unsigned>(task.depth) / kPerWord<T>;
    WordShare(shared[spread.slot], from + task.start, words, spread).start_copies();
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
    const int size = operand_size<T>(x.type);
    pad_with_zeros<T>(shared[spread_.slot], shift, task.depth, spread_);
    count_ = spread_.active ? task.depth : 0;
    interleaved_ = kVectors > 1 && x.interleaved;
    if (interleaved_) {
      const int width = static_cast<int>(x.row_stride);
      const int step = static_cast<int>(__umulhi(kThreads, x.reciprocal)) * width;
      spread_ = {0, vectors.first, thread_id(), step, thread_id() < step};
      count_ = spread_.active ? (task.depth - 1) * width + vectors.count : 0;
    }
    to_ = shared[spread_.slot] + shift;
    from_ =
        static_cast<const char*>(x.data) +
        (offset + times(spread_.vector, x.vector_stride) + times(task.start, x.row_stride)) * size;
    const bool by_words = (interleaved_ || x.row_stride == 1) && task.depth > 0 && count_ > 0;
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
    constexpr int kAtOnce = 8;
    const int64_t step = times(spread_.step, x_.row_stride);
    const Element* from =
        reinterpret_cast<const Element*>(from_) + times(spread_.first, x_.row_stride);
#pragma unroll 1
    for (int at = spread_.first; at < count_; at += kAtOnce * spread_.step) {
      Element values[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i, from += step) {
        if (at + i * spread_.step < count_) values[i] = *from;
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (at + i * spread_.step < count_) to_[at + i * spread_.step] = static_cast<T>(values[i]);
      }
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

}  // namespace lowrank
