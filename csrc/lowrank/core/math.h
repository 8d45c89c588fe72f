// Integer arithmetic for sizes, on the host and the device.
#pragma once

#include <bit>
#include <cstdint>

namespace lowrank {

template <class T>
constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

constexpr uint8_t floor_log2(int64_t value) {
  return static_cast<uint8_t>(std::bit_width(static_cast<uint64_t>(value)) - 1);
}

constexpr uint8_t ceil_log2(int64_t value) {
  return value <= 1 ? 0 : static_cast<uint8_t>(floor_log2(value - 1) + 1);
}

// The largest power of 2 up to `value`, within those limits.
constexpr int power_of_2_within(int64_t value, int least, int most) {
  return 1 << floor_log2(value < least ? least : value > most ? most : value);
}

// Division by a multiplication, exact while dividend * value < 2^32.
struct Divisor {
  int value = 1;
  uint32_t magic = 0;

  constexpr Divisor() = default;
  constexpr explicit Divisor(int divisor)
      : value(divisor), magic(divisor > 1 ? UINT32_MAX / static_cast<uint32_t>(divisor) + 1 : 0) {}
  constexpr int divide(int dividend) const {
    return value == 1 ? dividend
                      : static_cast<int>(uint64_t{static_cast<uint32_t>(dividend)} * magic >> 32);
  }
};

}  // namespace lowrank
