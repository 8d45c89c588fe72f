#pragma once

#include "lowrank/runtime/launch.h"

namespace lowrank {

// The facts of a whole GPU, whatever context the caller is in. Throws CudaError, with
// cudaErrorNoKernelImageForDevice if the build has no code for it.
Device query_device(int ordinal);

// A kernel that does nothing. The runtime answers some questions only about a kernel.
const void* empty_kernel_handle();

}  // namespace lowrank
