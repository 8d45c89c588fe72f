// The squared norm of each row of W + scale * A B, which DoRA divides by, in one pass over a
// half-precision W. The sum is only ever in registers.
#pragma once

#include <optional>

#include "lowrank/core/problem.h"
#include "lowrank/runtime/launch.h"

namespace lowrank::row_norms {

// How many parts of each norm launch() leaves. Empty unless the kernel can compute the problem, of
// which it reads the factors, the weight and the scale.
std::optional<int64_t> parts_for(const Problem& problem, const Device& device);

// `parts` is contiguous: (parts, n).
void launch(const Problem& problem, float* parts, const Context& context);

std::span<const Kernel> kernels();

}  // namespace lowrank::row_norms
