// Element types, and the 16-byte words in which they are loaded.
#pragma once

#include <cstdint>
#include <type_traits>

#include "lowrank/kernels/args.h"
#include "lowrank/kernels/ptx.cuh"

#define LOWRANK_DEVICE __device__ __forceinline__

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

// A mask of a register's first `bytes` bytes, for any even number.
LOWRANK_DEVICE uint32_t first_bytes(int bytes) {
  return bytes >= 4 ? 0xffffffffU : bytes > 0 ? 0xffffU : 0;
}

// Zeroes all but the first bytes. What lies past the end of a line may be NaN, so it is not
// enough to multiply it by zero.
LOWRANK_DEVICE uint4 truncate(uint4 word, int bytes) {
  return {word.x & first_bytes(bytes), word.y & first_bytes(bytes - 4),
          word.z & first_bytes(bytes - 8), word.w & first_bytes(bytes - 12)};
}

// The word that starts `lead` bytes into `low` and runs on into `high`.
template <class T>
LOWRANK_DEVICE uint4 realign(uint4 low, uint4 high, int lead) {
  uint32_t bits[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int i = 0; i < 6; ++i) bits[i] = (lead & 8) != 0 ? bits[i + 2] : bits[i];
  if constexpr (sizeof(T) <= 4) {
#pragma unroll
    for (int i = 0; i < 5; ++i) bits[i] = (lead & 4) != 0 ? bits[i + 1] : bits[i];
  }
  if constexpr (sizeof(T) == 2) {
#pragma unroll
    for (int i = 0; i < 4; ++i) bits[i] = __funnelshift_r(bits[i], bits[i + 1], lead * 8);
  }
  return {bits[0], bits[1], bits[2], bits[3]};
}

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
  if (!args.batched) return {};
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
