// Where a kernel is launched: the facts of a GPU, torch's current stream on it, and its memory.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/Device.h>

#include "lowrank/api.h"

namespace lowrank::op {

const Device& facts_of(c10::Device device);

// The device is the current one.
Context context_on(c10::Device device);

// The allocator frees in stream order, so it may go as soon as the launch is queued.
c10::DataPtr new_workspace(int64_t bytes);

// Calls run(context). A context with a few of the GPU's SMs may have no room for a cluster, and it
// is then called again for a device without any. A refused launch has written no result, and any
// step before it only new arrays.
auto with_context(c10::Device device, auto run) {
  Context context = context_on(device);
  try {
    return run(context);
  } catch (const LaunchRefused&) {
    if (context.device.clusters[0] == 0) throw;
    context.device.clusters = {};
    return run(context);
  }
}

}  // namespace lowrank::op
