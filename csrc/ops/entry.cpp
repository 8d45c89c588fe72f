#include "ops/entry.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/TracerMode.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/_nested_tensor_from_tensor_list.h>
#include <ATen/ops/zeros.h>
#include <ATen/record_function.h>

#include "ops/aten.h"
#include "ops/autograd.h"
#include "ops/checks.h"
#include "ops/dropout.h"
#include "ops/gpu.h"

namespace lowrank::op {
namespace {

using c10::DispatchKey;

bool has_kernel_type(const Tensor& tensor) {
  const at::ScalarType type = tensor.scalar_type();
  return type == at::kFloat || type == at::kBFloat16 || type == at::kHalf || type == at::kDouble;
}

// A C++ autograd function gives torch.func an error, and forward-mode AD silent zeros.
bool is_transformed(const Tensor& tensor) {
  constexpr c10::DispatchKeySet kWrapped(
      {DispatchKey::FuncTorchGradWrapper, DispatchKey::FuncTorchBatched, DispatchKey::Batched});
  const c10::DispatchKeySet keys = tensor.key_set();
  if (keys.has_any(kWrapped) ||
      (keys.has(DispatchKey::Python) && python_hooks().is_user_subclass(tensor)))
    return true;
  return tensor.layout() != at::kStrided || tensor._fw_grad(0).defined();
}

// Casting float32 factors would cost more than a product that reads them as they are.
bool keeps_float32_factors(const Call& call) {
  const auto is_float = [](const Tensor& factor) { return factor.scalar_type() == at::kFloat; };
  if (!call.x.is_cuda() || call.x.dim() == 0 || call.activation ||
      !std::ranges::all_of(call.a, is_float) || !std::ranges::all_of(call.b, is_float)) {
    return false;
  }
  constexpr int64_t kFewVectors = 16;
  if (call.index.defined() || (call.rows && std::ranges::all_of(call.a, has_small_rank)))
    return true;
  const std::optional<int64_t> elements = call.x.sym_numel().maybe_as_int();
  const std::optional<int64_t> length =
      call.x.sym_size(call.rows || call.x.dim() == 1 ? -1 : -2).maybe_as_int();
  return elements && length && *elements <= *length * kFewVectors;
}

bool autocast(Call& call) {
  const c10::DeviceType device = call.x.device().type();
  if (!at::autocast::is_autocast_available(device) || !at::autocast::is_autocast_enabled(device))
    return false;
  const bool keep_factors = keeps_float32_factors(call);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const auto cast = [&](Tensor& tensor) {
    tensor = at::autocast::cached_cast(at::autocast::get_autocast_dtype(device), tensor, device);
  };
  for (Tensor* tensor : {&call.x, &call.middle, &call.diagonal, &call.bias}) cast(*tensor);
  if (!call.is_quantized()) cast(call.weight);
  for (Tensor* tensor : {&call.inner_bias, &call.norm_weight}) {
    if (tensor->defined() && tensor->scalar_type() != at::kFloat) cast(*tensor);
  }
  if (call.add.defined() && call.add.is_floating_point())
    call.add = call.add.to(call.x.scalar_type());
  if (!keep_factors) {
    std::ranges::for_each(call.a, cast);
    std::ranges::for_each(call.b, cast);
  }
  return true;
}

// As in PyTorch's arithmetic, a 0-d tensor may be on the CPU and of another dtype.
void adopt_scalars(Call& call) {
  const auto is_host_number = [&](const Tensor& tensor) {
    return !call.x.is_cpu() && tensor.is_cpu() && tensor.dim() == 0 && !tensor.requires_grad() &&
           !tensor.is_complex() && !at::isTensorSubclassLike(tensor) && !is_transformed(tensor);
  };
  if (call.scales.defined() && is_host_number(call.scales)) {
    call.scale[0] *= std::exchange(call.scales, {}).item<double>();
  }
  if (call.diagonal.defined() && is_host_number(call.diagonal)) {
    call.shift = std::exchange(call.diagonal, {}).item<double>();
  }
  for (Tensor* tensor : {&call.scales, &call.diagonal}) {
    if (!tensor->defined() || tensor->dim() > 0 || !tensor->is_cpu() || call.x.is_cpu()) continue;
    // Adding it to a tensor does not synchronize, as a copy to the device would.
    *tensor = at::zeros({}, tensor->options().device(call.x.device())).add(*tensor);
  }
  if (call.scales.defined() && !call.scales.is_complex() && !has_kernel_type(call.scales) &&
      has_kernel_type(call.x)) {
    call.scales = call.scales.to(at::kDouble);
  }
  if (call.diagonal.defined() && call.diagonal.dim() == 0 &&
      c10::canCast(call.diagonal.scalar_type(), call.x.scalar_type())) {
    call.diagonal = call.diagonal.to(call.a[0].scalar_type());
  }
}

// Everything before the op, but for autocast.
void normalize(Call& call, bool cast) {
  if (!cast && !call.rows) check_one_dtype(call);
  adopt_scalars(call);
  if (call.dropout > 0 && !needs_composite(call)) call.seed = draw_seed(call);
}

// Says whether it made one vector a column. Errors are about the vector as the caller gave it.
bool make_column(Call& call) {
  if (!needs_column(call)) return false;
  check(call);
  call.x = call.x.unsqueeze(-1);
  return true;
}

// A nested tensor of the strided layout has no sizes, but each of its components has.
Tensor apply_to_components(Call call) {
  TORCH_CHECK(call.rows && !call.add.defined() && !call.index.defined(),
              "lowrank: expected a nested input only as the x of a call without add and index");
  std::vector<Tensor> results = call.x.unbind();
  for (Tensor& component : results) {
    call.x = component;
    component = apply(call);
  }
  return at::_nested_tensor_from_tensor_list(results);
}

// Its memory holds its values.
bool is_plain(const Tensor& tensor) {
  return (tensor.key_set() & at::kTensorSubclassLike).empty() && !tensor._is_zerotensor();
}

}  // namespace

bool is_unwatched(const Call& call) {
  return c10::default_included_set.isSupersetOf(
             c10::impl::tls_local_dispatch_key_set().included_) &&
         !call.any_tensor([](const Tensor& tensor) {
           return !is_plain(tensor) || tensor.is_neg() || tensor.is_conj();
         });
}

PythonHooks& python_hooks() {
  static PythonHooks hooks;
  return hooks;
}

std::optional<std::vector<std::string>>& recorded_routes() {
  thread_local std::optional<std::vector<std::string>> routes;
  return routes;
}

bool is_traced_for_onnx(const Call& call) {
  const bool traced = at::tracer::impl::is_dispatch_enabled() ||
                      c10::impl::dispatch_mode_enabled() ||
                      call.x.key_set().has(DispatchKey::Python);
  return traced && python_hooks().is_exporting_to_onnx();
}

bool needs_composite(const Call& call) {
  const bool lacks_mask = call.dropout > 0 && !call.x.is_cpu() && !has_kernels(call.x.device());
  return !has_kernel_type(call.x) || lacks_mask || is_traced_for_onnx(call) ||
         c10::impl::tls_is_dispatch_key_included(DispatchKey::FuncTorchDynamicLayerFrontMode) ||
         call.any_tensor(is_transformed);
}

Result compute(const Call& call) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  if (!needs_composite(call)) return call_op(call);
  check(call);
  // In inference mode, tracking a view of a DTensor from outside it fails. Nothing here writes to
  // one.
  const c10::impl::ExcludeDispatchKeyGuard no_views(
      c10::InferenceMode::is_enabled() ? c10::DispatchKeySet(DispatchKey::ADInplaceOrView)
                                       : c10::DispatchKeySet());
  return aten_product(call);
}

