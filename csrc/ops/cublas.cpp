#include "ops/cublas.h"

#include <ATen/ops/add.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/mm.h>

#include "lowrank/api.h"
#include "ops/aten.h"
#include "ops/bind.h"
#include "ops/factor_copies.h"
#include "ops/matmul_to_float.h"

namespace lowrank::op {
namespace {

// alpha t A^T + add + bias, for t in rows.
Tensor expand_rows(const Call& call, const Tensor& t, double alpha, const Tensor& out) {
  const bool direct = out.defined() && out.is_contiguous();
  const Tensor y = direct ? out : t.new_empty_symint(result_sizes(call));
  // A dimension of size 1 may have any stride in a contiguous tensor, but not for cuBLAS.
  Tensor rows = y.view(-1).view({-1, y.size(-1)});
  const Tensor terms = !call.bias.defined() ? call.add
                       : call.add.defined() ? call.add.add(call.bias)
                                            : call.bias;
  if (!terms.defined()) {
    rows.addmm_(as_matrix(t), call.a[0].t(), 0, alpha);
  } else if (terms.is_alias_of(y) && terms.const_data_ptr() == y.const_data_ptr()) {
    rows.addmm_(as_matrix(t), call.a[0].t(), 1, alpha);
  } else {
    at::addmm_out(rows, terms.dim() > 2 ? as_matrix(terms) : terms, as_matrix(t), call.a[0].t(), 1,
                  alpha);
  }
  return y;
}

// cuBLAS may round its product before it adds a matrix to it, and the product alone may be up to
// three times float16's largest number where the sum is not.
Tensor expand_float16_rows(const Call& call, const Tensor& t, const Tensor& out) {
  Call inner = call;
  if (call.bias.defined()) inner.bias = call.bias.contiguous();
  if (!call.add.defined()) return expand_rows(inner, t, 1, out);
  inner.add = Tensor();
  if (call.bias.defined()) inner.bias = inner.bias.mul(0.25);
  Tensor quarter = expand_rows(inner, t, 0.25, {});
  Tensor y = out.defined() && out.is_contiguous() ? out : quarter;
  return at::add_out(y, call.add, quarter, 4);
}

// `sums` are B x in float32, as contiguous rows. They may be `result` too.
void launch_nonlinearity(const Call& call, const Tensor& sums, const Tensor& result,
                         const Context& context) {
  nonlinearity::launch(
      {.k = sums.size(1), .vectors = sums.size(0), .nonlinearity = nonlinearity_of(call)},
      sums.const_data_ptr<float>(), result.data_ptr(), type_of(result), context);
}

Tensor bottleneck_product(const Call& call, const Tensor& out, const Context& context) {
  const Tensor x = as_matrix(call.x);
  const bool is_float = x.scalar_type() == at::kFloat;
  const Tensor sums = is_float ? x.mm(call.b[0].t()) : matmul_to_float(x, call.b[0].t());
  const Tensor t = is_float ? sums : x.new_empty(sums.sizes());
  launch_nonlinearity(call, sums, t, context);
  return expand_rows(call, t, 1, out);
}

// Whether an element of T is tiny only where its sum is. In the tail of an activation, or after a
// norm, it may be tiny and still exact, and then float16's guard must mend it.
bool follows_its_sum(const Call& call) {
  const Activation activation = call.activation.value_or(Activation::kNone);
  return !call.middle.defined() && !call.norm_weight.defined() &&
         (activation == Activation::kNone || activation == Activation::kRelu ||
          activation == Activation::kTanh);
}

// B x stays in float32, and fp16_fixup takes it across float16's range.
Result guarded_product(const Call& call, const Tensor& out, const Context& context) {
  const auto swapped = [&](const Tensor& tensor) { return call.rows ? tensor : tensor.mT(); };
  c10::SymDimVector sizes = result_sizes(call, true);
  if (!call.rows) std::swap(sizes[sizes.size() - 1], sizes[sizes.size() - 2]);
  const Tensor x_rows = call.rows ? as_matrix(call.x) : call.x.mT();
  const Tensor product = matmul_to_float(x_rows, call.b[0].mT());
  if (call.norm_weight.defined()) launch_nonlinearity(call, product, product, context);
  const Tensor t =
      swapped(call.rows ? product.view_symint(sizes) : product.expand_symint(sizes).contiguous());
  const Tensor narrow = swapped(call.x.new_empty_symint(sizes));
  // The kernels need neither x nor the terms, so those must not keep dimensions from merging.
  Call bare = call;
  bare.x = narrow;
  bare.add = bare.bias = Tensor();
  const Tensor y_outline =
      call.x.new_empty_symint(result_sizes(call), call.x.options().device(at::kMeta));
  BoundProblem problem(bare, {y_outline, t});
  TORCH_INTERNAL_ASSERT(!problem.is_irregular);
  const Tensor lost =
      t.new_empty({problem.batch[0] * problem.batch[1], fp16_fixup::notes_for(problem.vectors)});
  const bool is_same_batch = x_rows.dim() == 2 || (x_rows.dim() == 3 && t.dim() == 3 &&
                                                   problem.batch[1] == x_rows.size(0));
  const bool is_plain =
      is_same_batch && problem.vectors == x_rows.size(-2) && follows_its_sum(call);
  const fp16_fixup::Operands operands{
      narrow.data_ptr(), is_plain ? transposed(view_of(x_rows)) : Matrix{}, lost.data_ptr<float>()};
  fp16_fixup::launch_narrow(problem, operands, context);
  const Tensor y = call.rows ? expand_float16_rows(call, narrow, out)
                             : call.a[0].detach().matmul(narrow).contiguous();
  problem.y.data = y.data_ptr();
  fp16_fixup::launch_mend(problem, operands, context);
  return {y, t};
}

Result plain_product(const Call& call, const Tensor& out) {
  if (!call.rows) return aten_product(call);
  const Tensor t = aten_down(call);
  const bool by_alpha = !call.scales.defined() && call.scale[0] != 0;  // A zero would hide NaN.
  return {expand_rows(call, by_alpha ? t : scaled(call, t), by_alpha ? call.scale[0] : 1, out), t};
}

// diag(middle) B x, for an A without rows.
Tensor down_product(const Call& call, bool guarded) {
  if (!guarded) return aten_down(call);
  if (call.rows)
    return matmul_to_float(as_matrix(call.x), call.b[0].mT()).view_symint(result_sizes(call, true));
  const Tensor t = matmul_to_float(call.b[0], call.x);
  return call.middle.defined() ? t.mul(call.middle.unsqueeze(-1)) : t;
}

}  // namespace

Result library_product(const Route& route, const Call& call, const Tensor& out,
                       const Context& context) {
  const bool guarded = route.adapter == Adapter::kGuardedCublas;
  Result result;
  if (route.adapter == Adapter::kAten) {
    result = aten_product(call, out);
  } else if (call.a[0].size(-2) == 0) {
    result = {call.x.new_empty_symint(result_sizes(call)),
              down_product(call, guarded).expand_symint(result_sizes(call, true))};
  } else if (call.activation && !guarded) {
    result.y = bottleneck_product(call, out, context);
  } else {
    const Call padded = route.pads_rank ? with_aligned_rank(call, context) : call;
    result = guarded ? guarded_product(padded, out, context) : plain_product(padded, out);
    if (call.keep)
      result.saved =
          result.saved.narrow(call.rows || call.x.dim() == 1 ? -1 : -2, 0, call.a[0].size(-1));
  }
  if (out.defined() && !result.y.is_same(out)) out.copy_(result.y);
  return {out.defined() ? out : result.y.contiguous(),
          call.keep ? result.saved.contiguous() : Tensor()};
}

}  // namespace lowrank::op
