#include "ops/gpu.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/cuda/EmptyTensor.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/linear.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "ops/aten.h"
#include "ops/bind.h"
#include "ops/checks.h"
#include "ops/context.h"
#include "ops/cublas.h"
#include "ops/dequantize.h"
#include "ops/dropout.h"
#include "ops/factor_copies.h"
#include "ops/late_gemm.h"

namespace lowrank::op {
namespace {

Tensor allocate(const Call& call, bool saved) {
  const c10::SymDimVector sizes = result_sizes(call, saved);
  const at::ScalarType type = saved ? saved_type(call) : call.x.scalar_type();
  if (!call.x.is_cuda()) return call.x.new_empty_symint(sizes, type);
  return at::detail::empty_cuda(C10_AS_INTARRAYREF_SLOW(sizes), type, call.x.device(),
                                std::nullopt);
}

Result new_result(const Call& call, const Tensor& out) {
  return {out.defined() ? out : allocate(call, false), call.keep ? allocate(call, true) : Tensor()};
}

void launch(decltype(launch_adapter) step, int64_t workspace_bytes, const Problem& problem,
            const Route& route, Context context) {
  const c10::DataPtr workspace = new_workspace(workspace_bytes);
  context.workspace = workspace.get();
  step(problem, route, context);
}

Tensor part_for(const Call& slice, const c10::SymInt& first, const Tensor& y) {
  return y.narrow_symint(-1, first, slice.a[0].sym_size(-2));
}

// In a flattened call an entry of the index may stand for a run of rows. ATen needs one for each.
Call with_index_by_row(Call call) {
  if (call.x.dim() == 2 && call.index.numel() > 0)
    call.index = call.index.flatten().repeat_interleave(call.x.size(0) / call.index.numel());
  return call;
}

Result adapter_step(const Route& route, const Call& call, const Tensor& out,
                    const Context& context) {
  if (route.adapter == Adapter::kRounded) {
    const auto [y, saved] = gpu_product(with_rounded_factors(call, &context), out);
    return {y, call.keep ? saved.to(saved_type(call)) : saved};
  }
  if (route.adapter == Adapter::kAten && call.index.defined())
    return library_product(route, with_index_by_row(call), out, context);
  if (route.adapter != Adapter::kKernel && route.adapter != Adapter::kSlices)
    return library_product(route, call, out, context);
  Result result = new_result(call, out);
  if (route.adapter == Adapter::kSlices) {
    for_each_slice(call, [&](const Call& slice, const c10::SymInt& first) {
      gpu_product(slice, part_for(slice, first, result.y));
    });
  } else {
    launch(launch_adapter, route.adapter_workspace_bytes, BoundProblem(call, result), route,
           context);
  }
  return result;
}

void last_gemm(const Route& route, const Call& call, const Result& result, const Context& context) {
  if (route.base == Base::kGemm)
    return launch(launch_base_gemm, route.base_workspace_bytes, BoundProblem(call, result), route,
                  context);
  as_matrix(result.y).addmm_(as_matrix(call.x), call.weight.t());
}

// It will run outside of the op, and so needs the op's guards and its answer to a refusal.
void hold_last_gemm(const Route& route, const Call& call, const Result& result,
                    const Context& context) {
  LateGemm::hold([=] {
    const c10::DeviceGuard device(call.x.device());
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    try {
      last_gemm(route, call, result, context);
    } catch (const LaunchRefused&) {
      result.y.copy_(gpu_product(call).y);
    }
  });
}

// All steps of a route that has several.
Result follow(const Route& route, const Call& call, const Tensor& out, const Context& context) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  if (route.base == Base::kDequantized) return gpu_product(with_dense_weight(call), out);
  if (route.adapter == Adapter::kJoined)
    return gpu_product(with_joined_factors(call, &context), out);
  Call rest = route.base == Base::kGemm   ? down_projection(call)
              : route.base == Base::kNone ? call
                                          : without_weight(call);
  if (route.base == Base::kCublasFirst) {
    const bool takes_bias = call.bias.defined() && call.bias.dtype() == call.x.dtype();
    rest.add = at::linear(call.x, call.weight, takes_bias ? std::exchange(rest.bias, {}) : Tensor())
                   .contiguous();
  }
  if (route.base == Base::kKernelFirst) {
    rest.add = allocate(call, false);
    rest.bias = Tensor();
    launch(launch_base_layer, route.base_workspace_bytes, BoundProblem(call, {rest.add}), route,
           context);
  }
  const Tensor target = route.has_base_first() && !out.defined() ? rest.add : out;

  Result result;
  if (route.masks_x) {
    Call masked = with_x_masked(rest);
    masked.x = masked.x.contiguous();
    result = with_saved_rescaled(rest, adapter_step(route, masked, target, context));
  } else {
    result = adapter_step(route, rest, target, context);
  }

