// The compiled kernels.
#pragma once

#include <atomic>
#include <cstdint>

#include "lowrank/plan.h"

namespace lowrank {

struct Kernel {
  const void* function;
  mutable std::atomic<uint64_t> prepared{0};  // A bit for each device where its limit is raised.
};

template <DType kType, bool kIndexed>
const Kernel& instance(const Shape& shape, const Plan& plan);

const Kernel& guard_kernel_entry();

}  // namespace lowrank
