#include "ops/context.h"

#include <c10/cuda/CUDAStream.h>

#include <mutex>

#include "lowrank/runtime/query.h"
#include "ops/schedule.h"

namespace lowrank::op {
namespace {

Device query(c10::DeviceIndex index) try {
  return query_device(index);
} catch (const CudaError& error) {
  if (error.code() != cudaErrorNoKernelImageForDevice &&
      error.code() != cudaErrorInvalidDeviceFunction)
    throw;
  cudaDeviceProp gpu{};
  check_cuda(cudaGetDeviceProperties(&gpu, index));
  TORCH_CHECK(false, "lowrank: this build has no code for the ", gpu.name, " (sm_", gpu.major,
              gpu.minor, "). Install it again with TORCH_CUDA_ARCH_LIST=", gpu.major, '.',
              gpu.minor, "; the kernels need 7.5 or later.");
}

}  // namespace

Context context_on(c10::DeviceIndex index) {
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
  return {devices[index], current_schedule(), stream, nullptr,
          status == cudaStreamCaptureStatusNone};
}

}  // namespace lowrank::op
