#include "lowrank/kernels/generic/family.h"
#include "lowrank/kernels/generic/kernel.cuh"

namespace lowrank::generic {
namespace {

template <size_t kRow>
struct Instantiate {
  static constexpr Instance kOne = kInstances[kRow];
  static const void* handle() { return ptx::handle_of<kernel<ElementOf<kOne.type>, kOne.phase>>(); }
};

LaunchShape launch_shape(const Shape& shape, const Plan& plan, Phase phase) {
  const int64_t tiles = std::max<int64_t>(1, ceil_div<int64_t>(shape.rows(phase), kTileRows));
  const size_t bytes = acc_size_of(shape.factor_type) == 8 ? sizeof(SharedTiles<double>)
                                                           : sizeof(SharedTiles<float>);
  return {.grid = dim3(tiles * (phase == kDown ? plan.split_k : 1), plan.vectors.grid_y,
                       plan.vectors.windows),
          .block = dim3(kThreads),
          .shared_bytes = SharedTiles<float>::kOffset + static_cast<int>(bytes),
          .dependent = true};
}

}  // namespace

std::span<const Kernel> Family::kernels() { return kernel_table<Instantiate, kInstances.size()>(); }

void Family::launch(const Problem& problem, const Shape& shape, const Plan& plan,
                    const Context& context) {
  FactorTable& table = factor_table(problem);
  Params params{.plan = plan,
                .n = static_cast<int>(problem.n),
                .k = static_cast<int>(problem.k),
                .m = static_cast<int>(problem.m),
                .workspace = context.workspace,
                .y = problem.y,
                .epilogue = epilogue_params(problem)};
  for_each_list_part(problem, table.index, table.pairs, [&] {
    for (size_t row = 0; row < kInstances.size(); ++row) {
      if (kInstances[row].type != shape.factor_type) continue;
      params.saved = kInstances[row].phase == kUp ? problem.saved : Matrix{};
      launch_kernel(kernels()[row], launch_shape(shape, plan, kInstances[row].phase), context,
                    {&params, &table});
    }
  });
}

std::string Family::describe(const Shape& shape, const Plan& plan, const Context& /*context*/) {
  return "generic\nschedule: chained (two launches)" +
         lowrank::describe(launch_shape(shape, plan, kDown)) +
         lowrank::describe(launch_shape(shape, plan, kUp));
}

}  // namespace lowrank::generic