Tensor apply(Call call) {
  if (call.x.is_nested() && call.x.layout() == at::kStrided) return apply_to_components(call);
  if (auto& routes = recorded_routes()) routes->push_back(explain(call, call.x.device()).text);
  normalize(call, autocast(call));
  const bool column = make_column(call);
  Tensor y;
  // The dispatcher takes a microsecond, which is a tenth of a small call. The profiler watches it.
  if (is_unwatched(call) && has_kernels(call.x.device()) && !needs_gradients(call) &&
      !needs_composite(call) && !at::hasCallbacks()) {
    check(call);
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    if constexpr (kHasKernels) y = gpu_product(call).y;
  } else {
    y = compute(call).y;
  }
  return column ? y.squeeze(-1) : y;
}

void apply_out(Call call, const Tensor& out) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  RECORD_FUNCTION("lowrank::product_out", std::vector<c10::IValue>({call.x, out}));
  normalize(call, false);
  check(call);
  const bool plain =
      is_plain(out) && !call.any_tensor([](const Tensor& tensor) { return !is_plain(tensor); });
  check_out(call, out, plain);
  const Tensor target = make_column(call) ? out.unsqueeze(-1) : out;
  if (!plain || !is_unwatched(call) || !is_unwatched({.x = target}) || needs_composite(call) ||
      is_transformed(target)) {
    target.copy_(compute(call).y);
  } else if (has_kernels(target.device())) {
    target.unsafeGetTensorImpl()->bump_version();
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    if constexpr (kHasKernels) gpu_product(call, target);
  } else {
    aten_product(call, target);
  }
}

Explanation explain(Call call, c10::Device device) {
  autocast(call);
  adopt_scalars(call);
  make_column(call);
  check(call);
  const std::string aten = "kernel: aten\nreason: ";
  if (!kHasKernels && device.is_cuda()) return {aten + "lowrank was built without kernels"};
  if (!has_kernels(device)) return {aten + "there are no kernels for " + device.str()};
  if (needs_composite(call))
    return {aten + "the kernels take only plain tensors of real floating-point dtypes"};
  if (call.dropout > 0)
    call.seed = call.x.new_empty({}, call.x.options().dtype(at::kLong).device(at::kMeta));
  call.keep = saves_t(call) && !call.packed;
  if constexpr (kHasKernels) return gpu_explain(call, device);
  return {};
}

}  // namespace lowrank::op
