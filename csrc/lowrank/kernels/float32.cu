#include "lowrank/kernels/instances.cuh"

namespace lowrank {

const Kernel& float32_kernel(const Shape& shape, const Plan& plan) {
  return instance<float>(shape, plan);
}

}  // namespace lowrank
