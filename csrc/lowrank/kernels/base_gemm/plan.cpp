#include <sstream>

#include "lowrank/blocks/sm90_tiling.h"
#include "lowrank/kernels/base_gemm/params.h"

namespace lowrank::base_gemm {
namespace {

bool can_compute(const Shape& shape, const Device& device) {
  constexpr int64_t kMaxSize = 1 << 20;  // So that tiles can be counted in 32 bits.
  Layout weight_lines = shape.weight;
  weight_lines.column_major = false;
  const bool has_base = shape.has_weight && !shape.is_quantized() && shape.weight.aligned &&
                        suits_tma(weight_lines, shape.weight.column_major ? shape.n : shape.m) &&
                        shape.x.aligned && suits_tma(shape.x, shape.m);
  // Only one A is ever packed.
  const bool has_adapters = shape.k >= 1 && shape.k <= kMaxRank && shape.slices <= kMaxSlices &&
                            !shape.sums_slices &&
                            shape.pairs <= (shape.is_list ? kMaxListedPairs : kMaxStackedPairs) &&
                            (shape.has_tidy_ranks || (!shape.indexed && shape.slices == 0));
  const auto [least, most] = std::minmax({shape.vectors, shape.n, shape.m});
  return has_base && has_adapters && device.has_wgmma() && device.clusters[1] > 0 &&
         shape.suits_gemm(device) && shape.aligned_result && !shape.has_add &&
         !shape.is_callers_y && least > 1 && most <= kMaxSize;
}

}  // namespace

std::optional<Plan> plan_of(const Shape& shape, const Device& device, const Config& config) {
  const auto* instance = std::ranges::find(
      kInstances, Instance{shape.vector_type, config.cols, shape.weight.column_major});
  if (!can_compute(shape, device) || instance == kInstances.end() ||
      (instance->column_major && config.shares_x)) {
    return std::nullopt;
  }
  const auto vectors = static_cast<int>(shape.vectors);
  const auto n = static_cast<int>(shape.n);
  const int above = config.shares_x ? 1 : 2;
  const int row_tiles = ceil_div(vectors, above * kMaxBlockRows);
  const int block_rows = round_up(ceil_div(vectors, above * row_tiles), kBand);
  Plan plan{.tiling = {.vectors = vectors,
                       .n = n,
                       .m = static_cast<int>(shape.m),
                       .block_rows = block_rows,
                       .math_warps = round_up(block_rows, kWgmmaRows) / kBand,
                       .row_tiles = row_tiles,
                       .col_tiles = ceil_div(n, 2 / above * config.cols),
                       .stages = config.stages,
                       .matrix_offset = round_up(block_rows, kWgmmaRows) * kCacheLineBytes,
                       .shares_x = config.shares_x},
            .instance = static_cast<int>(instance - kInstances.begin())};
  Tiling& tiling = plan.tiling;
  tiling.stage_bytes = tiling.matrix_offset + config.cols * kCacheLineBytes;
  tiling.boxes_offset = kGemmHeaderBytes + config.stages * tiling.stage_bytes;
  // It asks for too much for two blocks to go to one SM, while another is idle.
  plan.shared_bytes =
      std::max(tiling.boxes_offset +
                   tiling.math_warps * boxes_per_warp(config.cols) * box_bytes(config.cols),
               device.shared_per_sm / 2);
  plan.clusters = std::min(tiling.row_tiles * tiling.col_tiles, device.clusters[1]);
  if (!shape.has_tidy_ranks) {
    plan.packed_rank = static_cast<int>(round_up(shape.k, kRankMultiple));
    plan.workspace_bytes =
        (shape.vectors + shape.n) * plan.packed_rank * size_of(packed_type(shape.factor_type));
  }
  return plan.shared_bytes <= device.shared_per_block ? std::optional(plan) : std::nullopt;
}

std::string describe(const Plan& plan) {
  std::ostringstream text;
  text << "base-gemm\nW v + A (B v): tiles of " << kInstances[plan.instance].cols << " rows x "
       << plan.tiling.block_rows << " vectors, in " << plan.tiling.stages << " stages, on "
       << plan.clusters << " clusters of 2 blocks that share " << (plan.tiling.shares_x ? "v" : "W")
       << "\nworkspace: " << plan.workspace_bytes << " bytes";
  return text.str();
}

}  // namespace lowrank::base_gemm
