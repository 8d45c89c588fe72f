#include "torch/call.h"

#include <ATen/ExpandUtils.h>
#include <ATen/core/dispatch/Dispatcher.h>

namespace lowrank::op {

c10::SymDimVector result_sizes(const Call& call, bool kept) {
  c10::SymInt rows = call.a[0].sym_size(kept ? -1 : -2);
  for (size_t i = 1; kept && i < call.a.size(); ++i) rows = rows.max(call.a[i].sym_size(-1));
  const c10::SymIntArrayRef x = call.x.sym_sizes();
  if (call.rows || x.size() == 1) {
    c10::SymDimVector sizes(x.begin(), x.end());
    sizes.back() = std::move(rows);
    return sizes;
  }
  c10::SymDimVector sizes(x.begin(), x.end() - 2);
  const auto broadcast = [&](const Tensor& tensor, int64_t own) {
    if (!tensor.defined() || tensor.dim() <= own) return;
    sizes = at::infer_size_symdimvector(sizes, tensor.sym_sizes().slice(0, tensor.dim() - own));
  };
  broadcast(call.a[0], 2);
  broadcast(call.b[0], 2);
  broadcast(call.middle, 1);
  broadcast(call.diagonal, 1);
  sizes.append({std::move(rows), x.back()});
  return sizes;
}

at::ScalarType kept_type(const Call& call) {
  const at::ScalarType type = call.a[0].scalar_type();
  return type == at::kHalf ? at::kFloat : type;
}

Call transposed(const Call& call, const Tensor& gradient) {
  Call back = call;
  for (size_t i = 0; i < call.a.size(); ++i) {
    back.a[i] = call.b[i].transpose(-1, -2);
    back.b[i] = call.a[i].transpose(-1, -2);
  }
  back.x = gradient;
  back.bias = back.add = Tensor();
  return back;
}

Result call_product(const Call& call) {
  static const auto product = c10::Dispatcher::singleton()
                                  .findSchemaOrThrow("lowrank::product", "")
                                  .typed<ProductSignature>();
  const auto given = [](const Tensor& tensor) {
    return tensor.defined() ? OptionalTensor(tensor) : std::nullopt;
  };
  std::vector<Tensor> results =
      product.call(call.a, call.b, call.x, given(call.middle), given(call.diagonal),
                   given(call.bias), given(call.add), given(call.scales), given(call.index),
                   call.scale, call.shift, call.rows, call.keep);
  return {std::move(results[0]), call.keep ? std::move(results[1]) : Tensor()};
}

}  // namespace lowrank::op
