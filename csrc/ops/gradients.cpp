#include "ops/gradients.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/_index_put_impl.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/eye.h>
#include <ATen/ops/where.h>

#include <limits>

#include "ops/aten.h"
#include "ops/backward.h"
#include "ops/bottleneck.h"
#include "ops/contract.h"
#include "ops/dropout.h"
#include "ops/entry.h"
#include "ops/gpu.h"

namespace lowrank::op {
namespace {

// Vectors as the rows of one matrix for each problem, or with `merge` of one for all.
Tensor as_rows(const Call& call, const Tensor& vectors, bool merge) {
  if (vectors.dim() == 1) return vectors.unsqueeze(0);
  const Tensor rows = call.rows ? vectors : vectors.transpose(-1, -2);
  return merge ? as_matrix(rows) : rows;
}

Tensor pair_of_each_row(const Call& call) {
  c10::SymDimVector sizes(call.x.sym_sizes().begin(), call.x.sym_sizes().end());
  sizes.back() = 1;
  return row_index(call).expand_symint(sizes).flatten();
}

// The rows that share an entry of the index, if they are so many that a product for each entry is
// quicker than the backward kernels, and smaller than its rows. Or else 0.
int64_t long_run(const Call& call) {
  if (!call.index.defined() || call.is_list() || call.dropout > 0 || call.scales.defined())
    return 0;
  c10::SymInt rows = 1;
  for (int64_t dim = call.index.dim(); dim + 1 < call.x.dim(); ++dim) rows *= call.x.sym_size(dim);
  const int64_t run = rows.maybe_as_int().value_or(0);
  const int64_t rank = call.a[0].sym_size(-1).maybe_as_int().value_or(0);
  return rank > kMaxSmallRank / 2 && run >= 4 * rank ? run : 0;
}

// For each pair, the sum of the `values` whose entry of `index` it is. This adds in a fixed order
// on a GPU, and in float64 on the CPU too. The entries without a pair go to the ends.
Tensor sum_by_pair(const Call& call, const Tensor& index, const Tensor& values) {
  c10::SymDimVector sizes(values.sym_sizes().begin(), values.sym_sizes().end());
  sizes[0] = call.pairs() + 2;
  const c10::List<OptionalTensor> places({index.to(at::kLong).clamp(-1, call.pairs()).add(1)});
  Tensor sums = values.new_zeros_symint(sizes);
  // The places are in range, and only the plain op, which cannot be traced, can skip that check.
  return (at::areAnyTensorSubclassLike({index, values})
              ? sums.index_put(places, values, true)
              : at::_index_put_impl_(sums, places, values, true, true))
      .slice(0, 1, -1);
}

// For each pair, whether each row is its own: (pairs, rows, 1).
Tensor pair_masks(const Call& call) {
  const Tensor index = pair_of_each_row(call).unsqueeze(-1);
  return index.eq(at::arange(call.pairs(), index.options()).unsqueeze(-1).unsqueeze(-1));
}

// One product for all pairs, with other pairs' rows masked: no atomics, and no look at the index.
Tensor contract_masked(const Call& call, const Tensor& vectors, const Tensor& ranks, bool flip) {
  const Tensor masks = pair_masks(call);
  // The masks' zeros would carry inf and NaN to every pair. So those are taken out of the vectors,
  // and put back for the pairs that had them.
  const Tensor finite = vectors.nan_to_num(0, 0, 0);
  const Tensor counts = masks.squeeze(-1)
                            .to(vectors.scalar_type())
                            .matmul(finite.ne(vectors).to(vectors.scalar_type()));
  return contract(finite, at::where(masks, ranks, 0), flip)
      .masked_fill(counts.ne(0).unsqueeze(flip ? -2 : -1),
                   std::numeric_limits<double>::quiet_NaN());
}

Tensor contract_runs(const Call& call, const Tensor& vectors, const Tensor& ranks, bool flip) {
  const int64_t run = long_run(call);
  const auto runs = [&](const Tensor& rows) {
    return rows.unflatten_symint(0, {rows.sym_size(0) / run, run});
  };
  return sum_by_pair(call, runs(pair_of_each_row(call)).select(1, 0),
                     contract(runs(vectors), runs(ranks), flip));
}

// contract() over the rows of each pair, with its scale, as a stack.
Tensor contract_by_pair(const Call& call, const Tensor& vectors, const Tensor& ranks, bool flip) {
  if (is_eager_on_cpu(call) && !at::areAnyTensorSubclassLike({vectors, ranks})) {
    Tensor stack = ranks.new_zeros(
        {call.pairs(), (flip ? ranks : vectors).size(1), (flip ? vectors : ranks).size(1)});
    for_each_used_pair(call, [&](int64_t pair, const Tensor& mine) {
      stack[pair].copy_(contract(vectors.index_select(0, mine),
                                 scaled(call, ranks.index_select(0, mine), pair), flip));
    });
    return stack;
  }
  const bool has_one_scale = call.scale.size() == 1 && call.scale[0] != 1;
  Tensor weights = has_one_scale ? ranks.mul(call.scale[0]) : ranks;
  if (call.scales.defined())
    weights = weights.mul(call.scales.unsqueeze(-1).unsqueeze(-1)).to(ranks.scalar_type());
  Tensor stack =
      (long_run(call) > 0 ? contract_runs : contract_masked)(call, vectors, weights, flip);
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
    // A factor that all problems share gets one sum, and not one for each.
    const c10::SymIntArrayRef factor = (down ? call.b : call.a)[0].sym_sizes();
    c10::SymDimVector batch(factor.begin(), factor.end() - 2);
    const bool merge = std::ranges::all_of(
        batch, [](const c10::SymInt& size) { return TORCH_GUARD_OR_FALSE(size.sym_eq(1)); });
    const auto full = [&](const Tensor& tensor) {
      if (call.rows || sizes.size() == 2) return as_rows(call, tensor, merge);
      c10::SymDimVector own(sizes.begin(), sizes.end());
      own[own.size() - 2] = tensor.sym_size(-2);
      return as_rows(call, tensor.expand_symint(own), merge);
    };
    // Or else autograd still has to add up several.
    const bool is_final = merge || TORCH_GUARD_OR_FALSE(c10::multiply_integers(batch).sym_eq(
                                       c10::multiply_integers(sizes.slice(0, sizes.size() - 2))));
    const Tensor sum = contract(full(vectors), full(weights), down,
                                is_final && call.a[0].scalar_type() == vectors.scalar_type());
    if (!merge || batch.empty()) return {sum};
    batch.append({sum.sym_size(0), sum.sym_size(1)});
    return {sum.reshape_symint(batch)};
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
  return sum_by_pair(call, pair_of_each_row(call),
                     as_rows(call, products, true).sum(-1, false, at::kDouble));
}

Tensor down_without_middle(Call call) {
  call.middle = Tensor();
  return aten_down(call);
}

// A float32 product would be several times slower. The gradients for the factors are still float32.
bool suits_rounding(const Call& call, const Tensor& gradient) {
  return call.rows && !call.index.defined() && call.a[0].scalar_type() == at::kFloat &&
         gradient.scalar_type() == at::kBFloat16 && has_kernels(gradient.device()) &&
         !has_small_rank(call.a[0]) && !has_few_rows(row_count(gradient)) &&
         !at::GradMode::is_enabled();
}

// By ATen, and not as with_rounded_factors(), since a compiler may be tracing this.
Call with_bfloat16_factors(Call call) {
  for (Tensor* factor : {call.a.data(), call.b.data()}) *factor = factor->to(at::kBFloat16);
  return call;
}

Tensor down_of(const Call& call) { return compute(down_projection(call)).saved; }

Call slice_gradients(const Call& call, const Tensor& t, const Tensor& gradient,
                     const Needs& needs) {
  const Needs own{.a = needs.a, .b = needs.b, .x = needs.x, .scales = needs.scales};
  Call all;
  if (needs.x && call.weight.defined()) all.x = gradient.matmul(call.weight);
  c10::SymInt first_rank = 0;
  for_each_slice(call, [&](const Call& slice, const c10::SymInt& first) {
    const c10::SymInt rank = slice.a[0].sym_size(-1);
    const Tensor own_t = !own.reads_t()               ? Tensor()
                         : at::GradMode::is_enabled() ? down_of(slice)
                                                      : t.narrow_symint(-1, first_rank, rank);
    first_rank += rank;
    const Call part =
        gradients_of(slice, own_t, gradient.narrow_symint(-1, first, slice.a[0].sym_size(-2)), own);
    all.a.append(part.a);
    all.b.append(part.b);
    all.x = sum_of(all.x, part.x);
    all.scales = sum_of(all.scales, part.scales);
  });
  return all;
}

Call bottleneck_gradients(const Call& call, const Tensor& gradient, const Needs& needs) {
  const Call plain = without_nonlinearity(call);
  const at::ScalarType type = saved_type(call);
  const AtenNonlinearity step(call, down_of(plain));
  Call all;
  if (needs.x || needs.b || needs.inner_bias || needs.norm_weight) {
    const Call inner = step.gradients(down_of(transposed(plain, gradient)));
    const Tensor u = inner.x.to(type);
    if (needs.x) all.x = u.matmul(call.b[0].to(type));
    if (needs.b) all.b = factor_gradients(plain, call.x, u, true, gradient.sym_sizes());
    if (needs.inner_bias) all.inner_bias = as_matrix(inner.inner_bias).sum(0);
    if (needs.norm_weight) all.norm_weight = as_matrix(inner.norm_weight).sum(0);
  }
  if (needs.a)
    all.a = factor_gradients(plain, gradient, step.result().to(type), false, gradient.sym_sizes());
  return all;
}

}  // namespace

Tensor sum_of(const Tensor& first, const Tensor& second) {
  return first.defined() && second.defined() ? first.add(second) : first.defined() ? first : second;
}

Call gradients_of(const Call& call, const Tensor& t, const Tensor& gradient, const Needs& needs) {
  Call result = call.packed       ? slice_gradients(call, t, gradient, needs)
                : call.activation ? bottleneck_gradients(call, gradient, needs)
                : suits_backward_op(call, gradient, needs) && long_run(call) == 0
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
  // is cheaper. For a second derivative ATen is, unless it would keep a masked copy for each pair.
  const bool needs_u = needs.b || needs.scales;
  const bool rounds = suits_rounding(call, gradient);
  const at::ScalarType type = rounds ? at::kBFloat16 : saved_type(call);
  const Call rescaled = with_dropout_in_scale(call);
  Call back = transposed(rounds ? with_bfloat16_factors(rescaled) : rescaled, gradient);
  back.keep = needs_u && (call.index.defined() || (!at::GradMode::is_enabled() &&
                                                   (needs.x || type != gradient.scalar_type())));
  auto [x_gradient, u] = needs.x     ? compute(back)
                         : back.keep ? compute(down_projection(back))
                                     : Result{};
  if (needs_u && !back.keep) u = aten_down(back);

  Call result;
  if (needs.a)
    result.a =
        factor_gradients(call, gradient, rounds ? t.to(type) : t, false, gradient.sym_sizes());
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
