#include "torch/cuda.h"

#include <ATen/cuda/EmptyTensor.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

#include <mutex>

#include "lowrank/describe.h"
#include "lowrank/launch.h"
#include "lowrank/plan_cache.h"
#include "torch/aten.h"
#include "torch/checks.h"
#include "torch/problem.h"
#include "torch/schedule.h"

namespace lowrank::op {
namespace {

void check_cuda(cudaError_t error) {
  TORCH_CHECK(error == cudaSuccess, "lowrank: CUDA error: ", cudaGetErrorString(error));
}

Device query(c10::DeviceIndex index) {
  Device device;
  const cudaError_t error = query_device(device);
  if (error == cudaErrorNoKernelImageForDevice || error == cudaErrorInvalidDeviceFunction) {
    cudaDeviceProp gpu{};
    check_cuda(cudaGetDeviceProperties(&gpu, index));
    TORCH_CHECK(false, "lowrank: this build has no code for the ", gpu.name, " (sm_", gpu.major,
                gpu.minor, "). Install it again with TORCH_CUDA_ARCH_LIST=", gpu.major, '.',
                gpu.minor, "; the kernels need 7.5 or later.");
  }
  check_cuda(error);
  return device;
}

// The device is the current one.
Target target_on(c10::DeviceIndex index) {
  static std::array<Device, C10_COMPILE_TIME_MAX_GPUS> devices;
  static std::mutex mutex;
  static std::array<std::atomic<bool>, C10_COMPILE_TIME_MAX_GPUS> known{};
  if (!known.at(index).load(std::memory_order_acquire)) {
    const std::scoped_lock lock(mutex);
    if (!known[index]) devices[index] = query(index);
    known[index].store(true, std::memory_order_release);
  }
  cudaStream_t stream = c10::cuda::getCurrentCUDAStream(index).stream();
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check_cuda(cudaStreamIsCapturing(stream, &status));
  return {devices[index], choose_schedule(status != cudaStreamCaptureStatusNone), stream};
}

Tensor allocate(const Call& call, bool kept) {
  const c10::SymDimVector sizes = result_sizes(call, kept);
  return at::detail::empty_cuda(C10_AS_INTARRAYREF_SLOW(sizes),
                                kept ? kept_type(call) : call.x.scalar_type(), call.x.device(),
                                std::nullopt);
}

// cuBLAS in float16, and then one short kernel that mends any vector whose B x overflowed.
std::optional<Result> guarded_product(const Call& call, const Target& target, const Tensor& out) {
  Call without_add = call;
  without_add.add = Tensor();
  const c10::SymDimVector sizes = result_sizes(call, true);
  const Tensor t = project(call, at::kHalf).expand_symint(sizes).contiguous();
  const Tensor narrow = scaled(call, t);
  const Result wide{expand(call, narrow), call.keep ? t.to(at::kFloat) : allocate(call, true)};
  BoundProblem bound;
  if (!bind(without_add, wide, bound)) return std::nullopt;
  Matrix narrow_matrix = bound.problem.kept;
  narrow_matrix.data = narrow.data_ptr();
  narrow_matrix.type = DType::kFloat16;
  check_cuda(launch_guard(bound.problem, narrow_matrix, target));
  return finish(call, wide.y, wide.kept, out);
}

Result library_product(const Call& call, const Target& target, const Tensor& out) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const bool guard = call.a[0].scalar_type() == at::kHalf && !call.index.defined() &&
                     !call.any_tensor([](const Tensor& tensor) {
                       return std::ranges::any_of(tensor.sizes(), [](int64_t size) {
                         return size == 0 || size > kMaxExtent;
                       });
                     });
  std::optional<Result> guarded = guard ? guarded_product(call, target, out) : std::nullopt;
  Result result = guarded ? std::move(*guarded) : aten_product(call, out);
  if (!out.defined()) result.y = result.y.contiguous();
  return result;
}

// False if the planner leaves the problem to cuBLAS.
bool launch_planned(const Problem& problem, const Shape& shape, Target target) {
  const Plan& plan = cached_plan(shape, target.device);
  if (plan.family == Family::kLibrary) return false;
  // The allocator frees in stream order, so this may go as soon as the launch is queued.
  const c10::DataPtr scratch = c10::cuda::CUDACachingAllocator::get()->allocate(plan.scratch_bytes);
  target.scratch = scratch.get();
  const cudaError_t error = launch(problem, shape, plan, target);
  // A context with a few of the GPU's SMs may have no room for a cluster.
  if (error != cudaSuccess && plan.has_clusters()) {
    target.device.clusters = {};
    return launch_planned(problem, shape, target);
  }
  check_cuda(error);
  return true;
}

Result planned_product(const Call& call, const Tensor& out) {
  const Target target = target_on(call.x.device().index());
  Result result{out.defined() ? out : allocate(call, false),
                call.keep ? allocate(call, true) : Tensor()};
  BoundProblem bound;
  if (bind(call, result, bound) && launch_planned(bound.problem, shape_of(bound.problem), target)) {
    return result;
  }
  result = {};
  return library_product(call, target, out);
}

// An index counts rows, so they must be one dimension.
Result indexed_product(const Call& call, const Tensor& out) {
  const int64_t rows = c10::multiply_integers(call.x.sizes().slice(0, call.x.dim() - 1));
  const auto matrix = [&](const Tensor& tensor) {
    return tensor.defined() ? tensor.reshape({rows, tensor.size(-1)}) : tensor;
  };
  Call flat = call;
  flat.x = matrix(call.x);
  flat.add = matrix(call.add);
  flat.index = call.index.flatten();
  const Tensor flat_out = matrix(out);
  const auto [y, kept] = planned_product(flat, flat_out);
  const auto shaped = [&](const Tensor& tensor, bool is_kept) {
    return tensor.defined() ? tensor.view_symint(result_sizes(call, is_kept)) : tensor;
  };
  if (out.defined() && !flat_out.is_alias_of(out)) out.copy_(shaped(y, false));
  return {out.defined() ? out : shaped(y, false), shaped(kept, true)};
}

Result checked_product(const Call& call) {
  check(call);
  return cuda_product(call);
}

}  // namespace

Result cuda_product(const Call& call, const Tensor& out) {
  const c10::cuda::CUDAGuard device(call.x.device());
  if (out.defined()) out.mutable_data_ptr();  // Ends any copy-on-write sharing of its memory.
  const auto one_stride = [](const Tensor& tensor) {
    return !tensor.defined() || tensor.dim() <= 2 || tensor.is_contiguous();
  };
  const bool flat = !call.index.defined() || (call.index.dim() <= 1 && one_stride(call.x) &&
                                              one_stride(call.add) && one_stride(out));
  return flat ? planned_product(call, out) : indexed_product(call, out);
}

std::string cuda_explain(const Call& call, c10::Device device) {
  const c10::cuda::CUDAGuard guard(device);
  const Target target = target_on(guard.current_device().index());
  const Tensor y = call.x.new_empty_symint(result_sizes(call), call.x.options().device(at::kMeta));
  BoundProblem bound;
  if (!bind(call, {y}, bound))
    return "kernel: aten\nreason: the batch dimensions do not merge into two";
  const Shape shape = shape_of(bound.problem);
  const Plan& plan = cached_plan(shape, target.device);
  return describe(shape, plan, launches_of(shape, plan, target.device, target.schedule));
}

TORCH_LIBRARY_IMPL(lowrank, CUDA, library) {
  library.impl("product", TORCH_FN(product_kernel<checked_product>));
}

}  // namespace lowrank::op
