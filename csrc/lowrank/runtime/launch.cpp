#include "lowrank/runtime/launch.h"

#include <array>
#include <sstream>

namespace lowrank {

CudaError::CudaError(cudaError_t code)
    : std::runtime_error(std::string("lowrank: CUDA error: ") + cudaGetErrorString(code)),
      code_(code) {}

void check_cuda(cudaError_t code) {
  if (code == cudaSuccess) return;
  cudaGetLastError();  // The exception has it now.
  if (code == cudaErrorCooperativeLaunchTooLarge || code == cudaErrorInvalidClusterSize)
    throw LaunchRefused(CudaError(code).what());
  throw CudaError(code);
}

void prepare(const Kernel& kernel, const Device& device) {
  int ordinal = 0;
  check_cuda(cudaGetDevice(&ordinal));
  const uint64_t bit = ordinal < 64 ? uint64_t{1} << ordinal : 0;
  if ((kernel.prepared.load(std::memory_order_acquire) & bit) != 0) return;
  check_cuda(cudaFuncSetAttribute(kernel.function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                  device.shared_per_block));
  kernel.prepared.fetch_or(bit, std::memory_order_release);
}

void launch_kernel(const Kernel& kernel, const LaunchShape& shape, const Context& context,
                   std::initializer_list<const void*> parameters) {
  std::array<cudaLaunchAttribute, 4> attributes{};
  unsigned count = 0;
  if (shape.dependent && context.device.has_dependent_launch()) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cooperative) {
    attributes[count].id = cudaLaunchAttributeCooperative;
    attributes[count++].val.cooperative = 1;
  }
  if (shape.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
  }
  // It matters only to launches that overlap.
  if (shape.shared_percent > 0 && context.device.has_dependent_launch() &&
      context.device.has_carveout) {
    attributes[count].id = cudaLaunchAttributePreferredSharedMemoryCarveout;
    attributes[count++].val.sharedMemCarveout = shape.shared_percent;
  }
  prepare(kernel, context.device);
  const cudaLaunchConfig_t config{
      shape.grid,     shape.block,       static_cast<size_t>(shape.shared_bytes),
      context.stream, attributes.data(), count};
  check_cuda(cudaLaunchKernelExC(&config, kernel.function, const_cast<void**>(parameters.begin())));
}

std::string describe(const LaunchShape& shape) {
  std::ostringstream text;
  text << "\nlaunch: " << int64_t{shape.grid.x} * shape.grid.y * shape.grid.z << " blocks of "
       << shape.block.x * shape.block.y << " threads, " << shape.shared_bytes
       << " bytes of shared memory";
  if (shape.cluster > 1) text << ", in clusters of " << shape.cluster;
  return text.str();
}

}  // namespace lowrank