  if (route.base == Base::kGemm) result.y = allocate(call, false);
  if (route.base == Base::kGemm || route.base == Base::kCublasLast)
    (LateGemm::is_wanted() ? hold_last_gemm : last_gemm)(route, call, result, context);
  return {result.y, call.keep ? result.saved : Tensor()};
}

// An index, a weight, slices and a nonlinearity count vectors, so one stride must lead from each to
// the next.
bool needs_flattening(const Call& call, const Tensor& out) {
  const auto one_stride = [](const Tensor& tensor) {
    return !tensor.defined() || tensor.dim() <= 2 || tensor.is_contiguous();
  };
  if (!call.index.defined() && !call.is_layer() && !call.activation) return false;
  return (call.index.defined() && call.index.dim() > 1) || !one_stride(call.x) ||
         !one_stride(call.add) || !one_stride(out);
}

Call flattened(Call call) {
  call.x = as_matrix(call.x);
  if (call.add.defined()) call.add = as_matrix(call.add);
  if (call.index.defined()) call.index = call.index.flatten();
  return call;
}

Result flat_product(const Call& call, const Tensor& out) {
  return with_context(call.x.device(), [&](const Context& context) {
    Result result = new_result(call, out);
    const BoundProblem problem(call, result, out.defined());
    const Route route = lowrank::route(problem, context.device);
    if (!route.is_one_step()) {
      result = {};
      return follow(route, call, out, context);
    }
    launch(launch_adapter, route.adapter_workspace_bytes, problem, route, context);
    return result;
  });
}

Explanation explain_flat(const Call& call, const Tensor& out, const Context& context) {
  const auto outline = [&](bool saved, at::ScalarType type) {
    return call.x.new_empty_symint(result_sizes(call, saved),
                                   call.x.options().dtype(type).device(at::kMeta));
  };
  const Result result{out.defined() ? out : outline(false, call.x.scalar_type()),
                      call.keep ? outline(true, saved_type(call)) : Tensor()};
  const Route route = lowrank::route(BoundProblem(call, result, out.defined()), context.device);
  const auto after = [&](const char* step, const Call& rest) {
    Explanation all = explain_flat(rest, out, context);
    all.text += step;
    return all;
  };
  if (route.adapter == Adapter::kRounded)
    return after(call.a[0].dtype() == call.x.dtype() ? "\nfactors: copied to contiguous rows first"
                                                     : "\nfactors: rounded to bfloat16 first",
                 with_rounded_factors(call, nullptr));
  if (route.adapter == Adapter::kJoined)
    return after("\nfactors: joined into one pair first", with_joined_factors(call, nullptr));
  if (route.base == Base::kDequantized) {
    Call dense = without_weight(call);
    dense.weight = result.y.new_empty({call.codebook.format[0], call.codebook.format[1]},
                                      result.y.options().device(at::kMeta));
    return after("\nweight: dequantized first", dense);
  }
  Explanation all{describe(route, context), route.is_one_step() || route.base == Base::kGemm};
  if (route.adapter != Adapter::kSlices) return all;
  Call rest = call;
  if (route.has_base_first()) rest.add = result.y;
  if (route.base == Base::kKernelFirst) rest.bias = Tensor();
  for_each_slice(rest, [&](const Call& slice, const c10::SymInt& first) {
    const Tensor part = as_matrix(part_for(slice, first, result.y));
    all.text += "\nslice " + explain_flat(flattened(slice), part, context).text;
  });
  return all;
}

Result checked_product(const Call& call) {
  check_op(call);
  if (!call.packed || !call.keep) return gpu_product(call);
  // No kernel saves the B x of several slices.
  std::vector<Tensor> saved;
  for_each_slice(call, [&](const Call& slice, const c10::SymInt& /*first*/) {
    saved.push_back(gpu_product(down_projection(slice)).saved);
  });
  Call alone = call;
  alone.keep = false;
  return {gpu_product(alone).y, at::cat(saved, -1)};
}

void dequantize_on_gpu(const Tensor& codes, const Codebook& codebook, const Tensor& dense) {
  if (!has_kernels(codes.device())) return dequantize_by_aten(codes, codebook, dense);
  const c10::DeviceGuard device(codes.device());
  dequantize::launch(codes.const_data_ptr(), quantization_of(codebook), dense.numel(),
                     dense.data_ptr(), type_of(dense), context_on(codes.device()));
}

void implement_product(torch::Library& library) {
  library.impl("product", TORCH_FN(product_kernel<checked_product>));
}

}  // namespace

Result gpu_product(const Call& call, const Tensor& out) {
  const c10::DeviceGuard device(call.x.device());
  if (out.defined()) out.mutable_data_ptr();  // Ends any copy-on-write sharing of its memory.
  if (!needs_flattening(call, out)) return flat_product(call, out);
  const Tensor flat_out = out.defined() ? as_matrix(out) : out;
  const auto [y, saved] = flat_product(flattened(call), flat_out);
  const Tensor shaped = y.view_symint(result_sizes(call));
  if (out.defined() && !flat_out.is_alias_of(out)) out.copy_(shaped);
  return {out.defined() ? out : shaped,
          call.keep ? saved.view_symint(result_sizes(call, true)) : Tensor()};
}

Explanation gpu_explain(const Call& call, c10::Device device) {
  const c10::DeviceGuard guard(device);
  return explain_flat(needs_flattening(call, {}) ? flattened(call) : call, {},
                      context_on(guard.current_device()));
}

bool has_bfloat16_gemm(c10::Device device) { return facts_of(device).has_tensor_cores(); }

TORCH_LIBRARY_IMPL(lowrank, CUDA, library) {
  implement_product(library);
  library.impl("dequantize", TORCH_FN(dequantize_kernel<dequantize_on_gpu>));
}
TORCH_LIBRARY_IMPL(lowrank, CPU, library) {
  if (is_emulated()) implement_product(library);
}

}  // namespace lowrank::op
