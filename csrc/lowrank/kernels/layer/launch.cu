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
      return ptx::handle_of<layer_kernel<kRow>>();
    } else {
      return ptx::handle_of<staged_layer_kernel<kRow>>();
    }
  }
};

int shared_percent(const Shape& shape, const Plan& plan) {
  return plan.is_staged() || !shape.has_weight ? 100
         : shape.is_quantized()                ? 70
                                               : kDirectSharedPercent;
}

LaunchShape down_shape(const Shape& shape, const Plan& plan) {
  return {.grid = dim3(down_blocks(shape, expected_rank(shape), plan.down), plan.vectors.grid_y,
                       plan.vectors.windows),
          .block = dim3(kGemmThreads),
          .shared_bytes = plan.down.shared_bytes,
          .cluster = 1 << plan.down.cluster_log2,
          .dependent = true,
          .shared_percent = shared_percent(shape, plan)};
}

LaunchShape base_shape(const Shape& shape, const Plan& plan) {
  const bool staged = plan.is_staged();
  const int tile_rows = staged ? plan.staged.tile_rows : plan.direct.tile_rows;
  const int split_log2 = staged ? plan.staged.split_log2 : plan.direct.split_k_log2;
  return {.grid = dim3(ceil_div<int64_t>(shape.n, tile_rows) << split_log2,
                       ceil_div(plan.adapter.vectors, plan.adapter.tile_vectors)),
          .block = dim3(staged ? kStagedThreads : kDirectThreads),
          .shared_bytes = plan.shared_bytes,
          .cluster = 1 << split_log2,
          .dependent = true,
          .shared_percent = shared_percent(shape, plan)};
}

void list_tables(const Quantization& format, Weight& weight) {
  const auto add = [&](const void* table, int bytes) {
    for (int at = 0; table != nullptr && at < bytes; at += kCacheLineBytes)
      weight.tables.at(weight.table_lines++) = static_cast<const char*>(table) + at;
  };
  add(format.table, 16 * sizeof(float));
  add(format.scale_table, 256 * sizeof(float));
  add(format.offset.data, 1);
}

// To TMA, four codes are one element.
TmaParams tma_params(const Problem& problem, const Shape& shape, const TmaTiling& tiling) {
  const Matrix& x = problem.x;
  return {swizzled_map({problem.weight.data, problem.n, weight_row_bytes(shape, problem.m) / 2,
                        weight_row_bytes(shape, problem.weight.row_stride) / 2},
                       tiling.tile_rows),
          swizzled_map({x.data, problem.vectors, problem.m, x.col_stride}, tiling.tile_vectors),
          tiling};
}

}  // namespace

std::span<const Kernel> Family::kernels() { return kernel_table<Instantiate, kInstances.size()>(); }

void Family::launch(const Problem& problem, const Shape& shape, const Plan& plan,
                    const Context& context) {
  FactorTable& table = factor_table(problem);
  DownParams down = down_params(problem, shape, plan.down, context.workspace);
  down.rank_tiles = rank_tiles(expected_rank(shape), plan.down);
  if (!shape.has_weight) {
    const bool is_rounded = problem.saved.type == DType::kBFloat16;
    down.t = {.data = is_rounded ? nullptr : static_cast<float*>(problem.saved.data),
              .pitch = static_cast<int>(problem.saved.col_stride),
              .rounded = is_rounded ? problem.saved.data : nullptr};
    down.is_saved = true;
  }
  const int first_wave_rows = 2 * kBand * context.device.sms;
  Weight weight{static_cast<const char*>(problem.weight.data),
                weight_row_bytes(shape, problem.weight.row_stride), static_cast<int>(problem.n),
                std::min(static_cast<int>(problem.n), first_wave_rows), plan.prefetch_bytes};
  if (shape.is_quantized()) list_tables(problem.quantization, weight);
  const AdapterParams adapter{plan.adapter, down.t, static_cast<int>(problem.saved_rows()),
                              epilogue_params(problem), problem.saved};
  const QuantizedParams quantized{problem.quantization, weight.rows, down.cols, plan.table_offset};
  const auto launch_both = [&](const auto& params) {
    // The planner takes no list of more than one part.
    for_each_list_part(problem, table.index, table.pairs, [&] {
      launch_kernel(kernels()[plan.down_instance], down_shape(shape, plan), context,
                    {&down, &plan.vectors, &weight, &table});
      if (!shape.has_weight) return;
      launch_kernel(kernels()[plan.base_instance], base_shape(shape, plan), context,
                    {&params, &table});
    });
  };
  if (plan.is_staged())
    return launch_both(
        StagedParams{tma_params(problem, shape, plan.staged), problem.y, adapter, quantized});
  launch_both(DirectParams{plan.direct, weight, down.x, down.vector_bytes, down.cols, problem.y,
                           adapter, quantized});
}

std::string Family::describe(const Shape& shape, const Plan& plan, const Context& /*context*/) {
  if (!shape.has_weight) {
    return "layer\nschedule: beside the next launch\nB v: " + lowrank::describe(plan.down) +
           lowrank::describe(down_shape(shape, plan));
  }
  return "layer\nschedule: chained (two launches)\nB v: " + lowrank::describe(plan.down) +
         "\nW v + A (B v): " + (shape.is_quantized() ? "4-bit W, " : "") +
         (plan.is_staged() ? lowrank::describe(plan.staged) : lowrank::describe(plan.direct)) +
         lowrank::describe(down_shape(shape, plan)) + lowrank::describe(base_shape(shape, plan));
}

}  // namespace lowrank::layer
