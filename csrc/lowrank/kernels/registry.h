// The compiled kernels. Each element type has its own source file, so that they build in parallel.
#pragma once

#include <atomic>
#include <cstdint>

#include "lowrank/plan.h"

namespace lowrank {

struct Kernel {
  const void* function;
  mutable std::atomic<uint64_t> prepared{0};  // A bit for each device where its limit is raised.
};

const Kernel& float32_kernel(const Shape& shape, const Plan& plan);
const Kernel& bfloat16_kernel(const Shape& shape, const Plan& plan);
const Kernel& float16_kernel(const Shape& shape, const Plan& plan);
const Kernel& float64_kernel(const Shape& shape, const Plan& plan);
const Kernel& guard_kernel_entry();

inline const Kernel& kernel_for(const Shape& shape, const Plan& plan) {
  switch (shape.factor_type) {
    case DType::kFloat32:
      return float32_kernel(shape, plan);
    case DType::kBFloat16:
      return bfloat16_kernel(shape, plan);
    case DType::kFloat16:
      return float16_kernel(shape, plan);
    default:
      return float64_kernel(shape, plan);
  }
}

}  // namespace lowrank
