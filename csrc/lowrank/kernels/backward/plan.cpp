#include <ranges>

#include "lowrank/core/shape.h"
#include "lowrank/kernels/backward/params.h"

namespace lowrank::backward {
namespace {

// The blocks are one wave, two to an SM. An index may give some pairs more rows than others, which
// smaller blocks even out.
int row_splits(const BackwardShape& shape, const Device& device, int64_t blocks_of_a_split) {
  const int64_t wanted = int64_t{device.sms} * (!shape.indexed ? 2 : 4);
  const int64_t slabs = ceil_div(shape.vectors, shape.pairs * kSlabRows);
  return static_cast<int>(
      std::clamp<int64_t>(wanted / (blocks_of_a_split * shape.pairs), 1, slabs));
}

// With fewer rows, most of a slab would be zeros.
bool has_stages(int64_t rows, const Device& device) {
  return device.has_wgmma() && rows >= kSlabRows / 2;
}

bool can_stage(const Layout& vectors, int64_t length) {
  return vectors.aligned && suits_tma(vectors, length);
}

// `rank_size` is that of the rank matrix's elements, or 0 if the pass reads none.
Pass staged_pass(const BackwardShape& shape, int64_t cols, int rank_size, bool gives_dx,
                 const Device& device) {
  constexpr int kMaxStages = 4;
  StagedTiling tiling{.ranks = shape.k <= kMaxSmallRank / 2 ? kMaxSmallRank / 2 : kMaxSmallRank};
  tiling.rank_bytes = rank_size > 0 ? kSlabRows * rank_row_bytes(tiling.ranks, rank_size) : 0;
  tiling.stage_bytes = kSlabBytes + tiling.rank_bytes;
  const int factor_bytes = gives_dx ? kBlockCols * tiling.ranks * 4 : 0;
  const int room = device.shared_per_block - kGemmHeaderBytes - factor_bytes;
  tiling.stages = std::min(kMaxStages, room / tiling.stage_bytes);
  tiling.factor_offset = kGemmHeaderBytes + tiling.stages * tiling.stage_bytes;
  tiling.shared_bytes = tiling.factor_offset + factor_bytes;

  // A block has an SM to itself, and takes as long to start and to end as for a few slabs.
  const auto time = [&, slabs = ceil_div<int64_t>(shape.vectors, kSlabRows),
                     column_blocks = ceil_div<int64_t>(cols, kBlockCols)](int64_t splits) {
    return ceil_div<int64_t>(column_blocks * splits, device.sms) * (ceil_div(slabs, splits) + 4);
  };
  const int splits = std::ranges::min(std::views::iota(1, device.sms + 1), {}, time);
  return {splits, tiling};
}

}  // namespace

// The thresholds were measured on an H100 and an H200.
bool beats_cublas(const BackwardShape& shape, const Device& device) {
  const bool is_staged = has_stages(shape.vectors, device);
  if (shape.k <= (is_staged ? 2 : 1) * int64_t{kRankStep} || shape.k % kRankMultiple != 0 ||
      shape.drops || shape.indexed) {
    return true;
  }
  if (shape.factor_type == DType::kBFloat16) return false;
  if (is_staged) return true;
  // cuBLAS needs several more launches, to keep float16's range or to round float32.
  const int64_t millions = shape.vectors * (shape.n + shape.m) >> 20;
  const bool has_many_steps = shape.k > 2 * int64_t{kRankStep};
  if (shape.factor_type == DType::kFloat16) return millions < (has_many_steps ? 4 : 16);
  return !has_many_steps || shape.vector_type != DType::kBFloat16 || millions < 16;
}

std::optional<Plan> plan(const BackwardShape& shape, const Device& device) {
  const bool passes_x = shape.passes_x();
  const auto is_streamed = [&](const Layout& vectors, int64_t cols) {
    return cols > 0 && cols <= kMaxExtent && cols * 2 % kChunkBytes == 0 &&
           vectors.has_aligned_rows();
  };
  if (!device.has_tensor_cores() || !is_half(shape.vector_type) || shape.k < 1 ||
      shape.k > kMaxSmallRank || shape.vectors < 1 || shape.vectors > kMaxExtent ||
      shape.pairs < 1 || shape.pairs + kFirstPair >= kMaxGridYZ ||
      !is_streamed(shape.dy, shape.n) || (passes_x && !is_streamed(shape.x, shape.m))) {
    return std::nullopt;
  }
  const int64_t steps = ceil_div<int64_t>(shape.k, kRankStep);
  const int64_t column_blocks = ceil_div<int64_t>(shape.n, kBlockCols);
  // Each leaves a part of u in the workspace. With an index, all else would need far more memory.
  constexpr int64_t kMaxColumnBlocks = 128;
  if (passes_x && column_blocks > kMaxColumnBlocks && !shape.indexed) return std::nullopt;
  Plan plan;
  plan.pass[kUp].row_splits = row_splits(shape, device, column_blocks * steps);
  // With more than one step its blocks have an SM each.
  plan.pass[kDown].row_splits = row_splits(
      shape, device,
      std::max<int64_t>(1, ceil_div<int64_t>(shape.m, kBlockCols)) * std::min<int64_t>(steps, 2));
  if (!shape.indexed && has_stages(shape.vectors, device)) {
    const bool reads_t = shape.wants_gradient[kUp];
    if (can_stage(shape.dy, shape.n) &&
        (!reads_t || (can_stage(shape.t, shape.k) && shape.t_type != DType::kFloat16))) {
      plan.pass[kUp] =
          staged_pass(shape, shape.n, reads_t ? size_of(shape.t_type) : 0, false, device);
    }
    if (shape.wants_gradient[kDown] && can_stage(shape.x, shape.m))
      plan.pass[kDown] = staged_pass(shape, shape.m, sizeof(float), shape.wants_dx, device);
  }
  const auto parts = [&](Phase phase, int64_t cols) {
    return plan.pass[phase].has_parts() ? plan.pass[phase].row_splits * cols : 0;
  };
  plan.u_parts_offset = passes_x ? shape.vectors * steps * kRankStep * 4 : 0;
  plan.gradient_parts_offset = plan.u_parts_offset * (1 + column_blocks);
  plan.workspace_bytes =
      plan.gradient_parts_offset +
      std::max(parts(kUp, shape.n), parts(kDown, shape.m)) * shape.pairs * shape.k * 4;
  return plan;
}

}  // namespace lowrank::backward
