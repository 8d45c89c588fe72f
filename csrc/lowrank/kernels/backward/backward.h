// The backward pass of a small-rank product of half-precision rows, y = scale * dropout(x) B^T A^T:
//
//   one pass over dy   dA = scale * dy^T t,   and the parts of u = dy A
//   one pass over x    dB = scale * u^T dropout(x),   and dx = scale * dropout(u B)
//
// A block owns a column block of columns and a run of rows, and after each pass a short launch adds
// up the blocks' parts in a fixed order.
#pragma once

#include <optional>

#include "lowrank/kernels/backward/slab_params.h"
#include "lowrank/runtime/launch.h"

namespace lowrank::backward {

// The shared memory of a pass on sm_90, in bytes. After the stages comes the factor that dx needs.
struct StagedTiling {
  int ranks = 0;  // The kernel is compiled for so many.
  int stages = 0;
  int rank_bytes = 0;  // What the rank matrix takes of a stage.
  int stage_bytes = 0;
  int factor_offset = 0;
  int shared_bytes = 0;
};

struct Pass {
  int row_splits = 1;
  std::optional<StagedTiling> staged;  // Or else slabs go straight to registers.

  // Whether the gradient is left in float32 parts.
  bool has_parts() const { return staged || row_splits > 1; }
};

struct Plan {
  std::array<Pass, 2> pass{};  // By phase: over x, and over dy.
  // In the workspace, which begins with u.
  int64_t u_parts_offset = 0;
  int64_t gradient_parts_offset = 0;
  int64_t workspace_bytes = 0;
};

// The parts of u grow with the rank, and without stages the kernels pass over dy again for every 16
// ranks. That loses where cuBLAS has nothing to convert, pad, drop or group, and enough to do.
bool beats_cublas(const BackwardShape& shape, const Device& device);

// Empty unless the kernels can compute it. They leave the weight out.
std::optional<Plan> plan(const BackwardShape& shape, const Device& device);
void launch(const BackwardProblem& problem, const Plan& plan, const Context& context);

// Where launch() leaves u, if it passes over x.
Matrix u_in(const BackwardProblem& problem, const Context& context);

std::span<const Kernel> kernels();

}  // namespace lowrank::backward
