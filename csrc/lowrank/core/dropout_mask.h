// Which elements a dropout keeps. Every device and every pass draws the same from a seed, so no
// mask is ever stored.
#pragma once

#include <array>
#include <cstdint>

namespace lowrank {

// One draw decides about this many neighbouring elements, with 16 bits for each.
inline constexpr int kDrawElements = 8;

// An element is kept unless its bits are below this.
constexpr uint32_t dropout_threshold(double probability) {
  return (static_cast<uint32_t>(probability * (2 << 16)) + 1) / 2;
}

constexpr double dropout_scale(double probability) {
  return probability < 1 ? 1 / (1 - probability) : 0;
}

// Philox4x32 with 7 rounds, the fewest that pass BigCrush (Salmon and others, 2011). The seed is a
// half of the counter, so the keys are constants and take no registers, as cuRAND's would.
constexpr std::array<uint32_t, 4> dropout_bits(uint64_t seed, uint64_t draw) {
  constexpr auto low = [](uint64_t value) { return static_cast<uint32_t>(value); };
  std::array<uint32_t, 4> bits{low(draw), low(draw >> 32), low(seed), low(seed >> 32)};
  for (uint32_t round = 0; round < 7; ++round) {
    const uint64_t first = uint64_t{0xd2511f53U} * bits[0];
    const uint64_t second = uint64_t{0xcd9e8d57U} * bits[2];
    bits = {low(second >> 32) ^ bits[1] ^ round * 0x9e3779b9U, low(second),
            low(first >> 32) ^ bits[3] ^ round * 0xbb67ae85U, low(first)};
  }
  return bits;
}

constexpr bool is_kept(const std::array<uint32_t, 4>& bits, int element, uint32_t threshold) {
  return (bits[element / 2] >> element % 2 * 16 & 0xffffU) >= threshold;
}

}  // namespace lowrank
