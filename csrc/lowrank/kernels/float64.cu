#include "lowrank/kernels/instances.cuh"

namespace lowrank {

const Kernel& float64_kernel(const Shape& shape, const Plan& plan) {
  return instance<double>(shape, plan);
}

}  // namespace lowrank
