// A product that the planner hands over, by cuBLAS.
#pragma once

#include "lowrank/runtime/launch.h"
#include "ops/call.h"

namespace lowrank::op {

// The call is no layer. With `out`, the result is written there.
Result cublas_product(const Call& call, const Context& context, const Tensor& out);

}  // namespace lowrank::op
