#include <sstream>

#include "lowrank/kernels/thin/family.h"
#include "lowrank/kernels/thin/kernel.cuh"

namespace lowrank::thin {
namespace {

template <size_t kRow>
struct Instantiate {
  static constexpr ThinInstance kOne = kInstances[kRow];

  static const void* handle() {
    return ptx::handle_of<thin_kernel<ElementOf<kOne.factor>, ElementOf<kOne.x>, kOne.ranks>>();
  }
};

LaunchShape launch_shape(const Shape& shape, const Plan& plan, const Context& context) {
  return {.grid = dim3(std::max<int64_t>(1, shape.slices) << plan.tiling.cluster_log2, plan.grid_y,
                       plan.windows),
          .block = dim3(kThreads),
          .shared_bytes = plan.shared_bytes,
          .cluster = 1 << plan.tiling.cluster_log2,
          .dependent = context.eager};
}

}  // namespace

std::span<const Kernel> Family::kernels() { return kernel_table<Instantiate, kInstances.size()>(); }

void Family::launch(const Problem& problem, const Shape& shape, const Plan& plan,
                    const Context& context) {
  FactorTable& table = factor_table(problem);
  const Params params{.tiling = plan.tiling,
                      .cols = static_cast<int>(problem.m),
                      .saved_rows = static_cast<int>(problem.saved_rows()),
                      .x = static_cast<const char*>(problem.x.data),
                      .vector_bytes = problem.x.col_stride * size_of(problem.x.type),
                      .y = problem.y,
                      .dropout = problem.dropout,
                      .epilogue = epilogue_params(problem),
                      .saved = problem.saved};
  // The planner takes no list of more than one part.
  for_each_list_part(problem, table.index, table.pairs, [&] {
    launch_kernel(kernels()[plan.instance], launch_shape(shape, plan, context), context,
                  {&params, &table});
  });
}

std::string Family::describe(const Shape& shape, const Plan& plan, const Context& context) {
  const Tiling& tiling = plan.tiling;

  std::ostringstream text;
  text << "thin\nschedule: one plain launch\nvectors: "
       << (tiling.counts ? "each block counts the index" : "runs of neighbours")
       << "\nA (B v): tiles of " << tiling.tile_vectors.value << " vectors, in "
       << int{tiling.stages} << " stages" << lowrank::describe(launch_shape(shape, plan, context));
  return text.str();
}

}  // namespace lowrank::thin
