// Element types, and the 16-byte chunks in which they are loaded.
#pragma once

#include <cstdint>
#include <tuple>
#include <type_traits>

#include "lowrank/arch/thread.cuh"
#include "lowrank/core/device.h"
#include "lowrank/core/math.h"
#include "lowrank/core/problem.h"

namespace lowrank {

using BFloat16 = __nv_bfloat16;
using Float16 = __half;

// In the order of DType.
using Elements = std::tuple<float, BFloat16, Float16, double>;
static_assert(std::tuple_size_v<Elements> == kDTypes.size(), "a dtype needs a C++ type");

template <DType kType>
using ElementOf = std::tuple_element_t<static_cast<size_t>(kType), Elements>;

template <class T, size_t kIndex = 0>
constexpr DType dtype_of() {
  if constexpr (std::is_same_v<T, std::tuple_element_t<kIndex, Elements>>) {
    return static_cast<DType>(kIndex);
  } else {
    return dtype_of<T, kIndex + 1>();
  }
}

template <class T>
inline constexpr DTypeTraits kTraits = traits_of(dtype_of<T>());

template <class T>
using Acc = ElementOf<kTraits<T>.accumulator>;

template <class T>
using Saved = ElementOf<kTraits<T>.saved>;

template <class T>
inline constexpr int kPerChunk = kChunkBytes / sizeof(T);

LOWRANK_DEVICE float quad_sum(float value) {
  value += __shfl_xor_sync(kWholeWarp, value, 1);
  return value + __shfl_xor_sync(kWholeWarp, value, 2);
}

// `count` is not negative, which halves the instructions.
LOWRANK_DEVICE int64_t times(int count, int64_t stride) {
  return static_cast<uint32_t>(count) * stride;
}

// The bytes by which an address is past the start of its chunk.
LOWRANK_DEVICE int misalignment(const void* pointer) {
  return static_cast<int>(reinterpret_cast<uintptr_t>(pointer) % kChunkBytes);
}

// The two half-precision elements of a register.
template <class T>
LOWRANK_DEVICE float2 widen_pair(uint32_t bits) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xffff0000U)};
  } else {
    __half2 pair;
    memcpy(static_cast<void*>(&pair), &bits, sizeof bits);
    return __half22float2(pair);
  }
}

template <class T>
LOWRANK_DEVICE uint32_t narrow_pair(float first, float second) {
  uint32_t bits;
  if constexpr (std::is_same_v<T, BFloat16>) {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(first, second);
    memcpy(&bits, &pair, sizeof bits);
  } else {
    const __half2 pair = __floats2half2_rn(first, second);
    memcpy(&bits, &pair, sizeof bits);
  }
  return bits;
}

template <class T>
LOWRANK_DEVICE uint32_t multiply_pairs(uint32_t first, uint32_t second) {
  std::conditional_t<std::is_same_v<T, BFloat16>, __nv_bfloat162, __half2> pairs[2];
  memcpy(static_cast<void*>(&pairs[0]), &first, sizeof first);
  memcpy(static_cast<void*>(&pairs[1]), &second, sizeof second);
  pairs[0] = __hmul2(pairs[0], pairs[1]);
  memcpy(&first, &pairs[0], sizeof first);
  return first;
}

template <class T>
LOWRANK_DEVICE void unpack(uint4 chunk, Acc<T>* values) {
  const uint32_t bits[] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (sizeof(T) == 2) {
      const float2 pair = widen_pair<T>(bits[i]);
      values[2 * i] = pair.x;
      values[2 * i + 1] = pair.y;
    } else if constexpr (sizeof(T) == 4) {
      values[i] = __uint_as_float(bits[i]);
    } else if (i < 2) {
      values[i] = __hiloint2double(bits[2 * i + 1], bits[2 * i]);
    }
  }
}

LOWRANK_DEVICE uint4 pack(const float* values) {
  return {__float_as_uint(values[0]), __float_as_uint(values[1]), __float_as_uint(values[2]),
          __float_as_uint(values[3])};
}

LOWRANK_DEVICE void add_chunk(float (&sums)[4], uint4 chunk) {
  float values[4];
  unpack<float>(chunk, values);
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i] += values[i];
}

LOWRANK_DEVICE uint4 pack(const double* values) {
  return make_uint4(__double2loint(values[0]), __double2hiint(values[0]), __double2loint(values[1]),
                    __double2hiint(values[1]));
}

LOWRANK_DEVICE uint4 masked(uint4 chunk, uint4 mask) {
  return {chunk.x & mask.x, chunk.y & mask.y, chunk.z & mask.z, chunk.w & mask.w};
}

