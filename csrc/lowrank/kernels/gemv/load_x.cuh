// How the vectors reach shared memory. They are put `shift` elements in, which is how far the
// factor's rows start into their first chunk, and zeros fill the first and last chunks.
#pragma once

#include <cstring>

#include "lowrank/kernels/gemv/tile.cuh"

namespace lowrank::gemv {

// A thread's share of bringing a run of chunks to shared memory: every `step`-th from here on.
struct ChunkCopy {
  char* to;
  const char* from;
  int left;
  int step;

  LOWRANK_DEVICE ChunkCopy(void* shared, const void* source, int chunks, const ThreadMap& map)
      : to(static_cast<char*>(shared) + map.first * kChunkBytes),
        from(ptx::opaque(static_cast<const char*>(source) +
                         static_cast<unsigned>(map.first * kChunkBytes))),
        left(map.active ? chunks - map.first : 0),
        step(map.step) {}

  LOWRANK_DEVICE void advance() {
    to += step * kChunkBytes;
    from += step * unsigned{kChunkBytes};
    left -= step;
  }

  LOWRANK_DEVICE void start_copies() {
    constexpr int kUnroll = 4;
#pragma unroll 1
    do {
#pragma unroll
      for (int i = 0; i < kUnroll; ++i, advance()) {
        if (left > 0) ptx::cp_async(to, from);
      }
    } while (LOWRANK_RARELY(left > 0));
    ptx::cp_async_commit();
  }
};

// The zeros before and after `count` elements at `shift`, for a factor of T.
template <class T, class X>
LOWRANK_DEVICE void pad_with_zeros(X* to, int shift, int count, const ThreadMap& map) {
  if (!map.active || map.first >= kPerChunk<T>) return;
  if (map.first < shift) to[map.first] = X{};
  to[shift + count + map.first] = X{};
}

// A load of X has two steps, so that the factor's loads are issued while its own are in flight.
// This one is for vectors that are whole chunks of the factor's type, and need no shift.
template <class T, int kVectors>
class AlignedXLoader {
 public:
  LOWRANK_DEVICE AlignedXLoader(const VectorsView& x, int64_t offset, const Tile& tile,
                                const Vectors& vectors, int /*shift*/,
                                const SharedVectors<T>& shared) {
    const ThreadMap map = map_threads<kVectors>(vectors, false);
    const T* from = static_cast<const T*>(x.data) + offset + times(map.vector, x.vector_stride);
    const int chunks = static_cast<unsigned>(tile.cols) / kPerChunk<T>;
    ChunkCopy(shared[map.slot], from + tile.start, chunks, map).start_copies();
  }

  LOWRANK_DEVICE void finish() const { ptx::cp_async_wait<0>(); }
};

// Any other X. A run of memory is loaded by aligned chunks, and each element is stored on its own.
// The run is one vector, or all of them interleaved, as the columns of an (m, b) matrix are.
template <class T, int kVectors>
class UnalignedXLoader {
 public:
  LOWRANK_DEVICE UnalignedXLoader(const VectorsView& x, int64_t offset, const Tile& tile,
                                  const Vectors& vectors, int shift, const SharedVectors<T>& shared)
      : x_(x),
        map_(map_threads<kVectors>(vectors, false)),
        pitch_(shared.pitch),
        slots_(vectors.count) {
    const int size = operand_size<T>(x.type);
    pad_with_zeros<T>(shared[map_.slot], shift, tile.cols, map_);
    count_ = map_.active ? tile.cols : 0;
    interleaved_ = kVectors > 1 && x.interleaved;
    if (interleaved_) {
      const int width = static_cast<int>(x.row_stride);
      const int step = static_cast<int>(__umulhi(kThreads, x.reciprocal)) * width;
      map_ = {0, vectors.first, thread_id(), step, thread_id() < step};
      count_ = map_.active ? (tile.cols - 1) * width + vectors.count : 0;
    }
    to_ = shared[map_.slot] + shift;
    from_ = static_cast<const char*>(x.data) +
            (offset + times(map_.vector, x.vector_stride) + times(tile.start, x.row_stride)) * size;
    const bool by_chunks = (interleaved_ || x.row_stride == 1) && tile.cols > 0 && count_ > 0;
    chunks_ = by_chunks ? ceil_div(misalignment(from_) + count_ * size, kChunkBytes) : 0;
    load(map_.first);
  }

  LOWRANK_DEVICE void finish() {
    with_operand_type<T>(x_.type, [&]<class Element>(Element) {
      if (LOWRANK_RARELY(!interleaved_ && x_.row_stride != 1)) return copy_strided<Element>();
      scatter<Element>();
    });
  }

 private:
  static constexpr int kLoads = kVectors == 1 ? 4 : 5;
  static constexpr int kNowhere = INT32_MIN;

  LOWRANK_DEVICE void load(int chunk) {
    const char* first = from_ - misalignment(from_);
#pragma unroll
    for (int i = 0; i < kLoads; ++i, chunk += map_.step) {
      if (chunk < chunks_) held_[i] = ptx::ld_cached(first + chunk * kChunkBytes);
    }
  }

  // A thread's chunks are a whole number of rows apart, so each element's place within its chunk
  // decides its vector once and for all.
  template <class Element>
  LOWRANK_DEVICE void scatter() {
    constexpr int kCount = kPerChunk<Element>;
    int first = map_.first * kCount - misalignment(from_) / int{sizeof(Element)};
    int place[kCount];  // In bytes from to_, or kNowhere.
    int advance = map_.step * kCount;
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
    for (int chunk = map_.first;; load(chunk)) {
#pragma unroll
      for (int i = 0; i < kLoads;
           ++i, chunk += map_.step, first += map_.step * kCount, to += advance * sizeof(T)) {
        if (chunk >= chunks_) return;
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
    const int64_t step = times(map_.step, x_.row_stride);
    const Element* from =
        reinterpret_cast<const Element*>(from_) + times(map_.first, x_.row_stride);
#pragma unroll 1
    for (int at = map_.first; at < count_; at += kAtOnce * map_.step) {
      Element values[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i, from += step) {
        if (at + i * map_.step < count_) values[i] = *from;
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (at + i * map_.step < count_) to_[at + i * map_.step] = static_cast<T>(values[i]);
      }
    }
  }

  const VectorsView& x_;
  ThreadMap map_;
  int pitch_;
  int slots_;
  bool interleaved_;
  T* to_;
  const char* from_;
  int count_;  // Elements in the run.
  int chunks_;
  uint4 held_[kLoads];
};

}  // namespace lowrank::gemv
