// Launches a kernel on the current device. Nothing here synchronizes or keeps device state.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>

#include "lowrank/core/context.h"
#include "lowrank/core/device.h"

namespace lowrank {

class CudaError : public std::runtime_error {
 public:
  explicit CudaError(cudaError_t code);
  cudaError_t code() const { return code_; }

 private:
  cudaError_t code_;
};

// Throws LaunchRefused or CudaError.
void check_cuda(cudaError_t code);

struct Kernel {
  const void* function = nullptr;
  mutable std::atomic<uint64_t> prepared{0};  // A bit for each device where it has been launched.
};

// A kernel for each row of a family's table of instances. Instantiate<row>::handle() makes one.
template <template <size_t> class Instantiate, size_t kRows>
std::span<const Kernel> kernel_table() {
  return []<size_t... kRow>(std::index_sequence<kRow...>) {
    static const Kernel table[] = {{Instantiate<kRow>::handle()}...};
    return std::span<const Kernel>(table);
  }(std::make_index_sequence<kRows>());
}

// Raises a kernel's limit on shared memory, once for each device.
void prepare(const Kernel& kernel, const Device& device);

struct LaunchShape {
  dim3 grid;
  dim3 block;
  int shared_bytes = 0;
  int cluster = 1;         // Blocks, along x.
  bool dependent = false;  // PDL: it may start before the kernel ahead of it has ended.
  bool cooperative = false;
  // Two kernels share an SM only if the driver divides its L1 in the same way for both. Launches
  // that are to overlap ask for the same share of it as shared memory. 0 leaves it to the driver.
  int shared_percent = 0;
};

void launch_kernel(const Kernel& kernel, const LaunchShape& shape, const Context& context,
                   std::initializer_list<const void*> parameters);

// A line of explain().
std::string describe(const LaunchShape& shape);

}  // namespace lowrank
