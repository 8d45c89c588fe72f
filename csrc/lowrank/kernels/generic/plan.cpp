#include "lowrank/kernels/generic/family.h"

namespace lowrank::generic {

std::optional<Plan> Family::plan(const Shape& shape, const Device& device) {
  constexpr int64_t kBlocksPerSm = 4;
  constexpr int64_t kMaxSplits = 16;
  if (!shape.indexed || !shape.is_one_product()) return std::nullopt;
  const Grouping grouping =
      shape.index_repeat >= kTileVectors ? Grouping::kRuns : Grouping::kSearch;
  Plan plan{make_vector_tiling(shape, grouping, kTileVectors, kSearchWindow)};
  if (plan.vectors.windows > kMaxGridYZ) return std::nullopt;
  const int64_t blocks =
      int64_t{plan.vectors.grid_y} * plan.vectors.windows * (shape.k / kTileRows + 1);
  const int64_t wanted = std::min(kBlocksPerSm * device.sms / blocks, shape.m / kTileCols / 4);
  plan.split_k = static_cast<int>(std::clamp<int64_t>(wanted, 1, kMaxSplits));
  plan.workspace_bytes = plan.split_k * shape.vectors * shape.k * acc_size_of(shape.factor_type);
  return plan;
}

}  // namespace lowrank::generic
