#include <sstream>

#include "lowrank/kernels/base_gemm/params.h"

namespace lowrank::base_gemm {
namespace {

// What TMA needs of a half-precision matrix.
bool has_aligned_rows(const Matrix& matrix, int64_t cols) {
  return matrix.row_stride >= cols && has_aligned_columns(transposed(matrix));
}

int64_t tiles_of(const Problem& problem) {
  return ceil_div<int64_t>(problem.rows, kTileSize) * ceil_div<int64_t>(problem.n, kTileSize);
}

// The constants are from an H200.
bool beats_cublas(const Problem& problem, const Plan& plan, const Device& device) {
  constexpr double kStepMicroseconds = 0.7;
  constexpr double kStoreSteps = 2;
  constexpr double kPackMicroseconds = 6;
  // cuBLAS has many tile sizes, and so fills nearly every wave.
  constexpr double kCublasFill = 0.97;
  const auto real = [](int64_t value) { return static_cast<double>(value); };
  const double steps = real(problem.m) / kStepCols;
  const double ours = real(ceil_div<int64_t>(tiles_of(problem), plan.clusters)) *
                      (1.01 * steps + real(plan.packed_cols) / kStepCols + kStoreSteps);
  const double outputs = real(problem.rows * problem.n);
  const double theirs =
      outputs / (kTileSize * kTileSize * device.clusters[1] * kCublasFill) * steps;
  return (ours - theirs) * kStepMicroseconds + kPackMicroseconds <
         1.5 * device.microseconds_to_move(4 * outputs);
}

}  // namespace

std::optional<Plan> plan(const Problem& problem, const Device& device) {
  const auto [rows, n, k, m] = std::array{problem.rows, problem.n, problem.k, problem.m};
  constexpr int64_t kMostExtent = 1 << 23;  // So that tiles can be counted in 32 bits.
  if (!device.has_wgmma() || device.clusters[1] == 0 || !is_half(problem.x.type) || k < 1 ||
      k > kMostThinRank || std::min({rows, n, m}) < kTileSize ||
      std::max({rows, n, m}) > kMostExtent || n * 2 % kChunkBytes != 0 ||
      !has_aligned_rows(problem.x, m) ||
      !(has_aligned_rows(problem.weight, m) || has_aligned_rows(transposed(problem.weight), n))) {
    return std::nullopt;
  }
  const int64_t cols = packed_terms(problem) * round_up(k, kRankMultiple) +
                       (problem.bias.data != nullptr ? kRankMultiple : 0);
  Plan plan{.clusters = static_cast<int>(std::min<int64_t>(tiles_of(problem), device.clusters[1])),
            .packed_cols = round_up(static_cast<int>(cols), kStepCols)};
  plan.workspace_bytes = (rows + n) * plan.packed_cols * 2;
  return beats_cublas(problem, plan, device) ? std::optional(plan) : std::nullopt;
}

std::string describe(const Problem& problem, const Plan& plan) {
  std::ostringstream text;
  text << "kernel: base-gemm\nproblem: n=" << problem.n << " k=" << problem.k << " m=" << problem.m
       << " vectors=" << problem.rows << "\nW v + A (B v): tiles of " << kTileSize << " x "
       << kTileSize << ", on " << plan.clusters
       << " clusters of 2 blocks\nscratch: " << plan.workspace_bytes << " bytes";
  return text.str();
}

}  // namespace lowrank::base_gemm
