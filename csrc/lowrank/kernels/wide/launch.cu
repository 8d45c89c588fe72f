#include "lowrank/kernels/wide/family.h"
#include "lowrank/kernels/wide/kernel.cuh"
#include "lowrank/runtime/tensor_map.h"

namespace lowrank::wide {
namespace {

template <size_t kRow>
struct Instantiate {
  static const void* handle() { return ptx::handle_of<wide_kernel<kRow>>(); }
};

LaunchShape launch_shape(const Plan& plan, Phase phase, const Device& device) {
  const TmaTiling& tiling = plan.tiling[phase];
  return {.grid = dim3(tiling.row_tiles() << tiling.split_log2, tiling.vector_tiles()),
          .block = dim3(tiling.threads + kWarpSize),
          .shared_bytes = requested_bytes(device, phase, tiling),
          .cluster = 1 << tiling.split_log2,
          .dependent = true,
          .shared_percent = 100};
}

// Shifted rows are described as a matrix with kShiftedBoxes of them to a row.
CUtensorMap factor_map(const Matrix& factor, const TmaTiling& tiling, const TmaLoop& loop) {
  const int64_t stride = factor.row_stride;
  if (loop.rows == Rows::kAligned)
    return swizzled_map({factor.data, tiling.rows, tiling.cols, stride}, tiling.tile_rows);
  return plain_map({factor.data, tiling.rows / kShiftedBoxes,
                    (kShiftedBoxes - 1) * stride + tiling.cols, kShiftedBoxes * stride},
                   tiling.tile_rows / kShiftedBoxes, loop.shifted_pitch() / 2);
}

void launch_nonlinearity(const Problem& problem, const Params& given, const Context& context) {
  static const Kernel kernels[] = {{ptx::handle_of<nonlinearity_kernel<BFloat16>>()},
                                   {ptx::handle_of<nonlinearity_kernel<Float16>>()}};
  const NonlinearityParams params{problem.nonlinearity, given.sums,
                                  static_cast<int>(problem.vectors), static_cast<int>(problem.k)};
  launch_kernel(kernels[problem.x.type == DType::kFloat16],
                {.grid = dim3(params.blocks()),
                 .block = dim3(NonlinearityParams::kThreads),
                 .shared_bytes = NonlinearityParams::kSharedBytes,
                 .dependent = true,
                 .shared_percent = 100},
                context, {&params, &given.t});
}

}  // namespace

std::span<const Kernel> Family::kernels() { return kernel_table<Instantiate, kInstances.size()>(); }

void Family::launch(const Problem& problem, const Shape& shape, const Plan& plan,
                    const Context& context) {
  const Matrix& x = problem.x;
  Params params;
  params.x = swizzled_map({x.data, problem.vectors, problem.m, x.col_stride},
                          plan.tiling[kDown].tile_vectors);
  params.t = static_cast<char*>(context.workspace);
  params.padded_rank = plan.padded_rank;
  params.epilogue = epilogue_params(problem);
  params.nonlinearity = problem.nonlinearity;
  auto* const floats = reinterpret_cast<float*>(params.t + plan.sums_offset);
  if (plan.has_middle_launch) params.sums = floats;
  if (plan.squares.runs > 0) params.squares = {floats, plan.squares.runs, plan.squares.run_log2};
  for (const Phase phase : phases_of(shape)) {
    if (phase == kUp && params.sums != nullptr) launch_nonlinearity(problem, params, context);
    const Matrix& factor = problem.factor[phase];
    params.tiling = plan.tiling[phase];
    params.matrix = factor_map(factor, params.tiling, kInstances[plan.instance[phase]]);
    params.row_stride = static_cast<int>(factor.row_stride);
    params.result = phase == kDown ? problem.saved : problem.y;
    launch_kernel(kernels()[plan.instance[phase]], launch_shape(plan, phase, context.device),
                  context, {&params});
  }
}

std::string Family::describe(const Shape& shape, const Plan& plan, const Context& context) {
  if (shape.is_down_only()) {
    return "wide\nschedule: one launch\nB v: " + lowrank::describe(plan.tiling[kDown]) +
           lowrank::describe(launch_shape(plan, kDown, context.device));
  }
  return std::string("wide\nschedule: chained (") + (plan.has_middle_launch ? "three" : "two") +
         " launches)\nB v: " + lowrank::describe(plan.tiling[kDown]) +
         "\nA (B v): " + lowrank::describe(plan.tiling[kUp]) +
         lowrank::describe(launch_shape(plan, kDown, context.device)) +
         lowrank::describe(launch_shape(plan, kUp, context.device));
}

}  // namespace lowrank::wide
