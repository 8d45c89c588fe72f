// The operands of mma for Y = A T at a small rank, where T keeps float32's range. The vectors are
// mma's rows, and the rows of A its columns.
#pragma once

#include "lowrank/blocks/limbs.cuh"
#include "lowrank/blocks/rank_loader.cuh"

namespace lowrank {

// Beside bfloat16 vectors, float32 factors are rounded to one limb.
template <class X>
inline constexpr bool kSplitsFactors = !std::is_same_v<X, BFloat16>;

// float16 is exact in TF32, and far quicker widened to that than split into limbs.
template <class F>
inline constexpr bool kUpIsTf32 = std::is_same_v<F, Float16>;

// Four neighbouring ranks of T from `first` on: both bfloat16 limbs of each pair or else TF32, and
// zeros past the rank.
template <class F>
LOWRANK_DEVICE uint4 as_operand(const float (&values)[kLaneRanks], int first, int rank) {
  float own[kLaneRanks];
#pragma unroll
  for (int i = 0; i < kLaneRanks; ++i)
    own[i] = first + i >= rank ? 0 : kUpIsTf32<F> ? ptx::cvt_tf32(values[i]) : values[i];
  if constexpr (kUpIsTf32<F>) return pack(own);
  const auto front = Limbs<float, true>::of({own[0], own[1]});
  const auto back = Limbs<float, true>::of({own[2], own[3]});
  return {front.high, front.low, back.high, back.low};
}

// A lane's four ranks of one row of A. In TF32, `high` has the even ranks and `low` the odd ones,
// here and in T.
template <class F, class Y>
struct UpOperand {
  using Pair = Limbs<F, kSplitsFactors<Y>>;

  Pair pairs[2];

  static LOWRANK_DEVICE UpOperand of(uint4 ranks) {
    if constexpr (!kUpIsTf32<F>) return {{Pair::at(&ranks, 0), Pair::at(&ranks, 1)}};
    const float2 front = widen_pair<Y>(ranks.x);
    const float2 back = widen_pair<Y>(ranks.y);
    return {{{__float_as_uint(front.x), __float_as_uint(front.y)},
             {__float_as_uint(back.x), __float_as_uint(back.y)}}};
  }

  LOWRANK_DEVICE void multiply(const Limbs<float, true> (&t)[4], float (&sums)[4]) const {
    if constexpr (kUpIsTf32<F>) {
      ptx::mma<ptx::Tf32>(sums, high_limbs(t), pairs[0].high, pairs[1].high);
      ptx::mma<ptx::Tf32>(sums, low_limbs(t), pairs[0].low, pairs[1].low);
    } else {
      mma_limbs<BFloat16>(sums, t, pairs);
    }
  }
};

}  // namespace lowrank
