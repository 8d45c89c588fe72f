#include "ops/gradients.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/eye.h>
#include <ATen/ops/where.h>

#include <limits>

#include "ops/aten.h"
#include "ops/backward.h"
#include "ops/dropout.h"
#include "ops/entry.h"
#include "ops/matmul_to_float.h"

namespace lowrank::op {
namespace {

// Vectors as the rows of one matrix for each problem, or with `merge` of one for all.
Tensor as_rows(const Call& call, const Tensor& vectors, bool merge) {
  if (vectors.dim() == 1) return vectors.unsqueeze(0);
  const Tensor rows = call.rows ? vectors : vectors.transpose(-1, -2);
  return merge ? as_matrix(rows) : rows;
}

// The sum over the rows of `vectors` (..., n) times `ranks` (..., k): (n, k), or (k, n) if `flip`.
Tensor contract(const Tensor& vectors, const Tensor& ranks, bool flip) {
  const auto multiply = [&](const Tensor& own, const Tensor& other, auto product) {
    return flip ? product(other.transpose(-1, -2), own) : product(own.transpose(-1, -2), other);
  };
  // A float32 product is exact, but for many rows it is far slower than the tensor cores.
  constexpr int64_t kFewRows = 64;
  const at::ScalarType half = vectors.scalar_type();
  const std::optional<int64_t> rows = ranks.sym_size(-2).maybe_as_int();
  if (!at::isReducedFloatingType(half) || !vectors.is_cuda() || (rows && *rows <= kFewRows) ||
      at::GradMode::is_enabled() || needs_composite({.x = vectors, .middle = ranks})) {
    return multiply(vectors.to(ranks.scalar_type()), ranks, std::mem_fn(&Tensor::matmul));
  }
  if (half == ranks.scalar_type()) return multiply(vectors, ranks, matmul_to_float);
  // float32 ranks go in as two half-precision terms. For float16 they are first brought to
  // the top of its range, and the product is brought back.
  const Tensor excess =
      half == at::kHalf ? ranks.abs().amax(-2, true).mul(0x1p-15).clamp_min(0x1p-100) : Tensor();
  const Tensor fitted = excess.defined() ? ranks.div(excess) : ranks;
  const Tensor high = fitted.to(half);
  const Tensor both =
      multiply(vectors, at::cat({high, fitted.sub(high).to(half)}, -1), matmul_to_float);
  const c10::SymInt rank = ranks.sym_size(-1);
  const int64_t dim = flip ? -2 : -1;
  const Tensor sum = both.narrow_symint(dim, 0, rank).add(both.narrow_symint(dim, rank, rank));
  return excess.defined() ? sum.mul(flip ? excess.transpose(-1, -2) : excess) : sum;
}

// For each pair, whether each row is its own: (pairs, rows, 1).
Tensor pair_masks(const Call& call) {
  c10::SymDimVector sizes(call.x.sym_sizes().begin(), call.x.sym_sizes().end());
  sizes.back() = 1;
  const Tensor index = row_index(call).expand_symint(sizes).flatten().unsqueeze(-1);
  return index.eq(at::arange(call.pairs(), index.options()).unsqueeze(-1).unsqueeze(-1));
}

// contract() over the rows of each pair, with its scale, as a stack.
Tensor contract_by_pair(const Call& call, const Tensor& vectors, const Tensor& ranks, bool flip) {
  if (may_read_index(call) && !at::areAnyTensorSubclassLike({vectors, ranks})) {
    Tensor stack = ranks.new_zeros(
        {call.pairs(), (flip ? ranks : vectors).size(1), (flip ? vectors : ranks).size(1)});
    for_each_used_pair(call, [&](int64_t pair, const Tensor& mine) {
      stack[pair].copy_(contract(vectors.index_select(0, mine),
                                 scaled(call, ranks.index_select(0, mine), pair), flip));
    });
    return stack;
  }
  // One product for all pairs, with other pairs' rows masked: no atomics, and no look at the index.
  Tensor weights = call.scale.size() == 1 && call.scale[0] != 1 ? ranks.mul(call.scale[0]) : ranks;
  if (call.scales.defined())
    weights = weights.mul(call.scales.unsqueeze(-1).unsqueeze(-1)).to(ranks.scalar_type());
  const Tensor masks = pair_masks(call);
  // The masks' zeros would carry inf and NaN to every pair. So those are taken out of the vectors,
  // and put back for the pairs that had them.
  const Tensor finite = vectors.nan_to_num(0, 0, 0);
  const Tensor counts = masks.squeeze(-1)
                            .to(vectors.scalar_type())
                            .matmul(finite.ne(vectors).to(vectors.scalar_type()));
  Tensor stack = contract(finite, at::where(masks, weights, 0), flip)
                     .masked_fill(counts.ne(0).unsqueeze(flip ? -2 : -1),
                                  std::numeric_limits<double>::quiet_NaN());
  for (size_t pair = 0; call.scale.size() > 1 && pair < call.scale.size(); ++pair) {
    if (call.scale[pair] != 1) stack[static_cast<int64_t>(pair)].mul_(call.scale[pair]);
  }
  return stack;
}

// The gradient for A from y's and B x, or with `down` for B from x and A^T times y's. It has one
// entry for each factor of the call. `sizes` are y's.
Tensors factor_gradients(const Call& call, const Tensor& vectors, const Tensor& ranks, bool down,
                         c10::SymIntArrayRef sizes) {
  if (!call.index.defined()) {
    const Tensor weights = scaled(call, ranks);
    if (vectors.dim() == 1)
      return {down ? weights.unsqueeze(1).mul(vectors) : vectors.unsqueeze(1).mul(weights)};
    const bool merge = (down ? call.b : call.a)[0].dim() == 2;
    const auto full = [&](const Tensor& tensor) {
      if (call.rows || sizes.size() == 2) return as_rows(call, tensor, merge);
      c10::SymDimVector own(sizes.begin(), sizes.end());
      own[own.size() - 2] = tensor.sym_size(-2);
      return as_rows(call, tensor.expand_symint(own), merge);
    };
    return {contract(full(vectors), full(weights), down)};
  }
  const Tensor stack =
      contract_by_pair(call, as_rows(call, vectors, true), as_rows(call, ranks, true), down);
  if (!call.is_list()) return {stack};
  Tensors gradients;
  for (int64_t pair = 0; pair < call.pairs(); ++pair) {
    gradients.push_back(stack[pair].narrow_symint(down ? 0 : 1, 0, call.a[pair].sym_size(1)));
  }
  return gradients;
}

// The sum over the vectors of p times q, where the engine sums whatever else was broadcast.
Tensor row_dots(const Tensor& p, const Tensor& q, at::ScalarType type) {
  const Tensor products = p.to(type).mul(q);
  return products.dim() == 1 ? products : products.sum(-1);
}

Tensor scale_gradient(const Call& call, const Tensor& t, const Tensor& u) {
  const at::ScalarType type = at::promote_types(t.scalar_type(), at::kFloat);
  const Tensor products = t.to(type).mul(u).mul(call.scale[0]);
  if (call.scales.dim() == 0) return products.sum();
  return at::where(pair_masks(call), as_rows(call, products, true).sum(-1, true), 0).sum({1, 2});
}

Tensor down_without_middle(Call call) {
  call.middle = Tensor();
  return aten_down(call);
}

}  // namespace

Call gradients_of(const Call& call, const Tensor& t, const Tensor& gradient, const Needs& needs) {
  Call result = suits_backward_op(call, gradient, needs)
                    ? call_backward_op(call, t, gradient, needs)
                    : composite_gradients(call, t, gradient, needs);
  if (needs.weight) result.weight = as_matrix(gradient).t().mm(as_matrix(call.x));
  if (needs.bias) result.bias = as_rows(call, gradient, true).sum(0, false, saved_type(call));
  if (needs.add) result.add = gradient;
  return result;
}

Call composite_gradients(const Call& call, const Tensor& t, const Tensor& gradient,
                         const Needs& needs) {
  // u is diag(middle) A^T times the gradient. Where ATen would have to convert A or to mask, our op
  // is cheaper. A second derivative needs the history that only ATen gives it.
  const bool needs_u = needs.b || needs.scales;
  const at::ScalarType type = saved_type(call);
  const Call rescaled = with_dropout_in_scale(call);
  Call back = transposed(rescaled, gradient);
  back.keep = needs_u && !at::GradMode::is_enabled() &&
              (needs.x || call.index.defined() || type != gradient.scalar_type());
  auto [x_gradient, u] = needs.x     ? compute(back)
                         : back.keep ? compute(down_projection(back))
                                     : Result{};
  if (needs_u && !back.keep) u = aten_down(back);

  Call result;
  if (needs.a) result.a = factor_gradients(call, gradient, t, false, gradient.sym_sizes());
  if (needs.b)
    result.b = factor_gradients(rescaled, masked(call, call.x), u, true, gradient.sym_sizes());
  if (needs.x) result.x = masked(call, x_gradient);
  if (needs.x && call.weight.defined() && !back.weight.defined()) {
    result.x = result.x.add(gradient.matmul(call.weight));
  }
  if (needs.middle)
    result.middle =
        scaled(call, row_dots(down_without_middle(call), down_without_middle(back), type));
  if (needs.diagonal) result.diagonal = row_dots(gradient, call.x, type);
  if (needs.scales) result.scales = scale_gradient(call, t, u);
  return result;
}

// t is the product with the identity for A.
Call gradients_through_t(const Call& call, const Tensor& gradient, const Needs& needs) {
  const at::ScalarType type = gradient.scalar_type();
  const c10::SymInt rank = gradient.sym_size(call.rows || gradient.dim() == 1 ? -1 : -2);
  Call half{.x = call.x.to(type),
            .index = call.index,
            .seed = call.seed,
            .dropout = call.dropout,
            .rows = call.rows};
  if (call.middle.defined()) half.middle = call.middle.to(type);
  for (const Tensor& down : call.b) {
    const Tensor identity = at::eye_symint(rank, down.sym_size(-2), gradient.options());
    half.a.push_back(call.index.defined() && !call.is_list()
                         ? identity.expand({call.pairs(), -1, -1})
                         : identity);
    half.b.push_back(down.to(type));
  }
  return gradients_of(half, {}, gradient, {.b = needs.b, .x = needs.x, .middle = needs.middle});
}

}  // namespace lowrank::op
