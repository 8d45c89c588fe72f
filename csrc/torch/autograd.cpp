// The gradients of lowrank::product. They are made of that op and of ATen's, so they can be traced
// and differentiated again.
#include <ATen/ops/arange.h>
#include <ATen/ops/where.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include <numeric>

#include "torch/aten.h"
#include "torch/entry.h"

namespace lowrank::op {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// The inputs that can have a gradient, after the factors.
constexpr std::array kOperands{&Call::x,    &Call::middle, &Call::diagonal,
                               &Call::bias, &Call::add,    &Call::scales};

variable_list differentiable_inputs(const Call& call) {
  variable_list inputs(call.a.begin(), call.a.end());
  inputs.insert(inputs.end(), call.b.begin(), call.b.end());
  for (const auto operand : kOperands) {
    if ((call.*operand).defined()) inputs.push_back(call.*operand);
  }
  return inputs;
}

// Vectors as the rows of one matrix for each problem, or with `merge` of one for all.
Tensor as_rows(const Call& call, const Tensor& vectors, bool merge) {
  if (vectors.dim() == 1) return vectors.unsqueeze(0);
  Tensor rows = call.rows ? vectors : vectors.transpose(-1, -2);
  if (!merge || rows.dim() == 2) return rows;
  // Not flatten(), which autograd's batched gradients have no rule for.
  const c10::SymIntArrayRef leading = rows.sym_sizes().slice(0, rows.dim() - 1);
  return rows.reshape_symint(
      {std::accumulate(leading.begin(), leading.end(), c10::SymInt(1), std::multiplies()),
       rows.sym_size(-1)});
}

// The sum over the rows of `vectors` (..., n) times `ranks` (..., k): (n, k), or (k, n) if `flip`.
Tensor contract(const Tensor& vectors, const Tensor& ranks, at::ScalarType factor_type, bool flip) {
  const auto multiply = [&](const Tensor& own, const Tensor& other) {
    return flip ? other.transpose(-1, -2).matmul(own) : own.transpose(-1, -2).matmul(other);
  };
  if (vectors.scalar_type() == ranks.scalar_type()) return multiply(vectors, ranks);
  // A float32 product is exact, but for many rows it is far slower than the tensor cores.
  constexpr int64_t kFewRows = 64;
  const std::optional<int64_t> rows = ranks.sym_size(-2).maybe_as_int();
  if (factor_type != at::kHalf || !vectors.is_cuda() || (rows && *rows <= kFewRows)) {
    return multiply(vectors.to(ranks.scalar_type()), ranks);
  }
  // B x may be beyond float16's range, so it is shrunk for the product, which is then grown.
  const Tensor excess = ranks.detach().abs().amax(-2, true).mul(0x1p-15).clamp_min(1);
  return multiply(vectors, ranks.div(excess).to(at::kHalf))
      .mul(flip ? excess.transpose(-1, -2) : excess);
}

// For each pair, whether each row is its own: (pairs, rows, 1).
Tensor pair_masks(const Call& call) {
  c10::SymDimVector sizes(call.x.sym_sizes().begin(), call.x.sym_sizes().end());
  sizes.back() = 1;
  const Tensor index = row_index(call).expand_symint(sizes).flatten().unsqueeze(-1);
  return index.eq(at::arange(call.pairs(), index.options()).unsqueeze(-1).unsqueeze(-1));
}

// The gradient for A from y's and B x, or with `down` for B from x and A^T times y's. It has one
// entry for each factor of the call.
Tensors factor_gradients(const Call& call, const Tensor& vectors, const Tensor& ranks, bool down) {
  const Tensors& factors = down ? call.b : call.a;
  const at::ScalarType type = factors[0].scalar_type();
  if (!call.index.defined()) {
    const Tensor weights = scaled(call, ranks);
    if (vectors.dim() == 1)
      return {down ? weights.unsqueeze(1).mul(vectors) : vectors.unsqueeze(1).mul(weights)};
    const bool merge = factors[0].dim() == 2;
    c10::SymDimVector sizes = result_sizes(call);
    const auto full = [&](const Tensor& tensor) {
      if (call.rows || sizes.size() == 2) return as_rows(call, tensor, merge);
      sizes[sizes.size() - 2] = tensor.sym_size(-2);
      return as_rows(call, tensor.expand_symint(sizes), merge);
    };
    return {contract(full(vectors), full(weights), type, down)};
  }
  // One product for all pairs, with other pairs' rows masked: no atomics, and no look at the index.
  Tensor weights = as_rows(call, ranks, true);
  if (call.scale.size() == 1 && call.scale[0] != 1) weights = weights.mul(call.scale[0]);
  if (call.scales.defined()) {
    weights = weights.mul(call.scales.unsqueeze(-1).unsqueeze(-1)).to(ranks.scalar_type());
  }
  const Tensor stack =
      contract(as_rows(call, vectors, true), at::where(pair_masks(call), weights, 0), type, down);
  if (!call.is_list()) return {stack};
  Tensors gradients;
  for (int64_t pair = 0; pair < call.pairs(); ++pair) {
    const Tensor own = stack[pair].narrow_symint(down ? 0 : 1, 0, call.a[pair].sym_size(1));
    gradients.push_back(call.scale.size() > 1 ? own.mul(call.scale[pair]) : own);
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

// `needs` follows differentiable_inputs(), and so does the result.
variable_list gradients_of(const Call& call, const Tensor& kept, const Tensor& gradient,
                           const std::vector<bool>& needs) {
  const auto pairs = static_cast<ptrdiff_t>(call.a.size());
  const auto any = [&](ptrdiff_t first) {
    return std::any_of(needs.begin() + first, needs.begin() + first + pairs, std::identity());
  };
  const bool needs_a = any(0);
  const bool needs_b = any(pairs);
  const bool needs_x = needs[2 * pairs];
  const bool needs_u = needs_b || (call.scales.defined() && needs.back());
  // What the kernels keep has no history, so a second derivative computes it again.
  const bool again = at::GradMode::is_enabled();
  const Tensor t = kept.defined() && again ? aten_down(call) : kept;

  // u is diag(middle) A^T times the gradient. Where ATen would have to convert A or to mask, the
  // whole product is cheaper than its first half.
  Call back = transposed(call, gradient);
  back.keep = needs_u && !again &&
              (needs_x || call.index.defined() || kept_type(call) != gradient.scalar_type());
  auto [x_gradient, u] = needs_x || back.keep ? route(back) : Result{};
  if (needs_u && !back.keep) u = aten_down(back);

  const auto plain_down = [](Call half) {
    half.middle = Tensor();
    return aten_down(half);
  };
  const auto operand_gradient = [&](Tensor Call::* operand) {
    if (operand == &Call::x) return x_gradient;
    if (operand == &Call::middle)
      return scaled(call, row_dots(plain_down(call), plain_down(back), kept_type(call)));
    if (operand == &Call::diagonal) return row_dots(gradient, call.x, kept_type(call));
    if (operand == &Call::bias) return as_rows(call, gradient, true).sum(0, false, kept_type(call));
    return operand == &Call::add ? gradient : scale_gradient(call, t, u);
  };
  variable_list gradients(2 * pairs);
  if (needs_a) std::ranges::move(factor_gradients(call, gradient, t, false), gradients.begin());
  if (needs_b)
    std::ranges::move(factor_gradients(call, call.x, u, true), gradients.begin() + pairs);
  for (const auto operand : kOperands) {
    if ((call.*operand).defined())
      gradients.push_back(needs[gradients.size()] ? operand_gradient(operand) : Tensor());
  }
  return gradients;
}

Result below_autograd(const Call& call) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  return call_product(call);
}

// What the backward pass needs of a call beside its tensors, as bits.
enum Fact : uint8_t { kRows = 1, kHasBias = 2, kHasAdd = 4 };

struct Product : torch::autograd::Function<Product> {
  // Compiled autograd may trace this, since the context holds only tensors and plain values.
  static constexpr bool is_traceable = true;

  // The first argument tells the engine what the gradients are for.
  static variable_list forward(AutogradContext* context, at::TensorList /*inputs*/,
                               const Call* given) {
    Call call = *given;
    const bool needs_t = std::ranges::any_of(call.a, &Tensor::requires_grad) ||
                         (call.scales.defined() && call.scales.requires_grad());
    call.keep = given->keep || needs_t;
    const auto [y, kept] = below_autograd(call);
    // No gradient depends on `add` or `bias`, so they may change in place before the backward pass.
    variable_list saved{
        needs_t ? kept : Tensor(), call.x, call.middle, call.diagonal, call.scales, call.index};
    saved.insert(saved.end(), call.a.begin(), call.a.end());
    saved.insert(saved.end(), call.b.begin(), call.b.end());
    context->save_for_backward(std::move(saved));
    const int64_t facts = (call.rows ? kRows : 0) | (call.bias.defined() ? kHasBias : 0) |
                          (call.add.defined() ? kHasAdd : 0);
    context->saved_data["facts"] = facts;
    if (call.shift) context->saved_data["shift"] = *call.shift;
    if (call.scale.size() > 1 || call.scale[0] != 1) {
      context->saved_data["scale"] = std::vector<double>(call.scale.begin(), call.scale.end());
    }
    context->set_materialize_grads(false);
    if (!given->keep) return {y};
    context->mark_non_differentiable({kept});
    return {y, kept};
  }

  static variable_list backward(AutogradContext* context, const variable_list& output_gradients) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const Tensor& gradient = output_gradients[0];
    const variable_list saved = context->get_saved_variables();
    const int64_t facts = context->saved_data["facts"].toInt();
    const auto a = saved.begin() + 6;
    const auto b = a + (saved.end() - a) / 2;
    // x stands in for `bias` and `add`, of which only the presence counts.
    Call call{Tensors(a, b),
              Tensors(b, saved.end()),
              saved[1],
              saved[2],
              saved[3],
              (facts & kHasBias) != 0 ? saved[1] : Tensor(),
              (facts & kHasAdd) != 0 ? saved[1] : Tensor(),
              saved[4],
              saved[5]};
    call.rows = (facts & kRows) != 0;
    if (context->saved_data.count("shift") > 0)
      call.shift = context->saved_data["shift"].toDouble();
    if (context->saved_data.count("scale") > 0) {
      const std::vector<double> scale = context->saved_data["scale"].toDoubleVector();
      call.scale.assign(scale.begin(), scale.end());
    }
    std::vector<bool> needs(differentiable_inputs(call).size());
    for (size_t i = 0; i < needs.size(); ++i) needs[i] = context->needs_input_grad(i);
    variable_list gradients = gradient.defined() ? gradients_of(call, saved[0], gradient, needs)
                                                 : variable_list(needs.size());
    gradients.emplace_back();  // For the Call.
    return gradients;
  }
};

Result with_autograd(const Call& call) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      !call.any_tensor([](const Tensor& tensor) { return tensor._fw_grad(0).defined(); }),
      "lowrank::product has no forward-mode derivative. Call lowrank.matmul or lowrank.linear, "
      "which have.");
  if (!at::GradMode::is_enabled() || !call.any_tensor(std::mem_fn(&Tensor::requires_grad)))
    return below_autograd(call);
  const variable_list inputs = differentiable_inputs(call);
  const variable_list results = Product::apply(at::TensorList(inputs), &call);
  return {results[0], call.keep ? results[1] : Tensor()};
}

}  // namespace

TORCH_LIBRARY_IMPL(lowrank, Autograd, library) {
  library.impl("product", TORCH_FN(product_kernel<with_autograd>));
}

}  // namespace lowrank::op
