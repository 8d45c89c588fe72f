#include <ranges>

#include "lowrank/core/shape.h"
#include "lowrank/kernels/backward/params.h"

namespace lowrank::backward {
namespace {

// The blocks are one wave, two to an SM. An index may give some pairs more rows than others, which
// smaller blocks even out.
int row_splits(const Problem& problem, const Device& device, int64_t blocks_of_a_split) {
  const int64_t wanted = int64_t{device.sms} * (problem.sorted.order == nullptr ? 2 : 4);
  const int64_t slabs = ceil_div(problem.rows, problem.pairs * kSlabRows);
  return static_cast<int>(
      std::clamp<int64_t>(wanted / (blocks_of_a_split * problem.pairs), 1, slabs));
}

// With fewer rows, the blocks would hardly have a second slab to load ahead.
bool has_stages(int64_t rows, const Device& device) {
  return device.has_wgmma() && rows >= int64_t{4} * kSlabRows;
}

bool suits_tma(const Matrix& vectors, int64_t length) {
  return has_aligned_columns(vectors) && vectors.col_stride >= length;
}

// `thin_size` is that of the thin matrix's elements, or 0 if the pass reads none.
Pass staged_pass(const Problem& problem, int64_t cols, int thin_size, bool gives_dx,
                 const Device& device) {
  constexpr int kMostStages = 4;
  StagedTiling tiling{.ranks = problem.k <= kMostThinRank / 2 ? kMostThinRank / 2 : kMostThinRank};
  tiling.thin_bytes = thin_size > 0 ? kSlabRows * thin_row_bytes(tiling.ranks, thin_size) : 0;
  tiling.stage_bytes = kSlabBytes + tiling.thin_bytes;
  const int factor_bytes = gives_dx ? kStripCols * tiling.ranks * 4 : 0;
  const int room = device.shared_per_block - kGemmHeaderBytes - factor_bytes;
  tiling.stages = std::min(kMostStages, room / tiling.stage_bytes);
  tiling.factor_offset = kGemmHeaderBytes + tiling.stages * tiling.stage_bytes;
  tiling.shared_bytes = tiling.factor_offset + factor_bytes;

  // A block has an SM to itself, and takes as long to start and to end as for a few slabs.
  const auto time = [&, slabs = ceil_div<int64_t>(problem.rows, kSlabRows),
                     strips = ceil_div<int64_t>(cols, kStripCols)](int64_t splits) {
    return ceil_div<int64_t>(strips * splits, device.sms) * (ceil_div(slabs, splits) + 4);
  };
  const int splits = std::ranges::min(std::views::iota(1, device.sms + 1), {}, time);
  return {splits, tiling};
}

}  // namespace

bool beats_cublas(int64_t rows, int64_t k, DType factor, bool drops_or_groups,
                  const Device& device) {
  return k <= (has_stages(rows, device) ? 2 : 1) * int64_t{kRankStep} || k % kRankMultiple != 0 ||
         rows < 1024 || factor != DType::kBFloat16 || drops_or_groups;
}

std::optional<Plan> plan(const Problem& problem, const Device& device) {
  const bool passes_x = problem.gradient[kDown] != nullptr || problem.dx != nullptr;
  const auto is_streamed = [&](const Matrix& matrix, int64_t cols) {
    return cols > 0 && cols <= kMaxExtent && cols * 2 % kChunkBytes == 0 &&
           has_aligned_columns(matrix);
  };
  if (!device.has_tensor_cores() || !is_half(problem.dy.type) || problem.k < 1 ||
      problem.k > kMostThinRank || problem.rows < 1 || problem.rows > kMaxExtent ||
      problem.pairs < 1 || problem.pairs + kFirstPair >= kMaxGridYZ ||
      !is_streamed(problem.dy, problem.n) || (passes_x && !is_streamed(problem.x, problem.m))) {
    return std::nullopt;
  }
  const int64_t steps = ceil_div<int64_t>(problem.k, kRankStep);
  const int64_t strips = ceil_div<int64_t>(problem.n, kStripCols);
  Plan plan;
  plan.pass[kUp].row_splits = row_splits(problem, device, strips * steps);
  // With more than one step its blocks have an SM each.
  plan.pass[kDown].row_splits = row_splits(
      problem, device,
      std::max<int64_t>(1, ceil_div<int64_t>(problem.m, kStripCols)) * std::min<int64_t>(steps, 2));
  if (problem.sorted.order == nullptr && has_stages(problem.rows, device)) {
    const bool reads_t = problem.gradient[kUp] != nullptr;
    const Matrix& t = problem.t;
    if (suits_tma(problem.dy, problem.n) &&
        (!reads_t || (suits_tma(t, problem.k) && t.type != DType::kFloat16))) {
      plan.pass[kUp] =
          staged_pass(problem, problem.n, reads_t ? size_of(t.type) : 0, false, device);
    }
    if (problem.gradient[kDown] != nullptr && suits_tma(problem.x, problem.m))
      plan.pass[kDown] =
          staged_pass(problem, problem.m, sizeof(float), problem.dx != nullptr, device);
  }
  const auto parts = [&](Phase phase, int64_t cols) {
    return plan.pass[phase].has_parts() ? plan.pass[phase].row_splits * cols : 0;
  };
  plan.u_parts_offset = passes_x ? problem.rows * steps * kRankStep * 4 : 0;
  plan.gradient_parts_offset = plan.u_parts_offset * (1 + strips);
  plan.workspace_bytes =
      plan.gradient_parts_offset +
      std::max(parts(kUp, problem.n), parts(kDown, problem.m)) * problem.pairs * problem.k * 4;
  return plan;
}

}  // namespace lowrank::backward
