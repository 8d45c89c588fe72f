// The parameters of down_projection.cuh, and how the host fills them in.
#pragma once

#include "lowrank/blocks/gemm_tiling.h"
#include "lowrank/core/shape.h"

namespace lowrank {

// T = B X in the workspace, as [partial][vector][rank].
struct DownResult {
  float* data = nullptr;
  int64_t partial_stride = 0;
  int pitch = 0;
  int partials = 1;
  void* rounded = nullptr;  // If there is one part, it may be wanted in bfloat16 too, or only so.
};

struct DownParams {
  GemmTiling tiling;
  int cols = 0;
  int rank_tiles = 0;  // Each slice has so many.
  const char* x = nullptr;
  int64_t vector_bytes = 0;
  int64_t col_bytes = 0;
  DownResult t;
  Dropout dropout;
  bool is_saved = false;  // Others will read all of T, so what no pair has is cleared.
};

inline int rank_tiles(int64_t rank, const GemmTiling& tiling) {
  return static_cast<int>(std::max<int64_t>(1, ceil_div<int64_t>(rank, tiling.tile_rows)));
}

// Along x, for one pass over that rank.
inline int down_blocks(const Shape& shape, int64_t rank, const GemmTiling& tiling) {
  return static_cast<int>(std::max<int64_t>(1, shape.slices)) * rank_tiles(rank, tiling)
         << tiling.split_k_log2;
}

inline int64_t down_result_bytes(const Shape& shape, const GemmTiling& tiling) {
  return tiling.partials() * shape.vectors * shape.total_rank * int64_t{sizeof(float)};
}

inline DownParams down_params(const Problem& problem, const Shape& shape, const GemmTiling& tiling,
                              void* workspace) {
  const int size = size_of(problem.x.type);
  return {.tiling = tiling,
          .cols = static_cast<int>(problem.m),
          .rank_tiles = rank_tiles(shape.k, tiling),
          .x = static_cast<const char*>(problem.x.data),
          .vector_bytes = problem.x.col_stride * size,
          .col_bytes = problem.x.row_stride * size,
          .t = {static_cast<float*>(workspace), shape.vectors * shape.total_rank,
                static_cast<int>(shape.total_rank), tiling.partials()},
          .dropout = problem.dropout};
}

}  // namespace lowrank
