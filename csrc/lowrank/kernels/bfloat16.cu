#include "lowrank/kernels/instances.cuh"

namespace lowrank {

const Kernel& bfloat16_kernel(const Shape& shape, const Plan& plan) {
  return instance<BFloat16>(shape, plan);
}

}  // namespace lowrank
