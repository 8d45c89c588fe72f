#include "torch/entry.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/autocast_mode.h>

#include "lowrank/plan.h"
#include "torch/aten.h"
#include "torch/checks.h"
#include "torch/cuda.h"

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
  if (keys.has_any(kWrapped) || (keys.has(DispatchKey::Python) && is_user_subclass(tensor)))
    return true;
  return tensor.layout() != at::kStrided || tensor._fw_grad(0).defined();
}

// Casting float32 factors would cost more than a product that reads them as they are.
bool keeps_float32_factors(const Call& call) {
  const auto is_float = [](const Tensor& factor) { return factor.scalar_type() == at::kFloat; };
  if (!call.x.is_cuda() || call.x.dim() == 0 || !std::ranges::all_of(call.a, is_float) ||
      !std::ranges::all_of(call.b, is_float)) {
    return false;
  }
  if (call.index.defined()) return true;
  const std::optional<int64_t> elements = call.x.sym_numel().maybe_as_int();
  const std::optional<int64_t> length =
      call.x.sym_size(call.rows || call.x.dim() == 1 ? -1 : -2).maybe_as_int();
  return elements && length && *elements <= *length * kTensorVectors;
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
    if (tensor->defined() && tensor->dim() == 0 && tensor->is_cpu())
      *tensor = tensor->to(call.x.device());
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

// Makes one vector a column where the factors are batched, and says whether it did.
bool make_column(Call& call) {
  const auto batched = [](const Tensor& tensor, int64_t own) {
    return tensor.defined() && tensor.dim() > own;
  };
  if (call.rows || call.x.dim() != 1 ||
      !(batched(call.a[0], 2) || batched(call.b[0], 2) || batched(call.middle, 1) ||
        batched(call.diagonal, 1))) {
    return false;
  }
  call.x = call.x.unsqueeze(-1);
  return true;
}

// Its memory holds its values.
bool is_plain(const Tensor& tensor) {
  return (tensor.key_set() & at::kTensorSubclassLike).empty() && !tensor._is_zerotensor();
}

}  // namespace

bool needs_composite(const Call& call) {
  return !has_kernel_type(call.x) ||
         c10::impl::tls_is_dispatch_key_included(DispatchKey::FuncTorchDynamicLayerFrontMode) ||
         call.any_tensor(is_transformed);
}

Result route(const Call& call) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  if (!needs_composite(call)) return call_product(call);
  check(call);
  // In inference mode, tracking a view of a DTensor from outside it fails. Nothing here writes to
  // one.
  const c10::impl::ExcludeDispatchKeyGuard no_views(
      c10::InferenceMode::is_enabled() ? c10::DispatchKeySet(DispatchKey::ADInplaceOrView)
                                       : c10::DispatchKeySet());
  return aten_product(call);
}

Tensor apply(Call call) {
  if (!autocast(call) && !call.rows) check_one_dtype(call);
  adopt_scalars(call);
  const bool column = make_column(call);
  const Tensor y = route(call).y;
  return column ? y.squeeze(-1) : y;
}

void apply_out(Call call, const Tensor& out) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  if (!call.rows) check_one_dtype(call);
  adopt_scalars(call);
  const Tensor target = make_column(call) ? out.unsqueeze(-1) : out;
  check(call);
  const bool plain =
      is_plain(target) && !call.any_tensor([](const Tensor& tensor) { return !is_plain(tensor); });
  check_out(call, target, plain);
  const auto is_lazy = [](const Tensor& tensor) { return tensor.is_neg() || tensor.is_conj(); };
  if (!plain || c10::impl::dispatch_mode_enabled() || is_lazy(target) || call.any_tensor(is_lazy) ||
      needs_composite(call) || is_transformed(target)) {
    target.copy_(route(call).y);
  } else if (kHasKernels && target.is_cuda()) {
    target.unsafeGetTensorImpl()->bump_version();
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    if constexpr (kHasKernels) cuda_product(call, target);
  } else {
    aten_product(call, target);
  }
}

}  // namespace lowrank::op
