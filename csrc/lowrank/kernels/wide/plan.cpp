#include "lowrank/blocks/library_cost.h"
#include "lowrank/kernels/wide/family.h"

namespace lowrank::wide {
namespace {

bool can_compute(const Shape& shape, const Device& device) {
  const auto& [b, a] = shape.factor;
  return device.has_wgmma() && shape.suits_gemm(device) && shape.is_one_product() &&
         !shape.indexed && shape.factor_type == shape.vector_type && suits_tma(b, shape.m) &&
         suits_tma(shape.x, shape.m) && (shape.is_down_only() || suits_tma(a, shape.k)) &&
         b.aligned && shape.x.aligned && shape.aligned_result;
}

}  // namespace

int find_instance(const Shape& shape, Phase phase, int tile_vectors) {
  const Rows rows = shape.factor[phase].aligned ? Rows::kAligned : Rows::kShifted;
  const auto* found = std::ranges::find_if(kInstances, [&](const TmaLoop& one) {
    return one.takes_t == (phase == kUp) && one.type == shape.factor_type && one.rows == rows &&
           one.vectors >= tile_vectors;
  });
  return static_cast<int>(found - kInstances.begin());
}

// Where the down launch is in the way, two blocks of the up launch would go to one SM and leave
// another idle. So a single wave asks for too much for that.
int requested_bytes(const Device& device, Phase phase, const TmaTiling& tiling) {
  const bool is_spread = phase == kUp && tiling.waves(device) == 1;
  return std::max(tiling.shared_bytes, is_spread ? device.shared_per_sm / 2 : 0);
}

std::optional<TmaTiling> tiling_of(const Shape& shape, const Device& device, Phase phase,
                                   const TmaConfig& config) {
  return make_tma_tiling(config, kInstances.at(find_instance(shape, phase, config.vectors)),
                         {shape.rows(phase), shape.cols(phase), shape.vectors}, device);
}

std::optional<Plan> plan_of(const Shape& shape, const Device& device, const Config& config) {
  if (!can_compute(shape, device)) return std::nullopt;
  Plan plan;
  for (const Phase phase : phases_of(shape)) {
    const std::optional<TmaTiling> tiling = tiling_of(shape, device, phase, config.tile[phase]);
    if (!tiling) return std::nullopt;
    plan.tiling[phase] = *tiling;
    plan.instance[phase] = find_instance(shape, phase, tiling->tile_vectors);
  }
  const TmaLoop& up =
      kInstances[shape.is_down_only() ? find_instance(shape, kUp, kOctet) : plan.instance[kUp]];
  plan.padded_rank = round_up(static_cast<int>(shape.k), up.step_cols());
  plan.workspace_bytes = plan.padded_rank * shape.vectors * up.vector_size();
  // The costs were fitted to large ranks. On an H200, small ones take this much longer.
  plan.microseconds =
      kernel_microseconds(shape, device, plan) * (shape.k <= kMaxSmallRank ? 1.08 : 1);
  plan.sums_offset = plan.workspace_bytes;
  const auto has_room = [&](Phase phase) {
    return plan.tiling[phase].tile_vectors <= kMaxNonlinearVectors;
  };
  // A tile's ranks, and a block's share of them, are whole runs.
  const int run_log2 = std::min(3, plan.tiling[kDown].share_log2);
  const Squares squares{.runs = ceil_div(static_cast<int>(shape.k), 1 << run_log2),
                        .run_log2 = run_log2};
  const bool defers_norm = !shape.has_activation && has_room(kUp) &&
                           squares.runs * plan.tiling[kUp].tile_vectors <= kMaxSquares;
  plan.has_middle_launch =
      (shape.is_nonlinear && !has_room(kDown)) || (shape.has_norm && !defers_norm);
  if (plan.has_middle_launch) {
    constexpr double kLaunchMicroseconds = 3;
    plan.workspace_bytes += shape.k * shape.vectors * int64_t{sizeof(float)};
    plan.microseconds += kLaunchMicroseconds;
  } else if (shape.has_norm) {
    plan.squares = squares;
    plan.workspace_bytes += plan.squares.pitch() * shape.vectors * int64_t{sizeof(float)};
  }
  return plan;
}

std::optional<Plan> Family::plan(const Shape& shape, const Device& device) {
  // With fewer vectors gemv is always quicker, and with more cuBLAS is.
  constexpr int kMinVectors = 4;
  constexpr int kMaxVectors = 1024;
  // The other families are always quicker for the smallest ranks, and for one of their tiles.
  const bool is_thin = shape.k <= kMaxSmallRank && (shape.k <= kBand || shape.vectors <= kBand);
  if (!can_compute(shape, device) || is_thin || shape.vectors < kMinVectors ||
      shape.vectors > kMaxVectors) {
    return std::nullopt;
  }
  const std::optional<Plan> plan = plan_of(shape, device, default_config(shape, device));
  // Between cuBLAS's two products, a nonlinearity takes a launch that overlaps neither. After a
  // norm, float16's guard often has to read A again.
  const double rereading =
      shape.has_norm && shape.factor_type == DType::kFloat16
          ? 2 * device.microseconds_to_move(static_cast<double>(shape.factor_bytes(kUp)))
          : 0;
  const double theirs = large_rank_library_microseconds(shape, device) +
                        library_add_microseconds(shape, device) +
                        (shape.is_nonlinear ? 5 + rereading : 0);
  return plan && plan->microseconds < theirs ? plan : std::nullopt;
}

}  // namespace lowrank::wide
