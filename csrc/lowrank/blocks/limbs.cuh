// float32 on the tensor cores: each value becomes the sum of two bfloat16 limbs, which have
// float32's range and 16 bits of precision, and hold float16 exactly.
#pragma once

#include "lowrank/blocks/elements.cuh"

namespace lowrank {

// Two neighbouring elements, as mma takes them. With kSplit they are in bfloat16 limbs.
template <class T, bool kSplit>
struct Limbs {
  static constexpr bool kHasLow = kSplit && !std::is_same_v<T, BFloat16>;

  uint32_t high;
  uint32_t low;

  // Limbs of float16 are only for values that have been brought into its range.
  template <class Limb = BFloat16>
  static LOWRANK_DEVICE Limbs of(float2 pair) {
    const uint32_t high = narrow_pair<Limb>(pair.x, pair.y);
    const float2 rounded = widen_pair<Limb>(high);
    return {high, narrow_pair<Limb>(pair.x - rounded.x, pair.y - rounded.y)};
  }

  // Splits that pair of the elements in those chunks.
  static LOWRANK_DEVICE Limbs at(const uint4* chunks, int pair) {
    const auto word = [&](int i) {
      const uint4& chunk = chunks[i / 4];
      return i % 4 == 0 ? chunk.x : i % 4 == 1 ? chunk.y : i % 4 == 2 ? chunk.z : chunk.w;
    };
    if constexpr (sizeof(T) == 4) {
      return of({__uint_as_float(word(2 * pair)), __uint_as_float(word(2 * pair + 1))});
    } else if constexpr (kHasLow) {
      return of(widen_pair<T>(word(pair)));
    } else {
      return {word(pair)};
    }
  }

  // The same, for a first operand that is gathered from two rows, and used by several mma.
  static LOWRANK_DEVICE Limbs copy_at(const uint4* chunks, int pair) {
    Limbs limbs = at(chunks, pair);
    if constexpr (!kHasLow) limbs.high = ptx::fresh_copy<T>(limbs.high);
    return limbs;
  }
};

// mma's first operand, from the registers of its two limbs.
LOWRANK_DEVICE void join_limbs(uint4 high, uint4 low, Limbs<float, true> (&limbs)[4]) {
  limbs[0] = {high.x, low.x}, limbs[1] = {high.y, low.y};
  limbs[2] = {high.z, low.z}, limbs[3] = {high.w, low.w};
}

// The other way.
template <class A>
LOWRANK_DEVICE uint4 high_limbs(const A* a) {
  return {a[0].high, a[1].high, a[2].high, a[3].high};
}

template <class A>
LOWRANK_DEVICE uint4 low_limbs(const A* a) {
  return {a[0].low, a[1].low, a[2].low, a[3].low};
}

// sum += a b, for mma's four and two registers. The product of the low limbs is too small to count.
template <class Mma, class A, class B>
LOWRANK_DEVICE void mma_limbs(float (&sum)[4], const A* a, const B* b) {
  ptx::mma<Mma>(sum, high_limbs(a), b[0].high, b[1].high);
  if constexpr (B::kHasLow) ptx::mma<Mma>(sum, high_limbs(a), b[0].low, b[1].low);
  if constexpr (A::kHasLow) ptx::mma<Mma>(sum, low_limbs(a), b[0].high, b[1].high);
}

}  // namespace lowrank
