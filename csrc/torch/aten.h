// The product in ATen's own ops: for devices without kernels, for what the planner hands over, and
// for whatever must see through it, such as torch.func and tensor subclasses. All of it is
// differentiable. The call has passed check().
#pragma once

#include "torch/call.h"

namespace lowrank::op {

// With `out`, the result is written there.
Result aten_product(const Call& call, const Tensor& out = {});

// diag(middle) B x, of kept_type().
Tensor aten_down(const Call& call);

// The steps of aten_product() without an index, for a caller that has work to do between them.
// `type` is what they compute in.
Tensor project(const Call& call, at::ScalarType type);
Tensor scaled(const Call& call, const Tensor& t, int64_t pair = 0);
Tensor expand(const Call& call, const Tensor& t);  // All but `add`.
Result finish(const Call& call, const Tensor& y, const Tensor& t, const Tensor& out);

// The index, with a dimension for each of x's, so that it broadcasts against x.
Tensor row_index(const Call& call);

}  // namespace lowrank::op
