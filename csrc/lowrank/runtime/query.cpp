#include "lowrank/runtime/query.h"

#include <future>

namespace lowrank {
namespace {

// A block that takes all the shared memory has an SM to itself. A size that the device refuses
// counts as none.
void count_clusters(Device& device) {
  const Kernel kernel{empty_kernel_handle()};
  prepare(kernel, device);
  for (int size_log2 = 0; size_log2 <= kMaxClusterLog2; ++size_log2) {
    cudaLaunchAttribute attribute{cudaLaunchAttributeClusterDimension};
    attribute.val.clusterDim = {1U << size_log2, 1, 1};
    const cudaLaunchConfig_t config{dim3(1U << size_log2),
                                    dim3(256),
                                    static_cast<size_t>(device.shared_per_block),
                                    nullptr,
                                    &attribute,
                                    1};
    int count = 0;
    if (cudaOccupancyMaxActiveClusters(&count, kernel.function, &config) != cudaSuccess) break;
    device.clusters[size_log2] = count;
  }
}

cudaFuncAttributes attributes_of_our_code(int major, int minor) {
  cudaFuncAttributes attributes{};
  const cudaError_t code = cudaFuncGetAttributes(&attributes, empty_kernel_handle());
  if (code == cudaErrorNoKernelImageForDevice || code == cudaErrorInvalidDeviceFunction ||
      code == cudaErrorUnsupportedPtxVersion) {
    const std::string number = std::to_string(major) + '.' + std::to_string(minor);
    throw std::runtime_error(
        "lowrank: this build has no code for the GPU, which has compute capability " + number +
        (code == cudaErrorUnsupportedPtxVersion ? ", and the driver is too old for its PTX" : "") +
        ". Install it again with TORCH_CUDA_ARCH_LIST=" + number);
  }
  check_cuda(code);
  return attributes;
}

Device query_in_this_thread(int ordinal) {
  // The caller may be capturing a graph, which would otherwise forbid this thread to load a kernel.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  check_cuda(cudaThreadExchangeStreamCaptureMode(&mode));
  check_cuda(cudaSetDevice(ordinal));
  const auto get = [&](cudaDeviceAttr attribute) {
    int value = 0;
    check_cuda(cudaDeviceGetAttribute(&value, attribute, ordinal));
    return value;
  };
  const int major = get(cudaDevAttrComputeCapabilityMajor);
  const int minor = get(cudaDevAttrComputeCapabilityMinor);
  if (const Device old{.arch = 10 * major + minor}; !old.has_kernels()) return old;
  const cudaFuncAttributes attributes = attributes_of_our_code(major, minor);
  int driver = 0;
  check_cuda(cudaDriverGetVersion(&driver));
  // The clock is in kHz, and each of its cycles moves the bus's width twice.
  const int64_t kilobits =
      int64_t{2} * get(cudaDevAttrMemoryClockRate) * get(cudaDevAttrGlobalMemoryBusWidth);
  // A GPU that shares the host's memory may report no clock.
  constexpr int64_t kMinGigabytes = 50;
  Device device{
      .sms = get(cudaDevAttrMultiProcessorCount),
      .shared_per_sm = get(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
      .shared_per_block = get(cudaDevAttrMaxSharedMemoryPerBlockOptin),
      .arch = attributes.ptxVersion,
      .gigabytes_per_second = static_cast<int>(std::max(kilobits / 8'000'000, kMinGigabytes)),
      .cooperative = get(cudaDevAttrCooperativeLaunch) != 0,
      .sm90a = attributes.maxThreadsPerBlock == kSm90aBlockLimit,
      .has_carveout = driver >= 12050};
  if (device.has_clusters()) count_clusters(device);
  return device;
}

}  // namespace

// A new thread is in the device's primary context. The caller's may be a green one with a few SMs.
Device query_device(int ordinal) {
  return std::async(std::launch::async, query_in_this_thread, ordinal).get();
}

}  // namespace lowrank
