// Where a kernel is launched: the facts of a GPU, and torch's current stream on it.
#pragma once

#include <c10/core/Device.h>

#include "lowrank/runtime/launch.h"

namespace lowrank::op {

// The device is the current one.
Context context_on(c10::DeviceIndex index);

}  // namespace lowrank::op
