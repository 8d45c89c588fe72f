#include <sstream>

#include "lowrank/blocks/tuning.h"
#include "lowrank/kernels/base_gemm/params.h"

namespace lowrank::base_gemm {
namespace {

struct Costs {
  double step;         // In microseconds.
  double pack;         // Likewise.
  double step_share;   // Our step's time, as a multiple of cuBLAS's.
  double store_steps;  // A tile's store takes as long as so many.
  double cublas_fill;  // It has many tile sizes, and so fills nearly every wave.
  double pass_over_y;  // As a share of the time that its bytes take.
};

constexpr Tuning<Costs> kTunings[] = {{90,
                                       "H200",
                                       {.step = 0.7,
                                        .pack = 6,
                                        .step_share = 1.01,
                                        .store_steps = 2,
                                        .cublas_fill = 0.97,
                                        .pass_over_y = 1.5}}};

// What TMA needs of a half-precision matrix with so many rows and columns.
bool suits_tma(const Layout& layout, int64_t rows, int64_t cols) {
  return layout.contiguous && layout.aligned &&
         layout.line_stride >= (layout.column_major ? rows : cols);
}

bool can_compute(const Shape& shape, const Device& device) {
  constexpr int64_t kMaxSize = 1 << 23;  // So that tiles can be counted in 32 bits.
  constexpr int64_t kMaxRank = 256;
  const auto [least, most] = std::minmax({shape.vectors, shape.n, shape.m});
  const bool is_plain_layer = shape.has_weight && shape.slices == 0 && !shape.indexed &&
                              !shape.has_scales && !shape.has_add && !shape.is_callers_y;
  return is_plain_layer && device.has_wgmma() && device.clusters[1] > 0 &&
         is_half(shape.vector_type) && shape.k >= 1 && shape.k <= kMaxRank && least >= kTileSize &&
         most <= kMaxSize && shape.n * 2 % kChunkBytes == 0 && shape.x.has_rows() &&
         suits_tma(shape.x, shape.vectors, shape.m) && suits_tma(shape.weight, shape.n, shape.m);
}

int64_t tiles_of(const Shape& shape) {
  return ceil_div<int64_t>(shape.vectors, kTileSize) * ceil_div<int64_t>(shape.n, kTileSize);
}

bool beats_cublas(const Shape& shape, const Plan& plan, const Device& device) {
  const Costs& costs = tuned_for(device, kTunings);
  const auto real = [](int64_t value) { return static_cast<double>(value); };
  const double steps = real(shape.m) / kStepCols;
  const double ours =
      real(ceil_div<int64_t>(tiles_of(shape), plan.clusters)) *
      (costs.step_share * steps + real(plan.packed_cols) / kStepCols + costs.store_steps);
  const double outputs = real(shape.vectors * shape.n);
  const double theirs =
      outputs / (kTileSize * kTileSize * device.clusters[1] * costs.cublas_fill) * steps;
  return (ours - theirs) * costs.step + costs.pack <
         costs.pass_over_y * device.microseconds_to_move(4 * outputs);
}

}  // namespace

std::optional<Plan> plan(const Shape& shape, const Device& device) {
  if (!can_compute(shape, device)) return std::nullopt;
  const int64_t cols = packed_limbs(shape.factor_type, shape.k) * round_up(shape.k, kRankMultiple) +
                       (shape.has_bias ? kRankMultiple : 0);
  Plan plan{.clusters = static_cast<int>(std::min<int64_t>(tiles_of(shape), device.clusters[1])),
            .packed_cols = round_up(static_cast<int>(cols), kStepCols)};
  plan.workspace_bytes = (shape.vectors + shape.n) * plan.packed_cols * 2;
  return beats_cublas(shape, plan, device) ? std::optional(plan) : std::nullopt;
}

std::string describe(const Plan& plan) {
  std::ostringstream text;
  text << "base-gemm\nW v + A (B v): tiles of " << kTileSize << " x " << kTileSize << ", on "
       << plan.clusters << " clusters of 2 blocks\nworkspace: " << plan.workspace_bytes << " bytes";
  return text.str();
}

}  // namespace lowrank::base_gemm
