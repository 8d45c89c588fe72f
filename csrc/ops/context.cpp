#include "ops/context.h"

#include <c10/core/CPUAllocator.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>

#include <mutex>

#include "ops/gpu.h"
#include "ops/schedule.h"

namespace lowrank::op {

const Device& facts_of(c10::Device device) {
  static std::array<Device, C10_COMPILE_TIME_MAX_GPUS> devices;
  static std::mutex mutex;
  static std::array<std::atomic<bool>, C10_COMPILE_TIME_MAX_GPUS> known{};
  const auto index = static_cast<size_t>(std::max<c10::DeviceIndex>(0, device.index()));
  if (!known.at(index).load(std::memory_order_acquire)) {
    const std::scoped_lock lock(mutex);
    if (!known[index]) devices[index] = device_facts(static_cast<int>(index));
    known[index].store(true, std::memory_order_release);
  }
  return devices[index];
}

// A program may be traced for a GPU that this machine does not have.
bool has_kernels(c10::Device device) {
  if (is_emulated()) return device.is_cpu();
  return device.is_cuda() &&
         (device.index() >= c10::cuda::device_count() || facts_of(device).has_kernels());
}

Context context_on(c10::Device device) {
  if (is_emulated()) return {facts_of(device), current_schedule()};
  cudaStream_t stream = c10::cuda::getCurrentCUDAStream(device.index()).stream();
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  C10_CUDA_CHECK(cudaStreamIsCapturing(stream, &status));
  return {facts_of(device), current_schedule(), stream, nullptr,
          status == cudaStreamCaptureStatusNone};
}

c10::DataPtr new_workspace(int64_t bytes) {
  if (bytes == 0) return {};
  return is_emulated() ? c10::GetCPUAllocator()->allocate(bytes)
                       : c10::cuda::CUDACachingAllocator::get()->allocate(bytes);
}

}  // namespace lowrank::op
