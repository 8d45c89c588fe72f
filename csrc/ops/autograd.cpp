// Joins the ops to autograd. A call saves only what the wanted gradients are computed from, so
// anything else may change in place before the backward pass, as with F.linear.
#include "ops/autograd.h"

#include <ATen/SavedTensorHooks.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "ops/aten.h"
#include "ops/dequantize.h"
#include "ops/entry.h"
#include "ops/gradients.h"
#include "ops/late_gemm.h"

namespace lowrank::op {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// The inputs that can have a gradient, after the factors.
struct DifferentiableOperand {
  Tensor Call::* tensor;
  bool Needs::* needs;
};

constexpr std::array<DifferentiableOperand, 9> kDifferentiable{
    {{&Call::x, &Needs::x},
     {&Call::weight, &Needs::weight},
     {&Call::middle, &Needs::middle},
     {&Call::diagonal, &Needs::diagonal},
     {&Call::bias, &Needs::bias},
     {&Call::add, &Needs::add},
     {&Call::scales, &Needs::scales},
     {&Call::inner_bias, &Needs::inner_bias},
     {&Call::norm_weight, &Needs::norm_weight}}};

constexpr std::array kFlags{&Call::rows, &Call::packed, &Call::summed};

// The tensors that are saved between t and the factors, and whether the gradients read each.
std::array<std::pair<Tensor*, bool>, 15> saved_operands(Call& call, const Needs& needs) {
  Codebook& book = call.codebook;
  return {{{&call.x, needs.reads_x()},
           {&call.middle, needs.reads_middle()},
           {&call.diagonal, needs.reads_diagonal()},
           {&call.scales, needs.reads_scales() || needs.scales},
           {&call.index, needs.reads_index()},
           {&call.ranks, needs.reads_index()},
           {&call.weight, needs.x},
           {&book.table, needs.x},
           {&book.scales, needs.x},
           {&book.scale_table, needs.x},
           {&book.group_scales, needs.x},
           {&book.offset, needs.x},
           {&call.inner_bias, true},
           {&call.norm_weight, true},
           {&call.seed, true}}};
}

// Only those that differ from their defaults, since each entry takes time.
void save_numbers(const Call& call, AutogradContext& context) {
  auto& data = context.saved_data;
  // Bits: which of kDifferentiable the call has, and then kFlags.
  int64_t facts = 0;
  for (size_t i = 0; i < kDifferentiable.size(); ++i)
    facts |= (call.*kDifferentiable[i].tensor).defined() ? 1 << i : 0;
  for (size_t i = 0; i < kFlags.size(); ++i)
    facts |= call.*kFlags[i] ? 1 << (kDifferentiable.size() + i) : 0;
  data["facts"] = facts;
  if (call.dropout > 0) data["dropout"] = call.dropout;
  if (call.shift) data["shift"] = *call.shift;
  if (call.scale.size() > 1 || call.scale[0] != 1)
    data["scale"] = std::vector<double>(call.scale.begin(), call.scale.end());
  if (call.is_quantized()) data["format"] = at::IntArrayRef(call.codebook.format);
  if (call.activation) {
    data["activation"] = static_cast<int64_t>(*call.activation);
    data["inner_scale"] = call.inner_scale;
    data["eps"] = call.eps;
  }
}

// The call as far as it was saved.
Call saved_call(AutogradContext& context, const variable_list& saved) {
  Call call;
  auto next = saved.begin() + 1;
  for (const auto& [tensor, read] : saved_operands(call, {})) *tensor = *next++;
  const auto downs = next + (saved.end() - next) / 2;
  call.a.assign(next, downs);
  call.b.assign(downs, saved.end());
  auto& data = context.saved_data;
  for (size_t i = 0; i < kFlags.size(); ++i)
    call.*kFlags[i] = (data["facts"].toInt() >> (kDifferentiable.size() + i) & 1) != 0;
  if (call.seed.defined()) call.dropout = data["dropout"].toDouble();
  if (data.count("shift") > 0) call.shift = data["shift"].toDouble();
  if (data.count("scale") > 0) {
    const std::vector<double> scale = data["scale"].toDoubleVector();
    call.scale.assign(scale.begin(), scale.end());
  }
  if (call.codebook.table.defined()) call.codebook.format = data["format"].toDimVector();
  if (data.count("activation") > 0) {
    call.activation = static_cast<Activation>(data["activation"].toInt());
    call.inner_scale = data["inner_scale"].toDouble();
    call.eps = data["eps"].toDouble();
  }
  return call;
}

Needs needs_of(const Call& call) {
  Needs needs{.a = std::ranges::any_of(call.a, &Tensor::requires_grad),
              .b = std::ranges::any_of(call.b, &Tensor::requires_grad),
              .recomputes = call.packed || call.activation};
  for (const auto& [tensor, flag] : kDifferentiable) {
    needs.*flag = (call.*tensor).defined() && (call.*tensor).requires_grad();
  }
  return needs;
}

// A factor without its long dimension, which holds no memory.
Tensor outline_of(const Tensor& factor, int64_t long_dim) {
  c10::SymDimVector sizes(factor.sym_sizes().begin(), factor.sym_sizes().end());
  sizes[sizes.size() + long_dim] = 0;
  return factor.new_empty_symint(sizes);
}

Result below_autograd(const Call& call) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  return call_op(call);
}

struct Forward {
  const Call& call;
  Tensor t;
  LateGemm gemm;
};

