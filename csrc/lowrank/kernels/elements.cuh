// Element types, and the 16-byte words in which they are loaded.
#pragma once

#include <cstdint>
#include <type_traits>

#include "lowrank/kernels/args.h"
#include "lowrank/kernels/ptx.cuh"

#define LOWRANK_DEVICE __device__ __forceinline__

// A taken branch costs 20 cycles, and 90 into code that has not run yet, so the usual case is
// kept in a straight line.
#define LOWRANK_RARELY(condition) __builtin_expect(static_cast<bool>(condition), 0)

namespace lowrank {

using BFloat16 = __nv_bfloat16;
using Float16 = __half;

// The type in which products of T are summed.
template <class T>
using Sum = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class T>
inline constexpr int kPerWord = kWordBytes / sizeof(T);

inline constexpr unsigned kWholeWarp = 0xffffffffU;

LOWRANK_DEVICE int thread_id() { return static_cast<int>(ptx::thread_number()); }
LOWRANK_DEVICE int lane_id() { return static_cast<int>(ptx::thread_number() % kWarpSize); }
LOWRANK_DEVICE int warp_id() { return static_cast<int>(ptx::thread_number() / kWarpSize); }

template <class T>
LOWRANK_DEVICE T* shared_at(int offset) {
  return reinterpret_cast<T*>(ptx::shared_memory() + offset);
}

// `count` is not negative, which halves the instructions.
LOWRANK_DEVICE int64_t times(int count, int64_t stride) {
  return static_cast<uint32_t>(count) * stride;
}

// The bytes by which an address is past the start of its word.
LOWRANK_DEVICE int lead_of(const void* pointer) {
  return static_cast<int>(reinterpret_cast<uintptr_t>(pointer) % kWordBytes);
}

// The two half-precision elements of a register.
template <class T>
LOWRANK_DEVICE float2 widen_pair(uint32_t bits) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xffff0000U)};
  } else {
    __half2_raw pair;
    pair.x = static_cast<uint16_t>(bits);
    pair.y = static_cast<uint16_t>(bits >> 16);
    return __half22float2(pair);
  }
}

template <class T>
LOWRANK_DEVICE void unpack(uint4 word, Sum<T>* values) {
  const uint32_t bits[] = {word.x, word.y, word.z, word.w};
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

LOWRANK_DEVICE uint4 pack(const double* values) {
  return make_uint4(__double2loint(values[0]), __double2hiint(values[0]), __double2loint(values[1]),
                    __double2hiint(values[1]));
}

// Zeroes all but the elements from `begin` up to `end`. What lies beyond the ends of a line may be
// NaN, so it is not enough to multiply it by zero.
template <class T>
class WordMask {
 public:
  LOWRANK_DEVICE WordMask(int begin, int end) {
    constexpr int kBits = 8 * sizeof(T);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      bits_[i] = below(end * kBits - 32 * i) & ~below(begin * kBits - 32 * i);
    }
  }

  LOWRANK_DEVICE uint4 operator()(uint4 word) const {
    return {word.x & bits_[0], word.y & bits_[1], word.z & bits_[2], word.w & bits_[3]};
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
struct alignas(sizeof(T) * kCount < kWordBytes ? sizeof(T) * kCount : kWordBytes) Run {
  T values[kCount];

  template <class Value>
  static LOWRANK_DEVICE Run of(const Value* from) {
    Run run;
#pragma unroll
    for (int i = 0; i < kCount; ++i) run.values[i] = static_cast<T>(from[i]);
    return run;
  }
};

template <int kCount, class T>
LOWRANK_DEVICE void read_run(const T* from, Sum<T>* values) {
  if constexpr (sizeof(T) == 2 && kCount > 1) {
    const auto pairs = *reinterpret_cast<const Run<uint32_t, kCount / 2>*>(from);
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      const float2 pair = widen_pair<T>(pairs.values[i / 2]);
      values[i] = pair.x;
      values[i + 1] = pair.y;
    }
  } else {
    const auto run = *reinterpret_cast<const Run<T, kCount>*>(from);
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = static_cast<Sum<T>>(run.values[i]);
  }
}

// Stores the first `count` values, `stride` elements apart.
template <int kCount, class T, class Value>
LOWRANK_DEVICE void store_run(T* to, int64_t stride, int count, const Value* values) {
  using Whole = Run<T, kCount>;
  if (kCount == 1 || (stride == 1 && count >= kCount && lead_of(to) % alignof(Whole) == 0)) {
    *reinterpret_cast<Whole*>(to) = Whole::of(values);
  } else if constexpr (kCount > 1) {
#pragma unroll
    for (int i = 0; i < kCount; ++i, to += stride) {
      if (i < count) *to = static_cast<T>(values[i]);
    }
  }
}

// The position of a problem in its batch.
struct Place {
  int64_t outer = 0;
  int64_t inner = 0;

  LOWRANK_DEVICE int64_t offset(const Matrix& matrix, int64_t row, int64_t col = 0) const {
    return outer * matrix.batch_stride[0] + inner * matrix.batch_stride[1] +
           row * matrix.row_stride + col * matrix.col_stride;
  }
};

LOWRANK_DEVICE Place place_of(const Args& args, int64_t number) {
  const auto inner = static_cast<uint32_t>(args.problem.batch[1]);
  return {static_cast<uint32_t>(number) / inner, static_cast<uint32_t>(number) % inner};
}

template <class T>
LOWRANK_DEVICE Sum<T> read(const Matrix& matrix, int64_t offset) {
  Sum<T> value;
  with_operand_type<T>(matrix.type, [&]<class Element>(Element) {
    value = static_cast<Sum<T>>(static_cast<const Element*>(matrix.data)[offset]);
  });
  return value;
}

template <class T>
LOWRANK_DEVICE void write(const Matrix& matrix, int64_t offset, Sum<T> value) {
  with_operand_type<T>(matrix.type, [&]<class Element>(Element) {
    static_cast<Element*>(matrix.data)[offset] = static_cast<Element>(value);
  });
}

}  // namespace lowrank
