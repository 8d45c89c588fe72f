// The planner's choice among the configs.
#include "lowrank/blocks/library_cost.h"
#include "lowrank/kernels/base_gemm/params.h"

namespace lowrank::base_gemm {
namespace {

// In microseconds, unless they are shares.
struct Costs {
  double launch;
  double pack;
  // A step takes as long as the slowest of these five. Lines are those of a stage.
  double wgmma;             // For 64 rows and 256 columns.
  double lines_from_l2;     // For 256, with all SMs busy.
  double lines_into_stage;  // For 256.
  double instructions;
  double turn_of_ring;
  double bytes;  // The share of the time to move W and X.
  double store;  // For 128 rows and 256 columns.
  double adapter_step;
  double float16_step;     // These two add to that.
  double adapter_columns;  // For 256.
};

constexpr Tuning<Costs> kTunings[] = {{90,
                                       "H200",
                                       {.launch = 1.9,
                                        .pack = 3,
                                        .wgmma = 0.348,
                                        .lines_from_l2 = 0.46,
                                        .lines_into_stage = 0.25,
                                        .instructions = 0.104,
                                        .turn_of_ring = 1.38,
                                        .bytes = 1.2,
                                        .store = 2.1,
                                        .adapter_step = 0.6,
                                        .float16_step = 0.39,
                                        .adapter_columns = 0.41}}};

// Those that a cluster's tile has rows of.
double pairs_in_tile(const Shape& shape, const Tiling& tiling) {
  constexpr int64_t kRequestRows = 256;
  if (!shape.indexed) return 1;
  // An engine's large batch is mostly prompts, and each of those is a run.
  const int64_t run =
      shape.has_runs && shape.vectors >= 4 * kRequestRows ? kRequestRows : shape.index_repeat;
  const int rows = std::min(tiling.vectors, tiling.block_rows * (tiling.shares_x ? 1 : 2));
  return std::min(static_cast<double>(shape.groups()), 1 + (rows - 1.0) / static_cast<double>(run));
}

Plan with_time(const Shape& shape, const Device& device, Plan plan) {
  const Costs& costs = tuned_for(device, kTunings);
  const Tiling& tiling = plan.tiling;
  const double rows = tiling.block_rows / 256.0;
  const double cols = kInstances[plan.instance].cols / 256.0;
  const double groups = static_cast<double>(tiling.math_warps) / kGroupWarps;
  const int tiles = tiling.row_tiles * tiling.col_tiles;
  const double waves = ceil_div(tiles, plan.clusters);
  const double busy_share = tiles / (waves * device.clusters[1]);
  const double step = slowest_of(
      {costs.wgmma * groups * cols,
       costs.lines_from_l2 * busy_share * (tiling.shares_x ? rows / 2 + cols : rows + cols / 2),
       costs.lines_into_stage * (rows + cols), costs.instructions,
       costs.turn_of_ring / tiling.stages});
  const double bytes = 2.0 * tiling.m * (tiling.n + tiling.vectors);
  plan.base_microseconds = slowest_of({waves * ceil_div(tiling.m, kStepCols) * step,
                                       costs.bytes * device.microseconds_to_move(bytes)});

  const DType factors = plan.packed_rank > 0 ? packed_type(shape.factor_type) : shape.factor_type;
  const double adapter_steps =
      pairs_in_tile(shape, tiling) *
      static_cast<double>(ceil_div<int64_t>(expected_rank(shape), step_ranks(factors)));
  const double adapter_step = costs.adapter_step + costs.adapter_columns * cols +
                              (factors == DType::kFloat16 ? costs.float16_step : 0);
  plan.microseconds = costs.launch + (plan.packed_rank > 0 ? costs.pack : 0) +
                      plan.base_microseconds +
                      waves * (costs.store * cols * groups / 2 + adapter_steps * adapter_step);
  return plan;
}

}  // namespace

std::optional<Plan> quickest_plan(const Shape& shape, const Device& device,
                                  int shared_bytes_beside) {
  constexpr int kUsefulStages = 12;
  Device room = device;
  if (shared_bytes_beside > 0) room.shared_per_block -= shared_bytes_beside + kGemmHeaderBytes;
  // To share W is quicker, unless it leaves the last block of rows empty.
  const bool may_share_x = ceil_div<int64_t>(shape.vectors, kMaxBlockRows) % 2 == 1;
  std::optional<Plan> best;
  for (const Instance& instance : kInstances) {
    if (instance != Instance{shape.vector_type, instance.cols, shape.weight.column_major} ||
        (shared_bytes_beside > 0 && instance.cols > kMaxOverlappingCols)) {
      continue;
    }
    for (const bool shares_x : {false, true}) {
      if (shares_x && !may_share_x) continue;
      std::optional<Plan> plan;
      for (int stages = kUsefulStages; stages >= 3 && !plan; --stages)
        plan = plan_of(shape, room, {instance.cols, stages, shares_x});
      if (plan) plan = with_time(shape, device, *plan);
      if (plan && (!best || plan->microseconds < best->microseconds)) best = plan;
    }
  }
  return best;
}

}  // namespace lowrank::base_gemm
