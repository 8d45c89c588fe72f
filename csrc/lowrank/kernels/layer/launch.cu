#include "lowrank/kernels/layer/family.h"
#include "lowrank/kernels/layer/kernels.cuh"
#include "lowrank/runtime/tensor_map.h"

namespace lowrank::layer {
namespace {

template <size_t kRow>
struct Instantiate {
  static constexpr Instance kOne = kInstances[kRow];

  static const void* handle() {
    if constexpr (kOne.step == Step::kDown) {
      return ptx::handle_of<down_kernel<ElementOf<kOne.factor>, ElementOf<kOne.x>>>();
    } else if constexpr (kOne.step == Step::kDirect) {
      return ptx::handle_of<layer_kernel<ElementOf<kOne.x>, kOne.warp.rows, kOne.warp.vectors>>();
    } else {
      return ptx::handle_of<staged_layer_kernel<kRow>>();
    }
  }
};

LaunchShape down_shape(const Shape& shape, const Plan& plan) {
  return {.grid = dim3(down_blocks(shape, plan.down), plan.vectors.grid_y),
          .block = dim3(kGemmThreads),
          .shared_bytes = plan.down.shared_bytes,
          .cluster = 1 << plan.down.cluster_log2,
          .dependent = true,
          .shared_percent = plan.is_staged() ? 100 : kDirectSharedPercent};
}

LaunchShape base_shape(const Shape& shape, const Plan& plan) {
  if (plan.is_staged()) {
    return {.grid = dim3(plan.staged.blocks()),
            .block = dim3(kStagedThreads),
            .shared_bytes = plan.shared_bytes,
            .cluster = 1 << plan.staged.split_log2,
            .dependent = true,
            .shared_percent = 100};
  }
  return {
      .grid = dim3(ceil_div<int64_t>(shape.n, plan.direct.tile_rows) << plan.direct.split_k_log2),
      .block = dim3(kDirectThreads),
      .shared_bytes = plan.shared_bytes,
      .cluster = 1 << plan.direct.cluster_log2,
      .dependent = true,
      .shared_percent = kDirectSharedPercent};
}

StagedParams staged_params(const Problem& problem, const TmaTiling& tiling,
                           const AdapterParams& adapter) {
  const Matrix& weight = problem.weight;
  const Matrix& x = problem.x;
  return {{swizzled_map({weight.data, problem.n, problem.m, weight.row_stride}, tiling.tile_rows),
           swizzled_map({x.data, problem.vectors, problem.m, x.col_stride}, tiling.tile_vectors),
           tiling},
          problem.y,
          adapter};
}

}  // namespace

std::span<const Kernel> Family::kernels() { return kernel_table<Instantiate, kInstances.size()>(); }

void Family::launch(const Problem& problem, const Shape& shape, const Plan& plan,
                    const Context& context) {
  FactorTable& table = factor_table(problem);
  const DownParams down = down_params(problem, shape, plan.down, context.workspace);
  const int first_wave_rows = 2 * kBand * context.device.sms;
  const Weight weight{static_cast<const char*>(problem.weight.data),
                      problem.weight.row_stride * size_of(problem.weight.type),
                      static_cast<int>(problem.n),
                      std::min(static_cast<int>(problem.n), first_wave_rows), plan.prefetch_bytes};
  const AdapterParams adapter{plan.adapter, down.t, epilogue_params(problem)};
  const auto launch_both = [&](const auto& params) {
    // The planner takes no list of more than one part.
    for_each_list_part(problem, table.index, table.pairs, [&] {
      launch_kernel(kernels()[plan.down_instance], down_shape(shape, plan), context,
                    {&down, &plan.vectors, &weight, &table});
      launch_kernel(kernels()[plan.base_instance], base_shape(shape, plan), context,
                    {&params, &table});
    });
  };
  if (plan.is_staged()) return launch_both(staged_params(problem, plan.staged, adapter));
  launch_both(
      DirectParams{plan.direct, weight, down.x, down.vector_bytes, down.cols, problem.y, adapter});
}

std::string Family::describe(const Shape& shape, const Plan& plan, const Context& /*context*/) {
  return "layer\nschedule: chained (two launches)\nB v: " + lowrank::describe(plan.down) +
         "\nW v + A (B v): " +
         (plan.is_staged() ? lowrank::describe(plan.staged) : lowrank::describe(plan.direct)) +
         lowrank::describe(down_shape(shape, plan)) + lowrank::describe(base_shape(shape, plan));
}

}  // namespace lowrank::layer
