// The CUDA kernels of the ops that fine-tuning needs besides the products.
#include <ATen/ops/arange.h>
#include <ATen/ops/searchsorted.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

#include <limits>

#include "lowrank/kernels/backward/backward.h"
#include "lowrank/kernels/dropout_mask/dropout_mask.h"
#include "lowrank/kernels/row_norms/row_norms.h"
#include "ops/aten.h"
#include "ops/backward.h"
#include "ops/base_gemm.h"
#include "ops/bind.h"
#include "ops/checks.h"
#include "ops/context.h"
#include "ops/dropout.h"
#include "ops/row_norms.h"

namespace lowrank::op {
namespace {

// As one matrix. A gradient may well be expanded or transposed.
Tensor aligned_rows(const Tensor& rows) {
  const Tensor matrix = as_matrix(rows);
  const bool aligned = matrix.stride(1) == 1 &&
                       matrix.stride(0) * matrix.element_size() % kChunkBytes == 0 &&
                       matrix.storage_offset() * matrix.element_size() % kChunkBytes == 0;
  return aligned ? matrix : matrix.clone(at::MemoryFormat::Contiguous);
}

Matrix vectors_of(const Tensor& rows) { return rows.defined() ? view_of(rows.t()) : Matrix{}; }

Call gradients_on_gpu(const Call& call, const Tensor& t, const Tensor& gradient,
                      const Needs& needs) {
  check_backward(call, t, gradient, needs);
  const c10::cuda::CUDAGuard device(gradient.device());
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const int64_t rows = gradient.numel() / std::max<int64_t>(1, gradient.size(-1));
  Context context = context_on(gradient.device().index());
  if (!backward::beats_cublas(rows, call.a[0].size(-1), type_of(call.a[0]),
                              call.seed.defined() || call.index.defined(), context.device)) {
    return composite_gradients(call, t, gradient, needs);
  }
  const Tensor dy = aligned_rows(gradient);
  const Tensor x = needs.b ? aligned_rows(call.x) : Tensor();
  const Tensor thin = needs.a ? as_matrix(t) : Tensor();
  Call result = empty_gradients(call, gradient, needs);
  backward::Problem problem{.n = dy.size(1),
                            .k = call.a[0].size(-1),
                            .m = needs.b ? x.size(1) : call.b[0].size(-1),
                            .rows = dy.size(0),
                            .pairs = call.index.defined() ? call.pairs() : 1,
                            .factor = {view_of(call.b[0]), view_of(call.a[0])},
                            .dy = vectors_of(dy),
                            .x = vectors_of(x),
                            .t = vectors_of(thin),
                            .scale = call.scale[0],
                            .scales = column_of(call.scales),
                            .dropout = dropout_of(call),
                            .gradient = {needs.b ? result.b[0].data_ptr() : nullptr,
                                         needs.a ? result.a[0].data_ptr() : nullptr},
                            .dx = needs.x ? result.x.data_ptr() : nullptr};
  Tensor order;
  Tensor starts;
  if (call.index.defined() && problem.rows > 0) {
    Tensor sorted;
    // The sort makes a pass for every few bits of its keys.
    const bool is_short = problem.pairs < std::numeric_limits<int16_t>::max();
    const Tensor keys =
        call.index.flatten().clamp(-2, problem.pairs).to(is_short ? at::kShort : at::kLong);
    std::tie(sorted, order) = keys.sort(true, 0, false);
    starts = at::searchsorted(sorted, at::arange(-1, problem.pairs + 1, sorted.options()));
    problem.sorted = {order.const_data_ptr<int64_t>(), starts.const_data_ptr<int64_t>(),
                      static_cast<int>(problem.rows / order.numel())};
  }
  const std::optional<backward::Plan> plan = backward::plan(problem, context.device);
  if (!plan) {
    result = {};
    return composite_gradients(call, t, gradient, needs);
  }
  const bool adds_base = needs.x && call.weight.defined();
  // dx is a layer too: of dy, with the transposes of the weight and of B, and with u for its T.
  const std::optional<BaseGemm> gemm = adds_base && needs.b && call.dropout == 0
                                           ? BaseGemm::plan({.a = {call.b[0].mT()},
                                                             .x = dy,
                                                             .weight = call.weight.t(),
                                                             .scales = call.scales,
                                                             .index = call.index,
                                                             .scale = call.scale},
                                                            context)
                                           : std::nullopt;
  if (gemm) problem.dx = nullptr;
  const c10::DataPtr workspace =
      c10::cuda::CUDACachingAllocator::get()->allocate(plan->workspace_bytes);
  context.workspace = workspace.get();
  backward::launch(problem, *plan, context);
  if (gemm) {
    gemm->launch(transposed(backward::u_in(problem, context)), result.x, context);
  } else if (adds_base) {
    as_matrix(result.x).addmm_(dy, call.weight);
  }
  return result;
}

Tensor mask_on_gpu(const Tensor& seed, c10::SymIntArrayRef sizes, double probability) {
  const c10::cuda::CUDAGuard device(seed.device());
  Tensor mask = empty_mask(seed, sizes);
  dropout_mask::launch(dropout_of({.seed = seed, .dropout = probability}),
                       mask.mutable_data_ptr<bool>(), mask.numel(),
                       context_on(seed.device().index()));
  return mask;
}

Tensor row_norms_on_gpu(const Tensor& weight, const Tensor& a, const Tensor& b, double scale) {
  check_row_norms(weight, a, b);
  const c10::cuda::CUDAGuard device(weight.device());
  const Context context = context_on(weight.device().index());
  const Problem problem{.n = a.size(0),
                        .k = a.size(1),
                        .m = b.size(1),
                        .factor = {view_of(b), view_of(a)},
                        .scale = scale,
                        .weight = view_of(weight)};
  const std::optional<int64_t> count = row_norms::parts_for(problem, context.device);
  if (!count) return squared_row_norms(weight, a, b, scale);
  const Tensor parts = weight.new_empty({*count, problem.n}, weight.options().dtype(at::kFloat));
  row_norms::launch(problem, parts.data_ptr<float>(), context);
  return parts.sum(0);
}

}  // namespace

TORCH_LIBRARY_IMPL(lowrank, CUDA, library) {
  library.impl("squared_row_norms", TORCH_FN(row_norms_on_gpu));
  library.impl("linear_backward", TORCH_FN(backward_kernel<gradients_on_gpu>));
  library.impl("dropout_mask", TORCH_FN(mask_on_gpu));
}

}  // namespace lowrank::op
