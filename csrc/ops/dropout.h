// The dropout of x that a call's low-rank product sees. Its mask follows from a seed, which is
// drawn by ATen and so obeys manual_seed, checkpointing, CUDA graphs and torch.compile.
#pragma once

#include "ops/call.h"

namespace lowrank::op {

Tensor draw_seed(const Call& call);

// `rows`, of x's shape, with the call's mask and scale. Without a seed ATen draws a mask.
Tensor dropped(const Call& call, const Tensor& rows);

// The same product, as one without dropout of an x that has had it.
Call with_x_dropped(Call call);

// The op lowrank::dropout_mask without its values.
Tensor empty_mask(const Tensor& seed, c10::SymIntArrayRef sizes);

}  // namespace lowrank::op
