#include "ops/cublas.h"

#include <ATen/ops/add.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/mm.h>

#include "lowrank/core/library_cost.h"
#include "lowrank/core/math.h"
#include "lowrank/kernels/fp16_fixup/fixup.h"
#include "lowrank/kernels/pad/pad.h"
#include "ops/aten.h"
#include "ops/bind.h"
#include "ops/matmul_to_float.h"

namespace lowrank::op {
namespace {

// cuBLAS is 3 to 5 times slower for half-precision rows that are not whole chunks. So a rank that
// gives such rows is padded with zeros, in copies of the factors.
Call with_aligned_rank(const Call& call, const Context& context) {
  const auto whole_chunks = [](int64_t count) { return round_up<int64_t>(count, kChunkBytes / 2); };
  const int64_t rank = call.a[0].size(-1);
  Call padded = call;
  if (rank == whole_chunks(rank) || call.middle.defined() || call.a[0].dim() > 2 ||
      call.b[0].dim() > 2)
    return padded;
  const int64_t m = call.b[0].size(1);
  if (!padding_pays(call.x.numel() / m, 2 * rank * (call.a[0].size(0) + m))) return padded;
  // A factor is copied along its contiguous dimension.
  const auto pad = [&](Tensor& factor) {
    const bool turned = factor.stride(1) != 1;
    const Tensor from = turned ? factor.t() : factor;
    const bool rank_is_inner = (&factor == padded.a.data()) != turned;
    const Tensor to = from.new_empty(
        {rank_is_inner ? from.size(0) : whole_chunks(rank), whole_chunks(from.size(1))});
    factor = rank_is_inner ? to : to.narrow(1, 0, from.size(1));
    if (turned) factor = factor.t();
    const auto size = [](const Tensor& tensor, int64_t dim) {
      return static_cast<int>(tensor.size(dim));
    };
    return pad::Copy{view_of(from), size(from, 0), size(from, 1),
                     to.data_ptr(), size(to, 0),   size(to, 1)};
  };
  pad::launch({pad(padded.a[0]), pad(padded.b[0])}, context);
  return padded;
}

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

// B x stays in float32, and fp16_fixup takes it across float16's range.
std::optional<Result> float16_product(const Call& call, const Context& context, const Tensor& out) {
  if (call.diagonal.defined() || call.shift || call.x.dim() == 1) return std::nullopt;
  const auto swapped = [&](const Tensor& tensor) { return call.rows ? tensor : tensor.mT(); };
  c10::SymDimVector sizes = result_sizes(call, true);
  if (!call.rows) std::swap(sizes[sizes.size() - 1], sizes[sizes.size() - 2]);
  const Tensor x_rows = call.rows ? as_matrix(call.x) : call.x.mT();
  const Tensor product = matmul_to_float(x_rows, call.b[0].mT());
  const Tensor t =
      swapped(call.rows ? product.view_symint(sizes) : product.expand_symint(sizes).contiguous());
  const Tensor narrow = swapped(call.x.new_empty_symint(sizes));
  // The kernels need neither x nor the terms, so those must not keep dimensions from merging.
  Call bare = call;
  bare.x = narrow;
  bare.add = bare.bias = Tensor();
  BoundProblem bound;
  const Tensor y_outline =
      call.x.new_empty_symint(result_sizes(call), call.x.options().device(at::kMeta));
  if (!bind(bare, {y_outline, t}, bound)) return std::nullopt;
  const Tensor lost = t.new_empty({bound.problem.batch[0] * bound.problem.batch[1],
                                   fp16_fixup::notes_for(bound.problem.vectors)});
  const bool is_plain =
      x_rows.dim() == 2 && bound.problem.vectors == x_rows.size(0) && !call.middle.defined();
  const fp16_fixup::Operands operands{
      bound.problem.x, is_plain ? transposed(view_of(x_rows)) : Matrix{}, lost.data_ptr<float>()};
  fp16_fixup::launch_narrow(bound.problem, operands, context);
  const Tensor y =
      call.rows ? expand_float16_rows(call, narrow, out) : call.a[0].matmul(narrow).contiguous();
  bound.problem.y.data = y.data_ptr();
  fp16_fixup::launch_mend(bound.problem, operands, context);
  return Result{y, t};
}

// Empty for what only ATen's composite computes.
std::optional<Result> quick_product(const Call& given, const Context& context, const Tensor& out) {
  const at::ScalarType type = given.x.scalar_type();
  const bool unusual = given.any_tensor([&](const Tensor& tensor) {
    return (&tensor != &given.scales && tensor.scalar_type() != type) ||
           std::ranges::any_of(tensor.sizes(),
                               [](int64_t size) { return size == 0 || size > kMaxExtent; });
  });
  if (unusual) return std::nullopt;
  const Call call = given.x.element_size() == 2 ? with_aligned_rank(given, context) : given;
  std::optional<Result> result;
  if (type == at::kHalf) {
    result = float16_product(call, context, out);
  } else if (call.rows) {
    const Tensor t = aten_down(call);
    const bool by_alpha = !call.scales.defined() && call.scale[0] != 0;  // A zero would hide NaN.
    result = {expand_rows(call, by_alpha ? t : scaled(call, t), by_alpha ? call.scale[0] : 1, out),
              t};
  } else {
    result = aten_product(call);
  }
  if (result && call.keep)
    result->saved =
        result->saved.narrow(call.rows || call.x.dim() == 1 ? -1 : -2, 0, given.a[0].size(-1))
            .contiguous();
  if (result && out.defined() && !result->y.is_same(out)) result->y = out.copy_(result->y);
  return result;
}

}  // namespace

Result cublas_product(const Call& call, const Context& context, const Tensor& out) {
  std::optional<Result> quick = quick_product(call, context, out);
  Result result = quick ? std::move(*quick) : aten_product(call, out);
  if (!out.defined()) result.y = result.y.contiguous();
  return result;
}

}  // namespace lowrank::op
