// The op lowrank::matmul_to_float: torch.matmul of half-precision matrices, summed in float32 and
// not rounded. It is an op so that a compiled graph, too, chooses how only when it runs. It has no
// derivative.
#pragma once

#include "ops/call.h"

namespace lowrank::op {

// cuBLAS may split a sum of so many terms between blocks.
inline constexpr int64_t kLongSum = 2048;

Tensor matmul_to_float(const Tensor& left, const Tensor& right);

}  // namespace lowrank::op
