// The op lowrank::linear_backward: the gradients for x, A and B of a small-rank product of
// half-precision rows on a GPU, with or without a weight, an index and dropout. It has no
// derivative of its own.
#pragma once

#include "ops/gradients.h"

namespace lowrank::op {

// The arguments are as for gradients_of().
bool suits_backward_op(const Call& call, const Tensor& gradient, const Needs& needs);
Call call_backward_op(const Call& call, const Tensor& t, const Tensor& gradient,
                      const Needs& needs);

// Uninitialized, contiguous tensors for those of the three gradients that are needed.
Call empty_gradients(const Call& call, const Tensor& gradient, const Needs& needs);

// This makes a kernel of the op out of a function like gradients_of(). The op has one A and one B,
// which may be stacks, and returns the gradients that are needed in the order x, A, B.
template <Call (*kFunction)(const Call&, const Tensor&, const Tensor&, const Needs&)>
std::vector<Tensor> backward_kernel(const Tensor& gradient, const Tensor& a, const Tensor& b,
                                    const Tensor& x, const OptionalTensor& t,
                                    const OptionalTensor& weight, const OptionalTensor& scales,
                                    const OptionalTensor& index, const OptionalTensor& seed,
                                    double scale, double dropout, std::array<bool, 3> needed) {
  const Call gradients =
      kFunction({.a = {a},
                 .b = {b},
                 .x = x,
                 .weight = or_undefined(weight),
                 .scales = or_undefined(scales),
                 .index = or_undefined(index),
                 .seed = or_undefined(seed),
                 .scale = {scale},
                 .dropout = dropout,
                 .rows = true},
                or_undefined(t), gradient, {.a = needed[1], .b = needed[2], .x = needed[0]});
  std::vector<Tensor> results;
  if (needed[0]) results.push_back(gradients.x.contiguous());
  if (needed[1]) results.push_back(gradients.a[0].to(a.dtype()).contiguous());
  if (needed[2]) results.push_back(gradients.b[0].to(b.dtype()).contiguous());
  return results;
}

}  // namespace lowrank::op
