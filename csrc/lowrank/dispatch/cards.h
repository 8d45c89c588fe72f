// The cards that the tests plan for, and that LOWRANK_TEST_CARD makes another card stand in for.
#pragma once

#include <string_view>

#include "lowrank/core/device.h"

namespace lowrank {

struct Card {
  std::string_view name;
  Device device;
};

// The figures are the makers'. Hopper's counts of clusters were read off an H100, and Blackwell's
// are estimates.
inline constexpr std::array kCards{
    Card{"T4", {40, 64 << 10, 64 << 10, 75, 320, true}},
    Card{"A100", {108, 164 << 10, 163 << 10, 80, 2039, true}},
    Card{"L4", {58, 100 << 10, 99 << 10, 89, 300, true}},
    Card{"RTX4090", {128, 100 << 10, 99 << 10, 89, 1008, true}},
    Card{"H100", {132, 228 << 10, 227 << 10, 90, 3352, true, {132, 66, 30, 15}}},
    Card{"H200", {132, 228 << 10, 227 << 10, 90, 4814, true, {132, 66, 30, 15}}},
    Card{"B200", {148, 228 << 10, 227 << 10, 100, 7672, true, {148, 74, 33, 15}}},
    Card{"RTX5090", {170, 100 << 10, 99 << 10, 120, 1792, true, {170, 85, 40, 19}}},
};

}  // namespace lowrank
