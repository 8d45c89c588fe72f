// The CUDA kernels of the ops that fine-tuning needs besides the products.
#include <ATen/ops/arange.h>
#include <ATen/ops/searchsorted.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <limits>

#include "lowrank/api.h"
#include "ops/aten.h"
#include "ops/backward.h"
#include "ops/bind.h"
#include "ops/checks.h"
#include "ops/context.h"
#include "ops/contract.h"
#include "ops/dropout.h"
#include "ops/row_norms.h"

namespace lowrank::op {
namespace {

Matrix vectors_of(const Tensor& rows) { return rows.defined() ? view_of(rows.t()) : Matrix{}; }

// Returns the entries in the order of their pairs, and where each pair's begin.
std::pair<Tensor, Tensor> sorted_entries(const Tensor& index, int64_t pairs,
                                         const Context& context) {
  const Tensor flat = index.flatten();
  if (sort_index::is_short(flat.numel(), pairs)) {
    const Tensor order = flat.new_empty({flat.numel()}, at::kLong);
    const Tensor starts = order.new_empty({pairs + 2});
    sort_index::launch(
        {flat.const_data_ptr(), flat.stride(0), 1, pairs, flat.scalar_type() == at::kLong},
        flat.numel(), order.data_ptr<int64_t>(), starts.data_ptr<int64_t>(), context);
    return {order, starts};
  }
  // The sort makes a pass for every few bits of its keys.
  const at::ScalarType type = pairs < std::numeric_limits<int8_t>::max()    ? at::kChar
                              : pairs < std::numeric_limits<int16_t>::max() ? at::kShort
                                                                            : at::kLong;
  const Tensor keys = flat.clamp(-2, pairs).to(type);
  const auto [sorted, order] = keys.sort(true, 0, false);
  return {order, at::searchsorted(sorted, at::arange(-1, pairs + 1, sorted.options()))};
}

Call routed_gradients(const Call& call, const Tensor& t, const Tensor& gradient, const Needs& needs,
                      Context context) {
  Tensor dy = as_matrix(gradient);
  Tensor x = needs.b ? as_matrix(call.x) : Tensor();
  const Tensor flat_t = needs.a ? as_matrix(t) : Tensor();
  Call result = empty_gradients(call, gradient, needs);
  BackwardProblem problem{.n = dy.size(1),
                          .k = call.a[0].size(-1),
                          .m = needs.b ? x.size(1) : call.b[0].size(-1),
                          .vectors = dy.size(0),
                          .pairs = call.index.defined() ? call.pairs() : 1,
                          .factor = {view_of(call.b[0]), view_of(call.a[0])},
                          .weight = view_of(call.weight),
                          .dy = vectors_of(dy),
                          .x = vectors_of(x),
                          .t = vectors_of(flat_t),
                          .scale = call.scale[0],
                          .scales = column_of(call.scales),
                          .dropout = dropout_of(call),
                          .indexed = call.index.defined(),
                          .gradient = {needs.b ? result.b[0].data_ptr() : nullptr,
                                       needs.a ? result.a[0].data_ptr() : nullptr},
                          .dx = needs.x ? result.x.data_ptr() : nullptr};
  const BackwardRoute route = lowrank::route(problem, context.device);
  if (!route.by_kernels) {
    result = {};
    return composite_gradients(call, t, gradient, needs);
  }
  if (route.copies_dy) problem.dy = vectors_of(dy = dy.clone(at::MemoryFormat::Contiguous));
  if (route.copies_x) problem.x = vectors_of(x = x.clone(at::MemoryFormat::Contiguous));
  Tensor order;
  Tensor starts;
  if (problem.indexed) {
    std::tie(order, starts) = sorted_entries(call.index, problem.pairs, context);
    problem.sorted = {order.const_data_ptr<int64_t>(), starts.const_data_ptr<int64_t>(),
                      static_cast<int>(problem.vectors / order.numel())};
  }
  const c10::DataPtr workspace = new_workspace(route.workspace_bytes);
  context.workspace = workspace.get();
  launch_backward(problem, route, context);
  if (route.base == Base::kCublasLast) as_matrix(result.x).addmm_(dy, call.weight);
  return result;
}

Call gradients_on_gpu(const Call& call, const Tensor& t, const Tensor& gradient,
                      const Needs& needs) {
  check_backward(call, t, gradient, needs);
  const c10::DeviceGuard device(gradient.device());
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  return with_context(gradient.device(), [&](const Context& context) {
    return routed_gradients(call, t, gradient, needs, context);
  });
}

Tensor mask_on_gpu(const Tensor& seed, c10::SymIntArrayRef sizes, double probability) {
  const c10::DeviceGuard device(seed.device());
  Tensor mask = empty_mask(seed, sizes);
  dropout_mask::launch(dropout_of({.seed = seed, .dropout = probability}),
                       mask.mutable_data_ptr<bool>(), mask.numel(), context_on(seed.device()));
  return mask;
}

Tensor row_norms_on_gpu(const Tensor& weight, const Tensor& a, const Tensor& b, double scale) {
  check_row_norms(weight, a, b);
  const c10::DeviceGuard device(weight.device());
  const Context context = context_on(weight.device());
  // At a large rank the arithmetic is cuBLAS's, and the kernel takes only the weight.
  const bool is_large = a.size(1) > kMaxSmallRank;
  const Problem problem{.n = a.size(0),
                        .k = is_large ? 0 : a.size(1),
                        .m = b.size(1),
                        .factor = {view_of(b), view_of(a)},
                        .scale = scale,
                        .weight = view_of(weight)};
  const std::optional<int64_t> count = row_norms::parts_for(problem, context.device);
  if (!count) return squared_row_norms(weight, a, b, scale);
  const Tensor parts = weight.new_empty({*count, problem.n}, weight.options().dtype(at::kFloat));
  row_norms::launch(problem, parts.data_ptr<float>(), context);
  return is_large ? with_adapter(parts.sum(0), weight, a, b, scale) : parts.sum(0);
}

Tensor contract_on_gpu(const Tensor& vectors, const Tensor& ranks, bool flip) {
  TORCH_CHECK_VALUE(
      vectors.scalar_type() == at::kHalf && ranks.scalar_type() == at::kFloat &&
          vectors.device() == ranks.device() && vectors.dim() == ranks.dim() && ranks.dim() >= 2 &&
          vectors.sizes().slice(0, ranks.dim() - 1) == ranks.sizes().slice(0, ranks.dim() - 1),
      "lowrank: expected float16 vectors (..., rows, n) and float32 ranks (..., rows, k) on one "
      "device, but got ",
      vectors.toString(), vectors.sizes(), " and ", ranks.toString(), ranks.sizes());
  const c10::DeviceGuard device(vectors.device());
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  Tensor result = empty_contraction(vectors, ranks, flip);
  if (vectors.numel() == 0 || ranks.numel() == 0) return result.zero_();
  const Tensor stack = ranks.reshape({-1, ranks.size(-2), ranks.size(-1)});
  const fp16_fit::Sizes sizes{stack.size(0), stack.size(1), vectors.size(-1), stack.size(2), flip};
  const Context context = context_on(vectors.device());
  const Tensor fitted = vectors.new_empty(ranks.sizes());
  const Tensor excess = ranks.new_empty({sizes.batch, sizes.k});
  fp16_fit::launch_fit(sizes, view_of(stack), fitted.data_ptr(), excess.data_ptr<float>(), context);
  const Tensor sums = contract_to_float(vectors, fitted, flip);
  fp16_fit::launch_restore(sizes, sums.const_data_ptr<float>(), excess.const_data_ptr<float>(),
                           result.data_ptr(), context);
  return result;
}

void implement_training(torch::Library& library) {
  library.impl("contract_to_float16", TORCH_FN(contract_on_gpu));
  library.impl("squared_row_norms", TORCH_FN(row_norms_on_gpu));
  library.impl("linear_backward", TORCH_FN(backward_kernel<gradients_on_gpu>));
}

}  // namespace

TORCH_LIBRARY_IMPL(lowrank, CUDA, library) {
  implement_training(library);
  library.impl("dropout_mask", TORCH_FN(mask_on_gpu));
}
TORCH_LIBRARY_IMPL(lowrank, CPU, library) {
  if (is_emulated()) implement_training(library);
}

}  // namespace lowrank::op