// Its second output is t. A second derivative reaches x and B through it, so the gradient for A
// needs neither of them saved.
struct Product : torch::autograd::Function<Product> {
  // Compiled autograd may trace this, since the context holds only tensors and plain values.
  static constexpr bool is_traceable = true;

  // The first argument tells the engine what the gradients are for.
  static variable_list forward(AutogradContext* context, at::TensorList /*inputs*/,
                               Forward* given) {
    Call call = given->call;
    const Needs needs = needs_of(call);
    call.keep = call.keep || (needs.reads_t() && !call.activation);
    const auto run = [&] { return below_autograd(call); };
    const bool may_stop = !at::SavedTensorDefaultHooks::get_tls_state().stack.empty();
    const auto [y, t] = may_stop && is_unwatched(call) ? given->gemm.hold_back(run) : run();
    given->t = t;
    variable_list saved{needs.reads_t() ? t : Tensor()};
    for (const auto& [tensor, read] : saved_operands(call, needs))
      saved.push_back(read ? *tensor : Tensor());
    for (const Tensor& up : call.a) saved.push_back(needs.reads_a() ? up : outline_of(up, -2));
    for (const Tensor& down : call.b)
      saved.push_back(needs.reads_b() ? down : outline_of(down, -1));
    context->save_for_backward(std::move(saved));
    save_numbers(call, *context);
    context->set_materialize_grads(false);
    if (!call.keep) return {y};
    if (call.packed || (!needs.x && !needs.b && !needs.middle))
      context->mark_non_differentiable({t});
    return {y, t};
  }

  static variable_list backward(AutogradContext* context, const variable_list& output_gradients) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const Tensor& for_y = output_gradients[0];
    const Tensor for_t = output_gradients.size() > 1 ? output_gradients[1] : Tensor();
    const variable_list saved = context->get_saved_variables();
    const int64_t facts = context->saved_data["facts"].toInt();
    Call call = saved_call(*context, saved);
    if (!call.x.defined()) call.x = for_y.defined() ? for_y : for_t;
    const size_t pairs = call.a.size();
    Needs needs;
    size_t input = 0;
    for (; input < 2 * pairs; ++input)
      (input < pairs ? needs.a : needs.b) |= context->needs_input_grad(input);
    for (size_t i = 0; i < kDifferentiable.size(); ++i) {
      if ((facts >> i & 1) != 0)
        needs.*kDifferentiable[i].needs = context->needs_input_grad(input++);
    }

    const Tensor ranks = call.ranks;
    call = with_ranks_applied(needs.x && for_y.defined() ? with_dense_weight(std::move(call))
                                                         : without_weight(std::move(call)));
    Call first = for_y.defined() ? gradients_of(call, saved[0], for_y, needs) : Call{};
    Call second = for_t.defined() ? gradients_through_t(call, for_t, needs) : Call{};
    if (ranks.defined()) {
      first.ranks = second.ranks = ranks;
      first = with_ranks_applied(first);
      second = with_ranks_applied(second);
    }
    for (Tensors* factors : {&first.a, &first.b, &second.b}) factors->resize(pairs);
    variable_list gradients(first.a.begin(), first.a.end());
    for (size_t i = 0; i < pairs; ++i) gradients.push_back(sum_of(first.b[i], second.b[i]));
    for (size_t i = 0; i < kDifferentiable.size(); ++i) {
      const auto tensor = kDifferentiable[i].tensor;
      if ((facts >> i & 1) != 0) gradients.push_back(sum_of(first.*tensor, second.*tensor));
    }
    gradients.emplace_back();  // For the Forward.
    return gradients;
  }
};

Result with_autograd(const Call& call) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      !call.any_tensor([](const Tensor& tensor) { return tensor._fw_grad(0).defined(); }),
      "lowrank::product has no forward-mode derivative. Call lowrank.matmul or lowrank.linear, "
      "which have.");
  // A program that was decomposed before it came to the exporter holds the ops themselves.
  if (is_traced_for_onnx(call)) return aten_product(call);
  if (!needs_gradients(call)) return below_autograd(call);
  variable_list inputs(call.a.begin(), call.a.end());
  inputs.insert(inputs.end(), call.b.begin(), call.b.end());
  for (const auto& operand : kDifferentiable) {
    if ((call.*operand.tensor).defined()) inputs.push_back(call.*operand.tensor);
  }
  TORCH_CHECK(!call.is_quantized() || !call.weight.requires_grad(),
              "lowrank: a 4-bit weight gets no gradient, but weight.codes requires grad");
  Forward forward{call};
  try {
    const variable_list results = Product::apply(at::TensorList(inputs), &forward);
    forward.gemm.finish();
    return {results[0], call.keep ? results[1] : Tensor()};
  } catch (...) {
    // Checkpointing ends a recomputation by raising while tensors are saved. The node then still
    // holds t itself, and t the node, which would keep the whole graph alive for good.
    if (forward.t.defined()) torch::autograd::impl::set_gradient_edge(forward.t, {});
    throw;
  }
}

}  // namespace

bool needs_gradients(const Call& call) {
  return at::GradMode::is_enabled() && call.any_tensor(std::mem_fn(&Tensor::requires_grad));
}

bool saves_t(const Call& call) {
  return needs_gradients(call) && needs_of(call).reads_t() && !call.activation;
}

TORCH_LIBRARY_IMPL(lowrank, Autograd, library) {
  library.impl("product", TORCH_FN(product_kernel<with_autograd>));
}

}  // namespace lowrank::op
