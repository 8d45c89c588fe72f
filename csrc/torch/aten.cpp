#include "torch/aten.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/add.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/where.h>

#include <limits>

#include "torch/checks.h"

namespace lowrank::op {
namespace {

Tensor as(const Tensor& tensor, at::ScalarType type) {
  return tensor.scalar_type() == type ? tensor : tensor.to(type);
}

Tensor times(const Call& call, const Tensor& factor, const Tensor& vectors) {
  if (call.rows) return at::linear(vectors, factor);
  if (vectors.dim() > 1) return factor.matmul(vectors);
  // DTensor's placement for mv depends on the hash seed in torch 2.11, so ranks disagree and hang.
  if (at::isTensorSubclassLike(factor)) return factor.matmul(vectors.unsqueeze(-1)).squeeze(-1);
  return factor.mv(vectors);
}

// Multiplies each row of column vectors.
Tensor weigh(const Tensor& weights, const Tensor& vectors) {
  const Tensor column = vectors.dim() == 1 || weights.dim() == 0 ? weights : weights.unsqueeze(-1);
  return as(column, vectors.scalar_type()).mul(vectors);
}

// Without a look at the index, each pair is applied to all rows and masked. On the CPU a look is
// free, so each pair gets only its own rows.
Result indexed_product(const Call& call) {
  const bool may_look = call.x.is_cpu() && !call.any_tensor(at::isTensorSubclassLike);
  if (call.index.is_cpu() && !at::isTensorSubclassLike(call.index)) check_index_range(call);
  const at::ScalarType type = kept_type(call);
  const Tensor x = as(call.x, type);
  const Tensor index = row_index(call);
  const c10::SymDimVector t_sizes = result_sizes(call, true);
  Tensor y = x.new_zeros_symint(result_sizes(call));
  Tensor t = x.new_zeros_symint(t_sizes);
  for (int64_t pair = 0; pair < call.pairs(); ++pair) {
    const Tensor a = as(call.is_list() ? call.a[pair] : call.a[0][pair], type);
    const Tensor b = as(call.is_list() ? call.b[pair] : call.b[0][pair], type);
    const auto padded = [&](const Tensor& own) {
      return at::constant_pad_nd_symint(own, {0, t_sizes.back() - b.sym_size(0)});
    };
    const Tensor mine = index.eq(pair);
    if (may_look) {
      const Tensor rows = mine.squeeze(-1).expand(x.sizes().slice(0, x.dim() - 1));
      const Tensor own = at::linear(x.index({rows}), b);
      y.index_put_({rows}, at::linear(scaled(call, own, pair), a));
      t.index_put_({rows}, padded(own));
    } else {
      const Tensor own = at::where(mine, at::linear(at::where(mine, x, 0), b), 0);
      y = at::where(mine, at::linear(scaled(call, own, pair), a), y);
      t = t.add(padded(own));
    }
  }
  if (!may_look) {
    y = y.masked_fill(index.lt(-1).logical_or(index.ge(call.pairs())),
                      std::numeric_limits<double>::quiet_NaN());
  }
  return {y, t};
}

}  // namespace

Tensor row_index(const Call& call) {
  Tensor index = call.index;
  while (index.dim() < call.x.dim()) index = index.unsqueeze(-1);
  return index;
}

Tensor project(const Call& call, at::ScalarType type) {
  const Tensor t = times(call, as(call.b[0], type), as(call.x, type));
  return call.middle.defined() ? weigh(call.middle, t) : t;
}

Tensor scaled(const Call& call, const Tensor& t, int64_t pair) {
  Tensor result = call.scale_of(pair) == 1 ? t : t.mul(call.scale_of(pair));
  if (!call.scales.defined()) return result;
  return as(result.mul(call.scales.dim() == 0 ? call.scales : call.scales[pair]), t.scalar_type());
}

Tensor expand(const Call& call, const Tensor& t) {
  const at::ScalarType type = t.scalar_type();
  if (call.bias.defined()) return at::linear(t, as(call.a[0], type), as(call.bias, type));
  Tensor y = times(call, as(call.a[0], type), t);
  if (call.diagonal.defined()) y = y.add(weigh(call.diagonal, as(call.x, type)));
  return call.shift ? y.add(call.x, *call.shift) : y;
}

Result finish(const Call& call, const Tensor& y, const Tensor& t, const Tensor& out) {
  Result result{out};
  if (!out.defined()) {
    result.y = as(call.add.defined() ? y.add(call.add) : y, call.x.scalar_type());
  } else if (call.add.defined()) {
    at::add_out(result.y, y, call.add);
  } else {
    out.copy_(y);
  }
  if (call.keep)
    result.kept = as(t, kept_type(call)).expand_symint(result_sizes(call, true)).contiguous();
  return result;
}

Tensor aten_down(const Call& call) {
  return call.index.defined() ? indexed_product(call).kept : project(call, kept_type(call));
}

Result aten_product(const Call& call, const Tensor& out) {
  if (call.index.defined()) {
    const auto [y, t] = indexed_product(call);
    return finish(call, call.bias.defined() ? y.add(call.bias) : y, t, out);
  }
  const Tensor t = project(call, kept_type(call));
  return finish(call, expand(call, scaled(call, t)), t, out);
}

}  // namespace lowrank::op
