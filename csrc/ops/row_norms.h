// The op lowrank::squared_row_norms: of weight + scale * A B, in at least float32, and without a
// temporary of that size. It has no derivative, since DoRA treats the norms as constants.
#pragma once

#include "ops/call.h"

namespace lowrank::op {

void check_row_norms(const Tensor& weight, const Tensor& a, const Tensor& b);

// In ATen's ops.
Tensor squared_row_norms(const Tensor& weight, const Tensor& a, const Tensor& b, double scale);

// The same, given the squared norms of the weight's own rows.
Tensor with_adapter(const Tensor& squares, const Tensor& weight, const Tensor& a, const Tensor& b,
                    double scale);

}  // namespace lowrank::op
