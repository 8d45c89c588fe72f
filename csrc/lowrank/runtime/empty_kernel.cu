#include "lowrank/runtime/query.h"

namespace lowrank {

__global__ void empty_kernel() {}

const void* empty_kernel_handle() { return reinterpret_cast<const void*>(empty_kernel); }

}  // namespace lowrank
