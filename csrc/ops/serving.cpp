// The ops of an engine that keeps adapters in slots, as vLLM does. It traces its model once, so
// whether a batch has any adapter is decided here, by the CPU tensor `idle`. Its stacks are
// (slots, 1, rows, columns), and its `index` has room for the largest batch.
#include <ATen/ops/linear.h>
#include <torch/library.h>

#include "ops/aten.h"
#include "ops/entry.h"
#include "ops/ops.h"

namespace lowrank::op {
namespace {

bool is_set(const Tensor& flag) {
  TORCH_CHECK(flag.is_cpu() && flag.numel() == 1,
              "lowrank: expected idle to be one bool on the CPU, but it has shape ", flag.sizes(),
              " on ", flag.device());
  return *flag.const_data_ptr<bool>();
}

Call slot_call(const Tensor& x, at::TensorList a, at::TensorList b, const Tensor& index,
               const OptionalTensor& ranks) {
  Call call = packed_call({}, as_matrix(x), a, b, {}, 1, {}, {}, {});
  for (Tensors* stacks : {&call.a, &call.b}) {
    for (Tensor& stack : *stacks) stack = stack.squeeze(1);
  }
  call.index = index.narrow(0, 0, call.x.size(0));
  call.index_has_runs = true;
  call.ranks = or_undefined(ranks);
  call.packed = a.size() > 1;
  if (ranks && !call.packed) call.ranks = ranks->squeeze(0);
  return call;
}

Tensor slot_linear(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
                   at::TensorList a, at::TensorList b, const Tensor& index,
                   const OptionalTensor& ranks, const Tensor& idle) {
  if (is_set(idle)) return at::linear(x, weight, bias);
  Call call = slot_call(x, a, b, index, ranks);
  call.weight = weight;
  call.bias = or_undefined(bias);
  const Tensor y = apply(std::move(call));
  return x.dim() == 2 ? y : y.unflatten(0, x.sizes().slice(0, x.dim() - 1));
}

void slot_add(const Tensor& y, const Tensor& x, at::TensorList a, at::TensorList b,
              const Tensor& index, const OptionalTensor& ranks, const Tensor& idle) {
  if (is_set(idle)) return;
  Call call = slot_call(x, a, b, index, ranks);
  const Tensor rows = y.dim() == 2 ? y : y.view({-1, y.size(-1)});
  call.add = rows;
  apply_out(std::move(call), rows);
}

Tensor slot_linear_shape(const Tensor& x, const Tensor& weight, const OptionalTensor& /*bias*/,
                         at::TensorList /*a*/, at::TensorList /*b*/, const Tensor& /*index*/,
                         const OptionalTensor& /*ranks*/, const Tensor& /*idle*/) {
  c10::SymDimVector sizes(x.sym_sizes().begin(), x.sym_sizes().end());
  sizes.back() = weight.sym_size(0);
  return x.new_empty_symint(sizes);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(lowrank, library) {
  const std::string slots = "Tensor[] A, Tensor[] B, Tensor index, Tensor? ranks, Tensor idle)";
  const std::vector tags{at::Tag::pt2_compliant_tag, at::Tag::needs_exact_strides};
  library.def(
      ("slot_linear(Tensor x, Tensor weight, Tensor? bias, " + slots + " -> Tensor").c_str(), tags);
  library.def(("slot_add(Tensor(a!) y, Tensor x, " + slots + " -> ()").c_str(), tags);
}
TORCH_LIBRARY_IMPL(lowrank, CompositeExplicitAutograd, library) {
  library.impl("slot_linear", TORCH_FN(slot_linear));
  library.impl("slot_add", TORCH_FN(slot_add));
}
TORCH_LIBRARY_IMPL(lowrank, Meta, library) {
  library.impl("slot_linear", TORCH_FN(slot_linear_shape));
  library.impl("slot_add", [](const Tensor&, const Tensor&, at::TensorList, at::TensorList,
                              const Tensor&, const OptionalTensor&, const Tensor&) {});
}

}  // namespace lowrank::op
