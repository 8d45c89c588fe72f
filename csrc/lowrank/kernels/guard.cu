#include "lowrank/kernels/guard.cuh"
#include "lowrank/kernels/registry.h"

namespace lowrank {

const Kernel& guard_kernel_entry() {
  static const Kernel kernel{ptx::handle_of<guard_kernel<Float16>>()};
  return kernel;
}

}  // namespace lowrank
