#include "ops/backward.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/stack.h>
#include <torch/library.h>

#include "lowrank/api.h"
#include "ops/entry.h"
#include "ops/gpu.h"

namespace lowrank::op {
namespace {

Call gradient_shapes(const Call& call, const Tensor& /*t*/, const Tensor& gradient,
                     const Needs& needs) {
  return empty_gradients(call, gradient, needs);
}

// A list as float32 stacks of its largest rank, with each pair's scale in its A.
Call stacked(const Call& list) {
  const c10::SymInt rank = result_sizes(list, true).back();
  Call call = list;
  for (int64_t pair = 0; pair < list.pairs(); ++pair) {
    const c10::SymInt own = list.a[pair].sym_size(1);
    call.a[pair] = at::constant_pad_nd_symint(list.a[pair].to(at::kFloat).mul(list.scale_of(pair)),
                                              {0, rank - own});
    call.b[pair] = at::constant_pad_nd_symint(list.b[pair].to(at::kFloat), {0, 0, 0, rank - own});
    if (own == 0) call.index = call.index.masked_fill(call.index.eq(pair), -1);
  }
  call.a = {at::stack(call.a)};
  call.b = {at::stack(call.b)};
  call.scale = {1};
  return call;
}

Call list_gradients(const Call& list, const Tensor& t, const Tensor& gradient, const Needs& needs) {
  const Call stacks =
      call_backward_op(stacked(list), t.defined() ? t.to(at::kFloat) : t, gradient, needs);
  Call result{.x = stacks.x};
  for (int64_t pair = 0; pair < list.pairs(); ++pair) {
    const c10::SymInt rank = list.a[pair].sym_size(1);
    if (needs.a)
      result.a.push_back(stacks.a[0][pair].narrow_symint(1, 0, rank).mul(list.scale_of(pair)));
    if (needs.b) result.b.push_back(stacks.b[0][pair].narrow_symint(0, 0, rank));
  }
  return result;
}

// The kernels take a small rank. Each run of ranks has its own part of both factors' gradients.
Call gradients_by_ranks(const Call& call, const Tensor& t, const Tensor& gradient,
                        const Needs& needs) {
  Call result = composite_gradients(call, t, gradient, {.x = needs.x});
  if (!needs.a && !needs.b) return result;
  std::vector<Tensor> ups;
  std::vector<Tensor> downs;
  for (int64_t first = 0; first < call.a[0].sym_size(-1).expect_int(); first += kMaxSmallRank) {
    const auto part = [&](const Tensor& tensor, int64_t dim) {
      return tensor.defined() ? tensor.slice(dim, first, first + kMaxSmallRank) : tensor;
    };
    Call run = call;
    run.a = {part(call.a[0], -1)};
    run.b = {part(call.b[0], -2)};
    run.weight = Tensor();
    const Call own = call_backward_op(run, part(t, -1), gradient, {.a = needs.a, .b = needs.b});
    if (needs.a) ups.push_back(own.a[0]);
    if (needs.b) downs.push_back(own.b[0]);
  }
  if (needs.a) result.a = {at::cat(ups, -1)};
  if (needs.b) result.b = {at::cat(downs, -2)};
  return result;
}

}  // namespace

bool suits_backward_op(const Call& call, const Tensor& gradient, const Needs& needs) {
  // cuBLAS is quicker for a large rank, unless it would have to multiply every row by every pair.
  const auto suits = [&](const Tensor& up) {
    return has_small_rank(up) || (call.index.defined() && up.sym_size(-1).maybe_as_int());
  };
  return call.rows && has_kernels(gradient.device()) &&
         at::isReducedFloatingType(gradient.scalar_type()) && (needs.a || needs.b || needs.x) &&
         !needs.scales && !at::GradMode::is_enabled() && std::ranges::all_of(call.a, suits) &&
         !needs_composite({.x = gradient}) && !needs_composite(call);
}

Call call_backward_op(const Call& call, const Tensor& t, const Tensor& gradient,
                      const Needs& needs) {
  static const auto op = c10::Dispatcher::singleton()
                             .findSchemaOrThrow("lowrank::linear_backward", "")
                             .typed<decltype(backward_kernel<gradient_shapes>)>();
  if (call.is_list()) return list_gradients(call, t, gradient, needs);
  if (!has_small_rank(call.a[0])) return gradients_by_ranks(call, t, gradient, needs);
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const std::vector<Tensor> results =
      op.call(gradient, call.a[0], call.b[0], call.x, if_defined(t), if_defined(call.weight),
              if_defined(call.scales), if_defined(call.index), if_defined(call.seed), call.scale[0],
              call.dropout, {needs.x, needs.a, needs.b});
  Call gradients;
  auto next = results.begin();
  if (needs.x) gradients.x = *next++;
  if (needs.a) gradients.a = {*next++};
  if (needs.b) gradients.b = {*next++};
  return gradients;
}

Call empty_gradients(const Call& call, const Tensor& gradient, const Needs& needs) {
  const auto resized = [](const Tensor& like, int64_t dim, const c10::SymInt& size) {
    c10::SymDimVector sizes(like.sym_sizes().begin(), like.sym_sizes().end());
    sizes[sizes.size() + dim] = size;
    return like.new_empty_symint(sizes);
  };
  Call gradients;
  if (needs.x) gradients.x = resized(gradient, -1, call.b[0].sym_size(-1));
  if (needs.a) gradients.a = {resized(call.a[0], -2, gradient.sym_size(-1))};
  if (needs.b) gradients.b = {resized(call.b[0], -1, call.x.sym_size(-1))};
  return gradients;
}

TORCH_LIBRARY_IMPL(lowrank, Meta, library) {
  library.impl("linear_backward", TORCH_FN(backward_kernel<gradient_shapes>));
}

}  // namespace lowrank::op
