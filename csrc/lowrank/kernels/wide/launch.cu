#include <sstream>

#include "lowrank/kernels/wide/family.h"
#include "lowrank/kernels/wide/kernel.cuh"
#include "lowrank/runtime/tensor_map.h"

namespace lowrank::wide {
namespace {

template <size_t kRow>
struct Instantiate {
  static const void* handle() { return ptx::handle_of<wide_kernel<kRow>>(); }
};

LaunchShape launch_shape(const Tiling& tiling) {
  return {.grid = dim3(tiling.row_tiles() << tiling.split_log2, tiling.vector_tiles()),
          .block = dim3(tiling.threads + kWarpSize),
          .shared_bytes = tiling.shared_bytes,
          .cluster = 1 << tiling.split_log2,
          .dependent = true,
          .shared_percent = 100};
}

// Shifted rows are described as a matrix with kBoxes of them to a row.
CUtensorMap factor_map(const Matrix& factor, const Tiling& tiling, const Instance& instance) {
  const int64_t stride = factor.row_stride;
  if (instance.rows == Rows::kAligned)
    return swizzled_map({factor.data, tiling.rows, tiling.cols, stride}, tiling.tile_rows);
  return plain_map(
      {factor.data, tiling.rows / kBoxes, (kBoxes - 1) * stride + tiling.cols, kBoxes * stride},
      tiling.tile_rows / kBoxes, instance.shifted_pitch() / 2);
}

}  // namespace

std::span<const Kernel> Family::kernels() { return kernel_table<Instantiate, kInstances.size()>(); }

void Family::launch(const Problem& problem, const Shape& /*shape*/, const Plan& plan,
                    const Context& context) {
  const Matrix& x = problem.x;
  Params params{.x = swizzled_map({x.data, problem.vectors, problem.m, x.col_stride},
                                  plan.tiling[kDown].tile_vectors),
                .padded_rank = plan.padded_rank,
                .t = static_cast<char*>(context.workspace),
                .epilogue = epilogue_params(problem)};
  for (const Phase phase : {kDown, kUp}) {
    params.tiling = plan.tiling[phase];
    params.factor = factor_map(problem.factor[phase], params.tiling, kInstances[plan.instance[phase]]);
    params.row_stride = static_cast<int>(problem.factor[phase].row_stride);
    params.result = phase == kDown ? problem.saved : problem.y;
    launch_kernel(kernels()[plan.instance[phase]], launch_shape(params.tiling), context, {&params});
  }
}

std::string Family::describe(const Shape& /*shape*/, const Plan& plan, const Context& /*context*/) {
  std::ostringstream text;
  text << "wide\nschedule: chained (two launches)";
  for (const Phase phase : {kDown, kUp}) {
    const Tiling& tiling = plan.tiling[phase];
    text << (phase == kDown ? "\nB v" : "\nA (B v)") << ": tiles of " << tiling.tile_rows
         << " rows x " << tiling.tile_vectors << " vectors, split-K " << (1 << tiling.split_log2)
         << ", in " << tiling.stages << " stages";
  }
  for (const Tiling& tiling : plan.tiling) text << lowrank::describe(launch_shape(tiling));
  return text.str();
}

}  // namespace lowrank::wide
