#include "lowrank/kernels/instances.cuh"

namespace lowrank {

const Kernel& float16_kernel(const Shape& shape, const Plan& plan) {
  return instance<Float16>(shape, plan);
}

}  // namespace lowrank
