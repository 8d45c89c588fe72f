// The generic family takes every indexed problem that no other does: any dtype, any strides, any
// rank and any GPU. Each of its two launches is a plain tiled product on the CUDA cores.
#pragma once

#include <limits>

#include "lowrank/blocks/vector_tiling.h"

namespace lowrank::generic {

inline constexpr int kThreads = kSearchWindow;
inline constexpr int kTileRows = 64;
inline constexpr int kTileVectors = 32;
inline constexpr int kTileCols = 32;

struct Instance {
  DType type;
  Phase phase;
};

// The one table of kernels: each type, with both phases.
inline constexpr auto kInstances = [] {
  std::array<Instance, 2 * kDTypes.size()> all{};
  for (size_t i = 0; i < all.size(); ++i)
    all[i] = {static_cast<DType>(i / 2), static_cast<Phase>(i % 2)};
  return all;
}();

struct Plan {
  VectorTiling vectors;
  int split_k = 1;  // It splits the down phase. The up phase adds up the parts.
  int64_t workspace_bytes = 0;
  static constexpr double microseconds =
      std::numeric_limits<double>::infinity();  // It is the last resort.
};

}  // namespace lowrank::generic
