// Where every public call goes first: autocast, and then the op or, where an op would be opaque,
// ATen's composite.
#pragma once

#include "torch/call.h"

namespace lowrank::op {

// matmul's v of shape (m,) may meet batched factors here, but not further in.
Tensor apply(Call call);
void apply_out(Call call, const Tensor& out);

// The same without autocast, for a call that is already in the op's form.
Result route(const Call& call);

bool needs_composite(const Call& call);

// Whether a tensor with Python dispatch is a subclass such as DTensor, rather than one of the
// stand-ins that trace an op. It needs the interpreter, so module.cpp defines it.
bool is_user_subclass(const Tensor& tensor);

}  // namespace lowrank::op
