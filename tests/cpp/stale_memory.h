#pragma once

#include "lowrank/core/device.h"

namespace lowrank::testing {

// Leaves NaN in all shared memory of every SM, as any other kernel might.
void fill_shared_memory_with_nan(const Device& device);

}  // namespace lowrank::testing
