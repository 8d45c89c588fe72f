#include <cstdlib>

#include "lowrank/runtime/launch.h"
#include "stale_memory.h"

namespace lowrank::testing {
namespace {

__global__ void fill_kernel(int count) {
  extern __shared__ unsigned shared[];
  volatile unsigned* kept = shared;
  for (int i = static_cast<int>(threadIdx.x); i < count; i += 1024) kept[i] = 0xffffffffU;
  __nanosleep(2000);  // So that no SM takes two blocks while another takes none.
}

}  // namespace

void fill_shared_memory_with_nan(const Device& device) {
  // racecheck would spend nearly all of its time on these writes.
  if (std::getenv("LOWRANK_TEST_RACECHECK") != nullptr) return;
  static const Kernel kernel{reinterpret_cast<const void*>(fill_kernel)};
  const int count = device.shared_per_block / 4;
  launch_kernel(
      kernel,
      {.grid = dim3(device.sms), .block = dim3(1024), .shared_bytes = device.shared_per_block},
      {device}, {&count});
}

}  // namespace lowrank::testing
