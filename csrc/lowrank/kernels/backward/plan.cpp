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

}  // namespace

bool beats_cublas(int64_t rows, int64_t k, DType factor, bool drops_or_groups) {
  return k <= kRankStep || k % kRankMultiple != 0 || rows < 1024 || factor != DType::kBFloat16 ||
         drops_or_groups;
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
  plan.row_splits[kUp] = row_splits(problem, device, strips * steps);
  // With more than one step its blocks have an SM each.
  plan.row_splits[kDown] = row_splits(
      problem, device,
      std::max<int64_t>(1, ceil_div<int64_t>(problem.m, kStripCols)) * std::min<int64_t>(steps, 2));
  const auto parts = [&](Phase phase, int64_t cols) {
    return plan.row_splits[phase] == 1 ? 0 : plan.row_splits[phase] * cols;
  };
  plan.u_parts_offset = passes_x ? problem.rows * steps * kRankStep * 4 : 0;
  plan.gradient_parts_offset = plan.u_parts_offset * (1 + strips);
  plan.workspace_bytes =
      plan.gradient_parts_offset +
      std::max(parts(kUp, problem.n), parts(kDown, problem.m)) * problem.pairs * problem.k * 4;
  return plan;
}

}  // namespace lowrank::backward
