// The compiled kernels.
#pragma once

#include <atomic>
#include <cstdint>

#include "lowrank/schedule.h"

namespace lowrank {

struct Kernel {
  const void* function;
  mutable std::atomic<uint64_t> prepared{0};  // A bit for each device where its limit is raised.
};

// The kernel for any launch of a plan.
template <DType kType, bool kIndexed>
const Kernel& general_instance(const Shape& shape, const Plan& plan);

// A quicker one for a launch without a batch that keeps nothing. Null if there is none.
template <DType kType, bool kIndexed>
const Kernel* special_instance(const Plan& plan, const Launch& launch);

const Kernel& guard_kernel_entry();

}  // namespace lowrank
