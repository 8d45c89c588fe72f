// Runs a plan on the current device. Nothing here synchronizes or keeps device state.
#pragma once

#include <cuda_runtime_api.h>

#include "lowrank/schedule.h"

namespace lowrank {

// Fails with cudaErrorNoKernelImageForDevice if the build has no code for the current device.
cudaError_t query_device(Device& device);

struct Target {
  Device device;
  Schedule schedule = Schedule::kChained;
  cudaStream_t stream = nullptr;
  void* scratch = nullptr;  // plan.scratch_bytes of device memory, with any contents.
};

// A cooperative launch that the driver refuses runs chained instead.
cudaError_t launch(const Problem& problem, const Shape& shape, const Plan& plan,
                   const Target& target);

// Computes again, in float32, each vector of a float16 problem whose column of `narrow`, the
// float16 diag(middle) B X, is not finite. It writes that vector's part of y and of `kept`.
cudaError_t launch_guard(const Problem& problem, const Matrix& narrow, const Target& target);

}  // namespace lowrank
