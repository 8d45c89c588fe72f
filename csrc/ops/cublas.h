// The adapter's step of a route, where that is cuBLAS's or ATen's.
#pragma once

#include "lowrank/api.h"
#include "ops/call.h"

namespace lowrank::op {

// With `out`, the result is written there.
Result library_product(const Route& route, const Call& call, const Tensor& out,
                       const Context& context);

}  // namespace lowrank::op
