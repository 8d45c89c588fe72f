// The dropout of x that a call's low-rank product sees. Its mask follows from a seed, which is
// drawn by ATen and so obeys manual_seed, checkpointing, CUDA graphs and torch.compile.
#pragma once

#include "ops/call.h"

namespace lowrank::op {

Tensor draw_seed(const Call& call);

// `rows`, of x's shape, with zeros where the call drops x. Without a seed ATen draws a mask.
Tensor masked(const Call& call, const Tensor& rows);

// Multiplies the call's scale by the factor that makes up for the zeros. Multiplying x by it could
// overflow float16.
Call with_dropout_in_scale(Call call);

// The same product as one without dropout, of a masked x.
Call with_x_masked(const Call& call);

// From the result of that product to the result of `call`, whose saved B x includes the factor.
Result with_saved_rescaled(const Call& call, Result result);

// The op lowrank::dropout_mask without its values.
Tensor empty_mask(const Tensor& seed, c10::SymIntArrayRef sizes);

}  // namespace lowrank::op
