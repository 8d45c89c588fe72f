// How the vectors are cut into tiles, so that all vectors of a tile use one pair of factors.
#pragma once

#include <algorithm>

#include "lowrank/core/math.h"
#include "lowrank/core/shape.h"

namespace lowrank {

enum class Grouping : uint8_t {
  kRuns,    // Neighbouring vectors: there is no index, or each of its entries covers many.
  kSearch,  // Each block searches a window of the index for its own vectors.
  kSorted,  // A kernel before has sorted each window of the index.
};

inline constexpr int kMaxTileVectors = 128;
inline constexpr int kSearchWindow = 256;
// The start of shared memory, up to the end of what blocks/vector_tiles.cuh keeps there.
inline constexpr int kSearchBytes = 640;

// A grid has a window for each z, and its blocks along y take that window's tiles in turn.
struct VectorTiling {
  Grouping grouping = Grouping::kRuns;
  int vectors = 0;
  int tile_vectors = 0;
  int run = 0;  // Vectors, in a run or a window.
  int tiles_per_run = 0;
  int slots = 0;       // A search numbers its tiles by so many pairs, or else vectors.
  int most_tiles = 0;  // In a window, whatever the index holds.
  int grid_y = 0;
  int windows = 1;

  // The turns of a cluster's mbarrier are counted by tiles, so each of them must use it. Only in a
  // search do all tiles of a block have one pair, and so the same work.
  constexpr bool allows_clusters() const {
    return grouping == Grouping::kSearch || grid_y == most_tiles;
  }
};

// What a sort leaves in the workspace.
struct SortedIndex {
  int* order = nullptr;  // The vectors of each window, by pair.
  // For each window, each tile's start in `order` and its pair. Past the last, all start at the
  // end.
  int* tiles = nullptr;

  static constexpr int pitch(const VectorTiling& tiling) { return 2 * (tiling.most_tiles + 1); }
};

// For so many vectors that are grouped by pair, whatever the index holds. Those without a pair are
// one more group.
inline int64_t most_tiles(const Shape& shape, int64_t vectors, int tile_vectors) {
  const int64_t groups = std::min(shape.pairs, ceil_div(vectors, shape.index_repeat)) + 1;
  return std::min(vectors, (vectors + groups * (tile_vectors - 1)) / tile_vectors);
}

// For at most one window of vectors.
inline Grouping grouping_without_sort(const Shape& shape) {
  constexpr int64_t kMinRun = 16;
  const bool searches = shape.indexed && shape.index_repeat < std::min(shape.vectors, kMinRun);
  return searches ? Grouping::kSearch : Grouping::kRuns;
}

inline VectorTiling make_vector_tiling(const Shape& shape, Grouping grouping, int tile_vectors,
                                       int window) {
  VectorTiling tiling{grouping, static_cast<int>(shape.vectors), tile_vectors};
  if (grouping == Grouping::kRuns) {
    tiling.run = static_cast<int>(shape.indexed ? shape.index_repeat : shape.vectors);
    tiling.tiles_per_run = ceil_div(tiling.run, tile_vectors);
    tiling.most_tiles = ceil_div(tiling.vectors, tiling.run) * tiling.tiles_per_run;
    tiling.grid_y = std::min<int>(tiling.most_tiles, kMaxGridYZ);
    return tiling;
  }
  const int64_t count = std::min<int64_t>(window, shape.vectors);
  tiling.run = window;
  tiling.windows = ceil_div(tiling.vectors, window);
  if (grouping == Grouping::kSearch) {
    tiling.grid_y = tiling.slots = static_cast<int>(std::min(count, shape.pairs_per_launch() + 1));
    tiling.most_tiles = tiling.slots * static_cast<int>(ceil_div<int64_t>(count, tile_vectors));
    return tiling;
  }
  tiling.most_tiles = static_cast<int>(most_tiles(shape, count, tile_vectors));
  // A block without a tile still takes a microsecond, and a large stack may be mostly unused.
  constexpr int64_t kSpareTiles = 64;
  tiling.grid_y =
      static_cast<int>(std::min<int64_t>(tiling.most_tiles, count / tile_vectors + kSpareTiles));
  return tiling;
}

}  // namespace lowrank
