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

#include "lowrank/core/device.h"
#include "lowrank/core/schedule.h"

namespace lowrank {

class CudaError : public std::runtime_error {
 public:
  explicit CudaError(cudaError_t code);
  cudaError_t code() const { return code_; }

  // Whether a launch asked for more SMs at once than its context has. Nothing has run then, so a
  // smaller launch may take its place.
  bool is_refusal() const {
    return code_ == cudaErrorCooperativeLaunchTooLarge || code_ == cudaErrorInvalidClusterSize;
  }

 private:
  cudaError_t code_;
};

// Throws CudaError.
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

struct Context {
  Device device;
  Schedule schedule = Schedule::kPdl;
  cudaStream_t stream = nullptr;
  void* workspace = nullptr;  // As much device memory as the plan asks for, with any contents.
  // The call is not being captured into a graph. A product of one launch is then launched as a
  // dependent, which hides the gap between launches. In a graph that costs 0.2 us.
  bool eager = false;
};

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
