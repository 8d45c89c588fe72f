#include "lowrank/kernels/layer/family.h"
#include "lowrank/kernels/layer/kernels.cuh"

namespace lowrank::layer {
namespace {

template <size_t kRow>
struct Instantiate {
  static constexpr Instance kOne = kInstances[kRow];

  static const void* handle() {
    if constexpr (kOne.down) {
      return ptx::handle_of<down_kernel<ElementOf<kOne.factor>, ElementOf<kOne.x>>>();
    } else {
      return ptx::handle_of<
          layer_kernel<ElementOf<kOne.x>, kOne.warp.rows, kOne.warp.vectors, kOne.staged>>();
    }
  }
};

LaunchShape down_shape(const Shape& shape, const Plan& plan) {
  return {.grid = dim3(down_blocks(shape, plan.down), plan.vectors.grid_y),
          .block = dim3(kGemmThreads),
          .shared_bytes = plan.down.shared_bytes,
          .cluster = 1 << plan.down.cluster_log2,
          .dependent = true,
          .shared_percent = shared_percent(plan.down, plan.base)};
}

LaunchShape base_shape(const Shape& shape, const Plan& plan) {
  return {.grid = dim3(ceil_div<int64_t>(shape.n, plan.base.tile_rows) << plan.base.split_k_log2),
          .block = dim3(kGemmThreads + kAdapterThreads),
          .shared_bytes = plan.shared_bytes,
          .cluster = 1 << plan.base.cluster_log2,
          .dependent = true,
          .shared_percent = shared_percent(plan.down, plan.base)};
}

}  // namespace

std::span<const Kernel> Family::kernels() { return kernel_table<Instantiate, kInstances.size()>(); }

void Family::launch(const Problem& problem, const Shape& shape, const Plan& plan,
                    const Context& context) {
  FactorTable& table = factor_table(problem);
  const DownParams down = down_params(problem, shape, plan.down, context.workspace);
  const int first_wave_rows = 2 * kBand * context.device.sms;
  const Params params{
      .tiling = plan.base,
      .weight = {static_cast<const char*>(problem.weight.data),
                 problem.weight.row_stride * size_of(problem.weight.type),
                 static_cast<int>(problem.n),
                 std::min(static_cast<int>(problem.n), first_wave_rows), plan.prefetch_bytes},
      .x = down.x,
      .vector_bytes = down.vector_bytes,
      .cols = down.cols,
      .vectors = static_cast<int>(problem.vectors),
      .steps_log2 = ceil_log2(ceil_div<int64_t>(problem.k, kStepRanks)),
      .terms_offset = plan.terms_offset,
      .t_offset = plan.t_offset,
      .groups_offset = plan.groups_offset,
      .t = down.t,
      .y = problem.y,
      .epilogue = epilogue_params(problem)};
  // The planner takes no list of more than one part.
  for_each_list_part(problem, table.index, table.pairs, [&] {
    launch_kernel(kernels()[plan.down_instance], down_shape(shape, plan), context,
                  {&down, &plan.vectors, &params.weight, &table});
    launch_kernel(kernels()[plan.base_instance], base_shape(shape, plan), context,
                  {&params, &table});
  });
}

std::string Family::describe(const Shape& shape, const Plan& plan, const Context& /*context*/) {
  return "layer\nschedule: chained (two launches)\nB v: " + lowrank::describe(plan.down) +
         "\nW v + A (B v): " + lowrank::describe(plan.base) +
         lowrank::describe(down_shape(shape, plan)) + lowrank::describe(base_shape(shape, plan));
}

}  // namespace lowrank::layer
