// The geometry of the small-batch kernel.
#pragma once

#include <optional>

#include "lowrank/plan.h"

namespace lowrank {

// Empty unless the shape is a batch of small problems that are compact in memory.
std::optional<Plan> small_batch_plan(const Shape& shape, const Device& device);

}  // namespace lowrank
