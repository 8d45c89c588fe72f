#include <sstream>

#include "lowrank/kernels/many_rows/down.cuh"
#include "lowrank/kernels/many_rows/family.h"
#include "lowrank/kernels/many_rows/large_rank_up.cuh"
#include "lowrank/kernels/many_rows/small_rank_up.cuh"

namespace lowrank::many_rows {
namespace {

template <size_t kRow>
struct Instantiate {
  static constexpr Instance kOne = kInstances[kRow];
  using F = ElementOf<kOne.factor>;
  using X = ElementOf<kOne.x>;

  static const void* handle() {
    if constexpr (kOne.step == Step::kSort) {
      return sort_kernel_handle<kOne.size>();
    } else if constexpr (kOne.step == Step::kSum) {
      return ptx::handle_of<sum_kernel>();
    } else if constexpr (kOne.step == Step::kSave) {
      return ptx::handle_of<save_kernel<F, X>>();
    } else if constexpr (kOne.step == Step::kSmallRankUp) {
      return ptx::handle_of<small_rank_up_kernel<F, X, kOne.size>>();
    } else if constexpr (kOne.step == Step::kLargeRankUp || kOne.step == Step::kStagedUp) {
      return ptx::handle_of<large_rank_up_kernel<F, X, kOne.size, kOne.step == Step::kStagedUp>>();
    } else {
      constexpr DownLoop kLoop = kOne.step == Step::kDown         ? DownLoop::kDirect
                                 : kOne.step == Step::kStagedDown ? DownLoop::kStaged
                                                                  : DownLoop::kWithDropout;
      return ptx::handle_of<down_kernel<F, X, kOne.size, kLoop>>();
    }
  }
};

LaunchShape launch_shape(const Plan& plan, Phase phase, int blocks) {
  return {
      .grid = dim3(std::max(1, blocks), plan.vectors[phase].grid_y, plan.vectors[phase].windows),
      .block = dim3(kGemmThreads),
      .shared_bytes = plan.tiling[phase].shared_bytes,
      .cluster = 1 << plan.tiling[phase].cluster_log2,
      .dependent = true,
      .shared_percent = shared_percent(plan.tiling[kDown], plan.tiling[kUp])};
}

LaunchShape sort_shape(const Plan& plan) {
  const VectorTiling& vectors = plan.vectors[kDown];
  return {.grid = dim3(vectors.windows),
          .block = dim3(vectors.run / kSortItems),
          .shared_bytes = sort_shared_bytes(vectors.run),
          .dependent = true,
          .shared_percent = shared_percent(plan.tiling[kDown], plan.tiling[kUp])};
}

LaunchShape sum_shape(const Shape& shape, const Plan& plan) {
  return {.grid = dim3(ceil_div<int64_t>(shape.vectors * shape.total_rank, 4 * kGemmThreads)),
          .block = dim3(kGemmThreads),
          .dependent = true,
          .shared_percent = shared_percent(plan.tiling[kDown], plan.tiling[kUp])};
}

}  // namespace

std::span<const Kernel> Family::kernels() { return kernel_table<Instantiate, kInstances.size()>(); }

void Family::launch(const Problem& problem, const Shape& shape, const Plan& plan,
                    const Context& context) {
  FactorTable& table = factor_table(problem);
  char* const workspace = static_cast<char*>(context.workspace);
  DownParams down = down_params(problem, shape, plan.tiling[kDown], workspace);
  if (plan.tiling[kUp].stages > 0) down.t.rounded = workspace + plan.rounded_offset;
  UpParams up{.tiling = plan.tiling[kUp],
              .whole_chunks = shape.aligned_result,
              .t = down.t,
              .y = problem.y,
              .saved = problem.saved,
              .saved_rows = static_cast<int>(problem.saved_rows()),
              .epilogue = epilogue_params(problem)};
  if (plan.has_sum_launch) up.t.partials = 1;
  // A thread that only saves T takes two fragments of four ranks.
  const int64_t saving_parts =
      ceil_div<int64_t>(up.tiling.tile_vectors * std::max<int64_t>(1, shape.k), 8 * kGemmThreads);
  int up_blocks = shape.is_down_only() ? table.slices * static_cast<int>(saving_parts) : 0;
  for (const FactorTable::Span& span : std::span(table.span).first(table.slices)) {
    up_blocks += ceil_div(span.rows, up.tiling.tile_rows) << up.tiling.split_k_log2;
  }
  int* order = reinterpret_cast<int*>(workspace + plan.sort_offset);
  const SortedIndex sorted{order, order + problem.vectors};
  const std::array<TileParams, 2> tiles{
      {{plan.vectors[kDown], sorted}, {plan.vectors[kUp], sorted}}};
  if (plan.vectors[kDown].grouping == Grouping::kSorted) {
    launch_kernel(kernels()[plan.sort_instance], sort_shape(plan), context,
                  {&tiles[kDown], &table.index});
  }
  for_each_list_part(problem, table.index, table.pairs, [&] {
    launch_kernel(kernels()[plan.instance[kDown]],
                  launch_shape(plan, kDown, down_blocks(shape, shape.k, down.tiling)), context,
                  {&down, &tiles[kDown], &table});
    if (plan.has_sum_launch)
      launch_kernel(kernels()[kSumInstance], sum_shape(shape, plan), context, {&down.t});
    launch_kernel(kernels()[plan.instance[kUp]], launch_shape(plan, kUp, up_blocks), context,
                  {&up, &tiles[kUp], &table});
  });
}

std::string Family::describe(const Shape& shape, const Plan& plan, const Context& /*context*/) {
  constexpr std::array kGroupings{"runs of neighbours", "each block searches the index",
                                  "sorted by a launch before"};
  const auto& [down, up] = plan.tiling;
  const Grouping grouping = plan.vectors[kDown].grouping;
  std::ostringstream text;
  text << "many-rows\nschedule: chained (" << (plan.has_sum_launch ? "three" : "two")
       << " launches)\nvectors: " << kGroupings.at(static_cast<size_t>(grouping))
       << "\nB v: " << lowrank::describe(down) << "\nA (B v): " << lowrank::describe(up);
  if (grouping == Grouping::kSorted) text << lowrank::describe(sort_shape(plan));
  const auto up_tiles = static_cast<int>(ceil_div<int64_t>(shape.n, up.tile_rows));
  text << lowrank::describe(launch_shape(plan, kDown, down_blocks(shape, shape.k, down)))
       << (plan.has_sum_launch ? lowrank::describe(sum_shape(shape, plan)) : "")
       << lowrank::describe(launch_shape(plan, kUp, up_tiles << up.split_k_log2));
  return text.str();
}

}  // namespace lowrank::many_rows
