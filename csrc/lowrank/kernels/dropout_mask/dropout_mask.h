// Writes out the mask of core/dropout_mask.h, for the products whose kernels do not draw it.
#pragma once

#include "lowrank/core/problem.h"
#include "lowrank/runtime/launch.h"

namespace lowrank::dropout_mask {

// `mask` is contiguous, and starts on a chunk.
void launch(const Dropout& dropout, bool* mask, int64_t elements, const Context& context);

}  // namespace lowrank::dropout_mask
