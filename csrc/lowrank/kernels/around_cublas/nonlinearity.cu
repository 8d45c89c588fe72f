#include "lowrank/api.h"
#include "lowrank/blocks/nonlinearity.cuh"
#include "lowrank/runtime/launch.h"

namespace lowrank::nonlinearity {
namespace {

__global__ __launch_bounds__(NonlinearityParams::kThreads) void nonlinearity_kernel(
    const __grid_constant__ NonlinearityParams params, const __grid_constant__ Matrix result) {
  params.run([&](int vector, int rank, float value) {
    write<float>(result, times(vector, params.ranks) + rank, value);
  });
}

}  // namespace

void launch(const Problem& problem, const float* sums, void* result, DType type,
            const Context& context) {
  static const Kernel kernel{ptx::handle_of<nonlinearity_kernel>()};
  const NonlinearityParams params{problem.nonlinearity, sums, static_cast<int>(problem.vectors),
                                  static_cast<int>(problem.k)};
  const Matrix to{.data = result, .type = type};
  launch_kernel(kernel,
                {.grid = dim3(params.blocks()),
                 .block = dim3(NonlinearityParams::kThreads),
                 .shared_bytes = NonlinearityParams::kSharedBytes,
                 .dependent = true},
                context, {&params, &to});
}

}  // namespace lowrank::nonlinearity