// Zeroes all but the elements from `begin` up to `end`. What lies beyond the ends of a line may be
// NaN, so it is not enough to multiply it by zero.
template <class T>
class ChunkMask {
 public:
  LOWRANK_DEVICE ChunkMask(int begin, int end) {
    constexpr int kBits = 8 * sizeof(T);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      bits_[i] = below(end * kBits - 32 * i) & ~below(begin * kBits - 32 * i);
    }
  }

  LOWRANK_DEVICE uint4 operator()(uint4 chunk) const {
    return masked(chunk, {bits_[0], bits_[1], bits_[2], bits_[3]});
  }

 private:
  static LOWRANK_DEVICE uint32_t below(int bit) {
    return __funnelshift_lc(0xffffffffU, 0, max(bit, 0));
  }

  uint32_t bits_[4];
};

// Calls `visit` with a value of the type that `type` names. Only float32 factors go with operands
// of another type, so the other kernels have no switch.
template <class T, class Visit>
LOWRANK_DEVICE void with_operand_type(DType type, Visit visit) {
  if constexpr (std::is_same_v<T, float>) {
    if (type == DType::kBFloat16) return visit(BFloat16{});
    if (type == DType::kFloat16) return visit(Float16{});
  }
  visit(T{});
}

template <class T>
LOWRANK_DEVICE int operand_size(DType type) {
  return std::is_same_v<T, float> ? size_of(type) : sizeof(T);
}

// kCount elements that move by one instruction, or by as few as can be.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount < kChunkBytes ? sizeof(T) * kCount : kChunkBytes) Fragment {
  T values[kCount];

  template <class Value>
  static LOWRANK_DEVICE Fragment of(const Value* from) {
    Fragment fragment;
#pragma unroll
    for (int i = 0; i < kCount; ++i) fragment.values[i] = static_cast<T>(from[i]);
    return fragment;
  }
};

template <int kCount, class T>
LOWRANK_DEVICE void read_fragment(const T* from, Acc<T>* values) {
  if constexpr (sizeof(T) == 2 && kCount > 1) {
    const auto pairs = *reinterpret_cast<const Fragment<uint32_t, kCount / 2>*>(from);
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      const float2 pair = widen_pair<T>(pairs.values[i / 2]);
      values[i] = pair.x;
      values[i + 1] = pair.y;
    }
  } else {
    const auto fragment = *reinterpret_cast<const Fragment<T, kCount>*>(from);
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = static_cast<Acc<T>>(fragment.values[i]);
  }
}

// Stores the first `count` values, `stride` elements apart.
template <int kCount, class T, class Value>
LOWRANK_DEVICE void store_fragment(T* to, int64_t stride, int count, const Value* values) {
  using Whole = Fragment<T, kCount>;
  if (kCount == 1 || (stride == 1 && count >= kCount && misalignment(to) % alignof(Whole) == 0)) {
    *reinterpret_cast<Whole*>(to) = Whole::of(values);
  } else if constexpr (kCount > 1) {
#pragma unroll
    for (int i = 0; i < kCount; ++i, to += stride) {
      if (i < count) *to = static_cast<T>(values[i]);
    }
  }
}

// The position of a problem in its batch.
struct BatchCoord {
  int64_t outer = 0;
  int64_t inner = 0;

  LOWRANK_DEVICE int64_t offset(const Matrix& matrix, int64_t row, int64_t col = 0) const {
    return outer * matrix.batch_stride[0] + inner * matrix.batch_stride[1] +
           row * matrix.row_stride + col * matrix.col_stride;
  }
};

LOWRANK_DEVICE BatchCoord batch_coord(int64_t number, int64_t inner_size) {
  const auto inner = static_cast<uint32_t>(inner_size);
  return {static_cast<uint32_t>(number) / inner, static_cast<uint32_t>(number) % inner};
}

// From L2, so that it is safe before a dependent kernel's own wait.
template <class Element>
LOWRANK_DEVICE Element load_coherent(const void* data, int64_t offset) {
  const auto bits =
      ptx::ld_relaxed_scalar<sizeof(Element)>(static_cast<const Element*>(data) + offset);
  Element value;
  memcpy(static_cast<void*>(&value), &bits, sizeof value);
  return value;
}

template <class T>
LOWRANK_DEVICE Acc<T> read(const Matrix& matrix, int64_t offset) {
  Acc<T> value;
  with_operand_type<T>(matrix.type, [&]<class Element>(Element) {
    value = static_cast<Acc<T>>(load_coherent<Element>(matrix.data, offset));
  });
  return value;
}

template <class T>
LOWRANK_DEVICE void write(const Matrix& matrix, int64_t offset, Acc<T> value) {
  with_operand_type<T>(matrix.type, [&]<class Element>(Element) {
    static_cast<Element*>(matrix.data)[offset] = static_cast<Element>(value);
  });
}

}  // namespace lowrank
