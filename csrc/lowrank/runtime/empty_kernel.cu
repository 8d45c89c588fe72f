#include "lowrank/api.h"
#include "lowrank/runtime/query.h"

namespace lowrank {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
__global__ __launch_bounds__(kSm90aBlockLimit) void empty_kernel() {}
#else
__global__ void empty_kernel() {}
#endif

// The emulator has its own version of this file's functions.
bool is_emulated() { return false; }

const void* empty_kernel_handle() { return reinterpret_cast<const void*>(empty_kernel); }

}  // namespace lowrank
