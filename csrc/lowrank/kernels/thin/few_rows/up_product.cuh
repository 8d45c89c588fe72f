// Y = A T for an A in shared memory. A warp holds the T of a band of vectors in registers, and
// takes strips of 32 rows, in an order that leaves a lane 8 neighbouring results.
#pragma once

#include "lowrank/kernels/thin/strips.cuh"

namespace lowrank::few_rows {

// Rows of A in shared memory, with zeros past the rank. Half of a warp reads rows 0, 1, 8 and 9 of
// some sixteen together, or for float32 a quarter of it two neighbours.
template <class F, int kRanks>
struct StagedA {
  static constexpr int kRowBytes = kRanks * sizeof(F);

  static LOWRANK_DEVICE int offset(int row, int rank) {
    const int by_neighbour = kRowBytes >= kCacheLineBytes ? (row & 1) * 64 : 0;
    const int by_octet = sizeof(F) == 4 ? 0 : (row & 8) * (kRowBytes == 32 ? 8 : 4);
    return (row * kRowBytes + rank * int{sizeof(F)}) ^ (by_neighbour | by_octet);
  }

  // Where a lane begins to read the first strip.
  static LOWRANK_DEVICE int lane_offset(unsigned lane) {
    return offset(lane / 8 * 8 + lane / 4 % 2, lane % 4 * kLaneRanks);
  }

  template <int kThreads>
  static LOWRANK_DEVICE void copy(char* shared, const FoundFactor& a, int top, int rows) {
    constexpr int kChunks = kRowBytes / kChunkBytes;
    constexpr int kRowStep = kThreads / kChunks;
    static_assert(kRowStep % (sizeof(F) == 4 ? 2 : 16) == 0, "a thread's rows have one swizzle");
    constexpr int kAtOnce = 4;
    const unsigned thread = fresh_thread_id();
    const int rank = thread % kChunks * kPerChunk<F>;
    const int bytes = max(0, min(a.rank - rank, int{kPerChunk<F>})) * int{sizeof(F)};
    const int row = thread / kChunks;
    const int64_t step = kRowStep * a.row_bytes;
    const char* from = a.data + times(top + row, a.row_bytes) + (bytes > 0 ? rank * sizeof(F) : 0);
    char* to = shared + offset(row, rank);
#pragma unroll 1
    for (int left = rows - row; left > 0; left -= kAtOnce * kRowStep) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i, from += step, to += kRowStep * kRowBytes) {
        if (i * kRowStep >= left) continue;
        ptx::cp_async_cg(to, from, bytes);
      }
    }
  }
};

template <class F, class Y, int kRanks>
class UpProduct {
 public:
  // t_of(octet) is the T of the lane's vector of that octet, from the lane's first rank on.
  LOWRANK_DEVICE explicit UpProduct(auto t_of) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint4* from = t_of(i);
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const uint4 limbs = from[step * kStepRanks / kLaneRanks];
        t_[step][i].high = limbs.x, t_[step][i].low = limbs.y;
        t_[step][2 + i].high = limbs.z, t_[step][2 + i].low = limbs.w;
      }
    }
  }

  // `strip` is where the rows of A begin, and `lane` what StagedA gives as the lane's offset.
  LOWRANK_DEVICE void multiply(const char* strip, int lane, float (&results)[2][kLaneCols]) const {
    float sums[kLaneCols / 2][4] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (kRanks == kMaxSmallRank && step % 2 == 0) ptx::hold_back_reads();
#pragma unroll
      for (int pair = 0; pair < kLaneCols / 2; ++pair) {
        // These bits of the lane's offset are zero before the swizzle.
        const int further =
            2 * pair * StagedA<F, kRanks>::kRowBytes + step * kStepRanks * int{sizeof(F)};
        const int within = further % kCacheLineBytes;
        UpOperand<F, Y>::of(read_ranks(strip + (lane ^ within) + (further - within)))
            .multiply(t_[step], sums[pair]);
      }
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) results[i / 8][i % 8] = sums[i % 8 / 2][i / 8 * 2 + i % 2];
  }

 private:
  static constexpr int kSteps = kRanks / kStepRanks;

  static LOWRANK_DEVICE uint4 read_ranks(const char* from) {
    if constexpr (sizeof(F) == 4) return *reinterpret_cast<const uint4*>(from);
    const uint2 half = *reinterpret_cast<const uint2*>(from);
    return {half.x, half.y};
  }

  Limbs<float, true> t_[kSteps][4];
};

}  // namespace lowrank::few_rows
