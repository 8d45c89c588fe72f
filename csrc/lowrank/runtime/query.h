#pragma once

#include "lowrank/runtime/launch.h"

namespace lowrank {

// As device_facts() in api.h, but always of the real GPU.
Device query_device(int ordinal);

// A kernel that does nothing. The runtime answers some questions only about a kernel.
const void* empty_kernel_handle();
// No attribute of a kernel tells sm_90a from sm_90, so its limit on threads is made to.
inline constexpr int kSm90aBlockLimit = 512;

}  // namespace lowrank
