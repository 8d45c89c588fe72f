// A float32 matrix with up to 64 ranks, in registers, as wgmma multiplies it by half-precision
// slabs.
#pragma once

#include "lowrank/blocks/float16_scale.cuh"
#include "lowrank/blocks/sm90_tiling.h"
#include "lowrank/kernels/backward/slab.cuh"

namespace lowrank::backward {

// Brings a rank's values to the top of float16's range by a power of 2, which its sums then carry.
// bfloat16 needs none.
template <class T>
class RankScale {
 public:
  static constexpr bool kNeeded = std::is_same_v<T, Float16>;

  LOWRANK_DEVICE float factor() const { return kNeeded ? scale_.factor() : 1; }
  LOWRANK_DEVICE float inverse() const { return kNeeded ? scale_.inverse() : 1; }

  // Makes room for the largest magnitude that a quad has. Returns what the sums so far must be
  // multiplied by.
  LOWRANK_DEVICE float fit(float largest) {
    const float before = inverse();
    scale_.fit(largest);
    for (const int other : {1, 2})
      scale_.exponent = max(scale_.exponent, __shfl_xor_sync(kWholeWarp, scale_.exponent, other));
    return before * factor();
  }

 private:
  Float16Scale scale_;
};

// wgmma's first operand for kSteps steps of 16, as two limbs of the slab's type. The ranks are its
// 64 rows. A lane has two of those: two neighbouring ranks, or with 32 ranks both limbs of one,
// which halves the work.
template <class T, int kRanks, int kSteps>
class RankOperand {
 public:
  static constexpr int kOwn = kRanks / 32;
  // By step, by place(), and by rank.
  using Values = Fragment<float, kOwn>[kSteps][4];

  static LOWRANK_DEVICE int first_rank() { return thread_id() % kWgmmaThreads / 4 * kOwn; }
  // Which of a step's 16 places a lane's value i has.
  static LOWRANK_DEVICE int place(int i) { return 2 * lane_in_quad() + i % 2 + i / 2 * 8; }

  // For one of the lane's ranks, and the first or second of its columns of an octet.
  LOWRANK_DEVICE float total(const float (&sums)[4], int rank, int col) const {
    return scales_[rank].inverse() * (kOwn == 1 ? sums[col] + sums[2 + col] : sums[2 * rank + col]);
  }

  // Calls rescale(factors), with one for each of the lane's two rows, if the sums so far need it.
  LOWRANK_DEVICE void set(const Values& values, auto rescale) {
    if constexpr (RankScale<T>::kNeeded) {
      float largest[kOwn] = {};
#pragma unroll
      for (int i = 0; i < 4 * kSteps * kOwn; ++i)
        largest[i % kOwn] =
            fmaxf(largest[i % kOwn], fabsf(values[i / kOwn / 4][i / kOwn % 4].values[i % kOwn]));
      float factors[2];
      factors[0] = scales_[0].fit(largest[0]);
      factors[1] = kOwn == 1 ? factors[0] : scales_[kOwn - 1].fit(largest[kOwn - 1]);
      if (__ballot_sync(kWholeWarp, factors[0] * factors[1] != 1) != 0) rescale(factors);
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      Split limbs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Fragment<float, kOwn>* pair = values[step] + i / 2 * 2;
        const float factor = scales_[i % kOwn].factor();
        limbs[i] =
            Split::of<T>({factor * pair[0].values[i % kOwn], factor * pair[1].values[i % kOwn]});
      }
      rows_[step][0] = kOwn == 1 ? uint4{limbs[0].high, limbs[0].low, limbs[2].high, limbs[2].low}
                                 : high_limbs(limbs);
      if constexpr (kOwn == 2) rows_[step][1] = low_limbs(limbs);
      for (uint4& rows : rows_[step]) ptx::finish_before_wgmma(rows);
    }
  }

  // Multiplies that step by the part of a slab at that address.
  template <bool kColumnMajor>
  LOWRANK_DEVICE void multiply(auto& sums, int step, uint32_t slab) const {
#pragma unroll
    for (const uint4& rows : rows_[step]) ptx::wgmma<T, kColumnMajor>(sums, rows, slab);
  }

 private:
  uint4 rows_[kSteps][kOwn];
  RankScale<T> scales_[kOwn];
};

}  // namespace lowrank::backward
