#include "ops/gpu.h"

#include <ATen/cuda/EmptyTensor.h>
#include <ATen/ops/linear.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

#include "lowrank/dispatch/plan_cache.h"
#include "ops/aten.h"
#include "ops/base_gemm.h"
#include "ops/bind.h"
#include "ops/checks.h"
#include "ops/context.h"
#include "ops/cublas.h"
#include "ops/dropout.h"

namespace lowrank::op {
namespace {

Tensor allocate(const Call& call, bool saved) {
  const c10::SymDimVector sizes = result_sizes(call, saved);
  return at::detail::empty_cuda(C10_AS_INTARRAYREF_SLOW(sizes),
                                saved ? saved_type(call) : call.x.scalar_type(), call.x.device(),
                                std::nullopt);
}

// False if the planner hands the problem over.
bool launch_planned(const Problem& problem, const Shape& shape, Context context) {
  const AnyPlan& plan = cached_plan(shape, context.device);
  if (std::holds_alternative<HandOver>(plan)) return false;
  // The allocator frees in stream order, so this may go as soon as the launch is queued.
  const c10::DataPtr workspace =
      c10::cuda::CUDACachingAllocator::get()->allocate(workspace_bytes(plan));
  context.workspace = workspace.get();
  try {
    launch(problem, shape, plan, context);
  } catch (const CudaError& error) {
    // A context with a few of the GPU's SMs may have no room for a cluster.
    if (!error.is_refusal() || context.device.clusters[0] == 0) throw;
    context.device.clusters = {};
    return launch_planned(problem, shape, context);
  }
  return true;
}

// An index, a weight and slices count rows, so those must be one dimension.
bool needs_flattening(const Call& call, const Tensor& out) {
  const auto one_stride = [](const Tensor& tensor) {
    return !tensor.defined() || tensor.dim() <= 2 || tensor.is_contiguous();
  };
  if (!call.index.defined() && !call.is_layer()) return false;
  return (call.index.defined() && call.index.dim() > 1) || !one_stride(call.x) ||
         !one_stride(call.add) || !one_stride(out);
}

Call flattened(Call call) {
  call.x = as_matrix(call.x);
  if (call.add.defined()) call.add = as_matrix(call.add);
  if (call.index.defined()) call.index = call.index.flatten();
  return call;
}

Result flattened_product(const Call& call, const Tensor& out) {
  const Tensor flat_out = out.defined() ? as_matrix(out) : out;
  const auto [y, saved] = gpu_product(flattened(call), flat_out);
  const auto shaped = [&](const Tensor& tensor, bool is_saved) {
    return tensor.defined() ? tensor.view_symint(result_sizes(call, is_saved)) : tensor;
  };
  if (out.defined() && !flat_out.is_alias_of(out)) out.copy_(shaped(y, false));
  return {out.defined() ? out : shaped(y, false), call.keep ? shaped(saved, true) : Tensor()};
}

// B x comes from a product with only a few rows of A, which is one launch where the rows are
// aligned.
Result through_base_gemm(const BaseGemm& gemm, const Call& call, const Context& context) {
  constexpr int64_t kAlignedRows = kChunkBytes / 2;
  Call down = call;
  down.a = {call.a[0].narrow(0, 0, kAlignedRows)};
  down.weight = down.bias = Tensor();
  down.keep = true;
  const Result result{allocate(call, false), gpu_product(down).saved};
  gemm.launch(view_of(as_matrix(result.saved)), result.y, context);
  return {result.y, call.keep ? result.saved : Tensor()};
}

// Or else the base GEMM is cuBLAS's. Whichever of the two products runs second adds to the first's
// result.
Result base_and_adapter(const Call& call, const Context& context, const Tensor& out) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  if (!out.defined()) {
    const auto gemm = BaseGemm::plan(call, context);
    if (gemm) return through_base_gemm(*gemm, call, context);
  }
  Call adapter = call;
  adapter.weight = Tensor();
  // Past L2's size, cuBLAS adds to y more cheaply. The adapter alone could overflow float16.
  constexpr int64_t kLargeResult = int64_t{32} << 20;
  const bool adapter_first =
      call.x.scalar_type() == at::kBFloat16 && !out.defined() &&
      call.x.numel() * call.weight.size(0) >= kLargeResult * std::max<int64_t>(1, call.x.size(-1));
  if (!call.add.defined() && !adapter_first) {
    adapter.add = at::linear(call.x, call.weight).contiguous();
    return gpu_product(adapter, out.defined() ? out : adapter.add);
  }
  Result result = gpu_product(adapter, out);
  as_matrix(result.y).addmm_(as_matrix(call.x), call.weight.t());
  return result;
}

Tensor slice_by_slice(const Call& call, const Tensor& out) {
  Tensor y = out.defined() ? out : allocate(call, false);
  int64_t first = 0;
  for (size_t slice = 0; slice < call.a.size(); ++slice) {
    const int64_t width = call.a[slice].size(-2);
    gpu_product(slice_of(call, slice, first), y.narrow(-1, first, width));
    first += width;
  }
  return y;
}

Result checked_product(const Call& call) {
  check_op(call);
  return gpu_product(call);
}

}  // namespace

