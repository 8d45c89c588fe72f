#include "lowrank/kernels/small_batch/family.h"
#include "lowrank/kernels/small_batch/kernel.cuh"

namespace lowrank::small_batch {
namespace {

template <size_t kRow>
struct Instantiate {
  static constexpr Instance kOne = kInstances[kRow];
  static const void* handle() {
    return ptx::handle_of<kernel<ElementOf<kOne.type>, kOne.vectors>>();
  }
};

LaunchShape launch_shape(const Shape& shape, const Plan& plan, const Context& context) {
  // Among eager calls a dependent launch hides the gap between launches. In a graph it costs 0.2
  // us.
  return {.grid = dim3(ceil_div<int64_t>(shape.batch, plan.problems)),
          .block = dim3(kThreads),
          .shared_bytes = plan.shared_bytes,
          .dependent = context.eager};
}

}  // namespace

std::span<const Kernel> Family::kernels() { return kernel_table<Instantiate, kInstances.size()>(); }

void Family::launch(const Problem& problem, const Shape& shape, const Plan& plan,
                    const Context& context) {
  const Params params{plan, problem, epilogue_params(problem)};
  launch_kernel(kernels()[plan.instance], launch_shape(shape, plan, context), context, {&params});
}

std::string Family::describe(const Shape& shape, const Plan& plan, const Context& context) {
  return "small-batch\nschedule: one plain launch\npacking: " + std::to_string(plan.problems) +
         " problems a block" + lowrank::describe(launch_shape(shape, plan, context));
}

}  // namespace lowrank::small_batch
