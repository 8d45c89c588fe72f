// The element types that have kernels.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace lowrank {

enum class DType : uint8_t { kFloat32, kBFloat16, kFloat16, kFloat64, kCount };

struct DTypeTraits {
  const char* name;
  int size;
  DType accumulator;  // In which products are summed.
  DType saved;        // In which B X is saved for the backward pass. float16 could overflow.
  double epsilon;
};

inline constexpr std::array kDTypes{
    DTypeTraits{"float32", 4, DType::kFloat32, DType::kFloat32, 0x1p-23},
    DTypeTraits{"bfloat16", 2, DType::kFloat32, DType::kBFloat16, 0x1p-7},
    DTypeTraits{"float16", 2, DType::kFloat32, DType::kFloat32, 0x1p-10},
    DTypeTraits{"float64", 8, DType::kFloat64, DType::kFloat64, 0x1p-52},
};
static_assert(kDTypes.size() == static_cast<size_t>(DType::kCount), "a dtype needs a row");

constexpr DTypeTraits traits_of(DType type) { return kDTypes[static_cast<size_t>(type)]; }

// Device code cannot index the table, so it gets the sizes as the digits of one constant.
inline constexpr uint64_t kDTypeSizes = [] {
  uint64_t digits = 0;
  for (size_t i = 0; i < kDTypes.size(); ++i) digits |= uint64_t(kDTypes[i].size) << 4 * i;
  return digits;
}();

constexpr int size_of(DType type) {
  return static_cast<int>(kDTypeSizes >> 4 * static_cast<int>(type) & 15);
}

constexpr int acc_size_of(DType type) { return size_of(traits_of(type).accumulator); }

constexpr bool is_half(DType type) { return size_of(type) == 2; }

}  // namespace lowrank