Result gpu_product(const Call& call, const Tensor& out) {
  const c10::cuda::CUDAGuard device(call.x.device());
  if (out.defined()) out.mutable_data_ptr();  // Ends any copy-on-write sharing of its memory.
  if (needs_flattening(call, out)) return flattened_product(call, out);
  const Context context = context_on(call.x.device().index());
  // The layer family does not save B x.
  if (call.keep && call.weight.defined()) return base_and_adapter(call, context, out);
  Result result{out.defined() ? out : allocate(call, false),
                call.keep ? allocate(call, true) : Tensor()};
  BoundProblem bound;
  if (bind(call, result, bound) && launch_planned(bound.problem, shape_of(bound.problem), context))
    return result;
  result = {};
  if (call.weight.defined()) return base_and_adapter(call, context, out);
  if (call.dropout > 0) return with_saved_rescaled(call, gpu_product(with_x_masked(call), out));
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  return call.packed ? Result{slice_by_slice(call, out)} : cublas_product(call, context, out);
}

bool has_bfloat16_gemm(c10::Device device) {
  return context_on(device.index()).device.has_tensor_cores();
}

std::string gpu_explain(const Call& call, c10::Device device) {
  if (needs_flattening(call, {})) return gpu_explain(flattened(call), device);
  const c10::cuda::CUDAGuard guard(device);
  const Context context = context_on(guard.current_device().index());
  const Tensor y = call.x.new_empty_symint(result_sizes(call), call.x.options().device(at::kMeta));
  BoundProblem bound;
  if (!bind(call, {y}, bound)) {
    return std::string("kernel: aten\nreason: ") +
           (call.packed ? "there are too many slices for one launch"
                        : "the batch dimensions do not merge into two");
  }
  const Shape shape = shape_of(bound.problem);
  const AnyPlan& plan = cached_plan(shape, context.device);
  std::string text = lowrank::explain(shape, plan, context);
  if (!std::holds_alternative<HandOver>(plan) || (!call.weight.defined() && call.dropout == 0))
    return text;
  if (const auto gemm = BaseGemm::plan(call, context)) return gemm->describe();
  Call adapter = call;
  adapter.weight = Tensor();
  if (!call.weight.defined()) {
    adapter.dropout = 0;
    adapter.seed = Tensor();
  }
  return text + "\nadapter " + gpu_explain(adapter, device);
}

TORCH_LIBRARY_IMPL(lowrank, CUDA, library) {
  library.impl("product", TORCH_FN(product_kernel<checked_product>));
  library.impl("layer", TORCH_FN(layer_kernel<checked_product>));
}

}  // namespace lowrank::op
