// Two short kernels around cuBLAS, which keep float16's narrow range from touching T = B X:
//
//   cuBLAS   T = B X, in float32
//   narrow   N = scale * diag(middle) T in float16, with a note of what each vector lost
//   cuBLAS   Y = A N + the terms
//   mend     Y += A (what N lost), where that could show
#pragma once

#include "lowrank/core/math.h"
#include "lowrank/core/problem.h"
#include "lowrank/runtime/launch.h"

namespace lowrank::fp16_fixup {

// A block narrows a vector with each of its warps.
inline constexpr int kWarps = 8;

// The floats of `lost` that one problem needs.
constexpr int64_t notes_for(int64_t vectors) {
  return vectors + ceil_div<int64_t>(vectors, kWarps);
}

// Of a problem whose `saved` is T. The ranks of a vector are adjacent in both T and N.
struct Operands {
  Matrix narrow;
  Matrix x;  // If it is there, what B X loses to rounding anyway is not mended.
  float* lost = nullptr;
};

// It also multiplies `saved` by `middle`.
void launch_narrow(const Problem& problem, const Operands& operands, const Context& context);
void launch_mend(const Problem& problem, const Operands& operands, const Context& context);

std::span<const Kernel> kernels();

}  // namespace lowrank::fp16_fixup
