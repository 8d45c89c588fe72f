// The small-batch family is for many small problems. A block copies several whole problems to
// shared memory and finishes them there, so no block waits for another.
#pragma once

#include <array>

#include "lowrank/core/math.h"
#include "lowrank/core/shape.h"

namespace lowrank::small_batch {

// Small blocks keep an SM's loads and arithmetic out of step.
inline constexpr int kThreads = 128;
// A thread computes this many rows, of one vector or of as many vectors.
inline constexpr int kTile = 4;

struct Instance {
  DType type;
  int vectors;
};

// The one table of kernels: each type, with one vector and with several.
inline constexpr auto kInstances = [] {
  std::array<Instance, 2 * kDTypes.size()> all{};
  for (size_t i = 0; i < all.size(); ++i)
    all[i] = {static_cast<DType>(i / 2), i % 2 == 0 ? 1 : kTile};
  return all;
}();

// How one operand of a block's problems lies in shared memory.
struct SharedLayout {
  int pitch = 0;  // In bytes. The kernel adds the source's stride modulo a chunk.
  int bytes = 0;
  uint8_t lanes_log2 = 0;  // Threads that copy one problem.
};

struct Plan {
  int instance = 0;
  int problems = 0;  // A block takes so many.
  int shared_bytes = 0;
  std::array<SharedLayout, 3> layout{};  // B, A and X.
  int t_pitch = 0;                       // Elements of t = B X for one problem.
  std::array<Divisor, 2> row_tiles{};
  Divisor vector_tiles;
  static constexpr int64_t workspace_bytes = 0;
  static constexpr double microseconds = 0;  // It takes only what it is the quickest for.
};

}  // namespace lowrank::small_batch
