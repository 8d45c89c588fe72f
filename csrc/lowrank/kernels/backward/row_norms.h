// The kernels of row_norms in api.h. The sum W + scale * A B is only ever in registers.
#pragma once

#include "lowrank/api.h"
#include "lowrank/runtime/launch.h"

namespace lowrank::row_norms {

std::span<const Kernel> kernels();

}  // namespace lowrank::row_norms
