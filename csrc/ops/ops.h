// The public calls, as both the dispatcher and the Python module pass their arguments.
#pragma once

#include "ops/call.h"

namespace lowrank::op {

Call matmul_call(const Tensor& a, const Tensor& b, const Tensor& v, const OptionalTensor& middle,
                 const OptionalTensor& diagonal, std::optional<double> shift);

Call linear_call(const Tensor& x, const Tensor& a, const Tensor& b, const OptionalTensor& bias,
                 double scale, const OptionalTensor& scales, const OptionalTensor& add,
                 const OptionalTensor& index);

// The lists hold only the pairs that are there. `slots` has the place of each among `pairs`.
Call list_call(const Tensor& x, at::TensorList a, at::TensorList b, at::IntArrayRef slots,
               int64_t pairs, const OptionalTensor& bias, at::ArrayRef<double> scale,
               const OptionalTensor& scales, const OptionalTensor& add, const Tensor& index);

Call packed_call(const OptionalTensor& weight, const Tensor& x, at::TensorList a, at::TensorList b,
                 const OptionalTensor& bias, double scale, const OptionalTensor& scales,
                 const OptionalTensor& add, const OptionalTensor& index);

// The arguments that an op has gained since its release. In its schema they come last, after `out`,
// with defaults. Each of the calls above is complete only after one of these.
inline Call completed(Call call) { return call; }
Call completed(Call call, const OptionalTensor& weight, double dropout);

}  // namespace lowrank::op
