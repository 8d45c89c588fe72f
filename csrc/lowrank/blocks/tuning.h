// A cost model's constants are a table with a row for each architecture that they were measured on.
#pragma once

#include <cstddef>

#include "lowrank/core/device.h"

namespace lowrank {

template <class Constants>
struct Tuning {
  int arch;
  const char* measured_on;
  Constants constants;
};

// The newest row that is not newer than the device, or else the oldest. The rows are in order.
template <class Constants, size_t kRows>
constexpr const Constants& tuned_for(const Device& device,
                                     const Tuning<Constants> (&table)[kRows]) {
  size_t row = kRows - 1;
  while (row > 0 && table[row].arch > device.arch) --row;
  return table[row].constants;
}

}  // namespace lowrank
