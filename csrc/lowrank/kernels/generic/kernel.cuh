#pragma once

#include "lowrank/blocks/vector_tiles.cuh"
#include "lowrank/kernels/generic/plan.h"

namespace lowrank::generic {

struct Params {
  Plan plan;
  int n = 0;
  int k = 0;
  int m = 0;
  void* workspace = nullptr;  // T, as [split][vector][rank].
  Matrix y;
  Matrix saved;
  EpilogueParams epilogue;
};

// The padding spreads a row over the banks, and keeps fragments aligned.
template <class Value>
struct SharedTiles {
  static constexpr int kOffset =
      round_up<int>(SearchState::kOffset + sizeof(SearchState), kCacheLineBytes);
  Value x[kTileCols][kTileVectors + 4];
  Value factor[kTileCols][kTileRows + 1];
};

// Sets to[col][row] = value(row, col), with zeros outside. Neighbouring lanes take whichever of the
// two lie closer together in memory.
template <int kRows, class To, class ValueOf>
LOWRANK_DEVICE void stage(To& to, int rows, int cols, bool rows_adjacent, ValueOf value) {
#pragma unroll 4
  for (int item = thread_id(); item < kRows * kTileCols; item += kThreads) {
    const int row = rows_adjacent ? item % kRows : item / kTileCols;
    const int col = rows_adjacent ? item / kRows : item % kTileCols;
    to[col][row] = row < rows && col < cols ? value(row, col) : 0;
  }
}

// blockIdx.x counts the splits of K, and then the tiles of the factor's rows. A thread computes two
// rows of four vectors.
template <class T, Phase kPhase>
__global__ __launch_bounds__(kThreads, 2) void kernel(const __grid_constant__ Params params,
                                                      const __grid_constant__ FactorTable table) {
  using Value = Acc<T>;
  constexpr int kVectors = kTileVectors * kWarpSize / kThreads;
  constexpr int kRows = kTileRows / kWarpSize;
  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();
  auto& shared = *shared_at<SharedTiles<Value>>(SharedTiles<Value>::kOffset);
  const Matrix& x = params.epilogue.x;
  const int splits = kPhase == kDown ? params.plan.split_k : 1;
  const int split = static_cast<int>(blockIdx.x) % splits;
  const int top = static_cast<int>(blockIdx.x) / splits * kTileRows;
  const auto partial = [&](int part, int vector, int rank) {
    return static_cast<Value*>(params.workspace) +
           (times(part, params.plan.vectors.vectors) + vector) * params.k + rank;
  };
  const auto t_at = [&](int vector, int rank) {
    Value sum = 0;
    for (int part = 0; part < params.plan.split_k; ++part) sum += *partial(part, vector, rank);
    return sum;
  };

  for_each_vector_tile(params.plan.vectors, table.index, {}, [&](const VectorTile& tile) {
    const FoundFactor factor = find_factor(table, 0, tile.pair, kPhase);
    const int rows = min(int{kTileRows}, (kPhase == kDown ? factor.rank : params.n) - top);
    // For B X alone the up phase has no rows, and only saves it.
    if (kPhase == kDown && rows <= 0) return;
    const int cols = kPhase == kDown ? params.m : factor.rank;
    Value sums[kRows][kVectors] = {};
#pragma unroll 1
    for (int first = split * kTileCols; first < cols; first += splits * kTileCols) {
      const char* corner =
          factor.data + times(top, factor.row_bytes) + times(first, factor.col_bytes);
      stage<kTileRows>(shared.factor, rows, cols - first, factor.row_bytes < factor.col_bytes,
                       [&](int row, int col) {
                         return static_cast<Value>(*reinterpret_cast<const T*>(
                             corner + times(row, factor.row_bytes) + times(col, factor.col_bytes)));
                       });
      stage<kTileVectors>(shared.x, tile.count, cols - first, false, [&](int slot, int col) {
        if constexpr (kPhase == kUp) return t_at(tile[slot], first + col);
        return read<T>(x, BatchCoord{}.offset(x, first + col, tile[slot]));
      });
      __syncthreads();
      if (warp_id() * kVectors < tile.count) {
#pragma unroll 8
        for (int col = 0; col < kTileCols; ++col) {
          Value xs[kVectors];
          read_fragment<kVectors>(&shared.x[col][warp_id() * kVectors], xs);
#pragma unroll
          for (int i = 0; i < kRows * kVectors; ++i) {
            sums[i / kVectors][i % kVectors] +=
                shared.factor[col][lane_id() + i / kVectors * kWarpSize] * xs[i % kVectors];
          }
        }
      }
      __syncthreads();
    }

    const Scale<Value> scale = scale_for<T>(params.epilogue, tile.pair, factor.rank, factor.scale);
#pragma unroll
    for (int i = 0; i < kRows * kVectors; ++i) {
      const int row = lane_id() + i / kVectors * kWarpSize;
      const int slot = warp_id() * kVectors + i % kVectors;
      if (row >= rows || slot >= tile.count) continue;
      const int vector = tile[slot];
      const Value sum = sums[i / kVectors][i % kVectors];
      if constexpr (kPhase == kDown) {
        *partial(split, vector, top + row) = sum;
      } else {
        write<T>(params.y, BatchCoord{}.offset(params.y, top + row, vector),
                 scale_in_tile<T>(scale, table.index, tile, vector)
                     .apply(sum, terms_of<T>(params.epilogue, {}, top + row, vector)));
      }
    }
    if (params.saved.data == nullptr || blockIdx.x > 0) return;
    for (int slot = warp_id(); slot < tile.count; slot += kThreads / kWarpSize) {
      for (int rank = lane_id(); rank < params.k; rank += kWarpSize) {
        static_cast<Saved<T>*>(
            params.saved.data)[BatchCoord{}.offset(params.saved, rank, tile[slot])] =
            static_cast<Saved<T>>(rank < factor.rank ? t_at(tile[slot], rank) : 0);
      }
    }
  });
}

}  // namespace lowrank::generic
