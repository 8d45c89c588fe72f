// What all mainloops share. A mainloop multiplies a tile of a factor, held in registers, by vectors
// in shared memory. Each thread issues all of its loads before it uses any, and the warps of a
// block never wait for each other. Only aligned chunks that hold a byte of the factor are ever
// loaded, so none can fault.
#pragma once

#include <concepts>

#include "lowrank/kernels/gemv/reduce.cuh"
#include "lowrank/kernels/gemv/tile.cuh"

namespace lowrank::gemv {

template <class Loop, class T>
concept MainloopOver = std::constructible_from<Loop, FactorView, Tile, Tiling> &&
                       requires(Loop loop, SharedVectors<T> x, TileSums<Acc<T>> sums) {
                         { Loop::kByRows } -> std::convertible_to<bool>;
                         // How far into shared memory the vectors must be put.
                         { loop.shift() } -> std::same_as<int>;
                         // Issues the first round of loads.
                         loop.load();
                         // A thread's view of the tile's sums, taken while those are in flight.
                         { loop.template view<true>(sums) } -> std::same_as<TileSums<Acc<T>>>;
                         // Goes on from there, and leaves the sums in that view.
                         loop.run(x, sums);
                       };

// The mainloops of one method, for each layout of a factor.
template <class Set>
concept MainloopSet =
    MainloopOver<typename Set::Columns, typename Set::Element> &&
    MainloopOver<typename Set::template Rows<Mainloop::kOneRow, false>, typename Set::Element> &&
    requires {
      { Set::kVectors } -> std::convertible_to<int>;
      { Set::kRoundsToTf32 } -> std::convertible_to<bool>;
    };

struct PlainView {
  template <bool kPins, class Value>
  LOWRANK_DEVICE TileSums<Value> view(const TileSums<Value>& sums) const {
    return sums;
  }
};

// A row-major tile, from the start of the chunk in which its rows begin. If they end within
// another, the mainloop takes that one first, so that only a thread's first chunk can need
// trimming.
template <class T, bool kUnaligned>
struct RowTile : PlainView {
  static constexpr bool kByRows = true;
  static constexpr int kValues = kPerChunk<T>;

  const char* data;
  int64_t line_bytes;
  int rows;
  int begin;
  int end;
  int chunks;
  int rotation;
  bool stays_in_l2;

  LOWRANK_DEVICE RowTile(const FactorView& factor, const Tile& tile)
      : data(tile.corner - (kUnaligned ? misalignment(tile.corner) : 0)),
        line_bytes(times(tile.row_step, factor.row_bytes)),
        rows(tile.rows),
        begin(kUnaligned ? misalignment(tile.corner) / int{sizeof(T)} : 0),
        end(begin + tile.cols),
        chunks(tile.cols > 0 ? static_cast<unsigned>(end + kValues - 1) / kValues : 0),
        rotation(kUnaligned && chunks > 1 && (end & (kValues - 1)) != 0 ? 1 : 0),
        stays_in_l2(tile.stays_in_l2) {}

  LOWRANK_DEVICE int shift() const { return begin; }

  // The mainloop's chunk at `position` is that less the rotation, plus this.
  LOWRANK_DEVICE int wrap(int position) const {
    return kUnaligned && position < rotation ? chunks : 0;
  }

  LOWRANK_DEVICE const char* unwrapped(int row, int position) const {
    return ptx::opaque(data + times(row, line_bytes) + (position - rotation) * kChunkBytes);
  }

  // Clears what the chunks number `chunk` hold of other rows.
  template <int kCount>
  LOWRANK_DEVICE void trim(int chunk, uint4* held) const {
    if (!kUnaligned || (chunk > 0 && chunk < chunks - 1)) return;
    const ChunkMask<T> mask(begin - chunk * kValues, end - chunk * kValues);
#pragma unroll
    for (int i = 0; i < kCount; ++i) held[i] = mask(held[i]);
  }
};

// The part of a column-major tile that one thread reads: a chunk of every `step`-th column. The
// planner spaces a warp's columns so that they all begin at the same place within a chunk.
template <class T>
struct ColumnTile : PlainView {
  static constexpr bool kByRows = false;

  const char* data;  // In the thread's first column.
  int64_t step_bytes;
  int row;  // The chunk begins in this row, which may lie before the tile.
  int column;
  int step;
  int cols;  // 0 if the chunk is past the tile.
  bool stays_in_l2;

  LOWRANK_DEVICE ColumnTile(const FactorView& factor, const Tile& tile, int chunk, int first,
                            int every)
      : step_bytes(times(every, factor.col_bytes)),
        column(first),
        step(every),
        stays_in_l2(tile.stays_in_l2) {
    const char* top = tile.corner + times(first, factor.col_bytes);
    data = top - misalignment(top) + chunk * kChunkBytes;
    row = chunk * kPerChunk<T> - misalignment(top) / int{sizeof(T)};
    cols = row < tile.rows ? tile.cols : 0;
  }

  LOWRANK_DEVICE int shift() const { return 0; }

  // Loads the next columns. Past the last, the rest of a run of four is zero.
  template <int kCols>
  LOWRANK_DEVICE void load_columns(uint4 (&held)[kCols], int done, int limit) {
    const char* address = ptx::opaque(data);
    const int left = ptx::opaque(cols - column - done);
    data += kCols * step_bytes;
#pragma unroll
    for (int j = 0; j < kCols; ++j, address += step_bytes) {
      if (j % 4 == 0 && done + j * step >= limit) break;
      held[j] = j * step < left ? ptx::ld_streaming(address, stays_in_l2) : uint4{};
    }
  }
};

// The elements of a vector that meet one chunk of a factor of T.
template <class T, class X>
LOWRANK_DEVICE void read_x(const X* vector, int chunk, Acc<T>* xs) {
  const uint4* from = reinterpret_cast<const uint4*>(vector + chunk * kPerChunk<T>);
#pragma unroll
  for (int i = 0; i < kPerChunk<T> / kPerChunk<X>; ++i) {
    unpack<X>(from[i], xs + i * kPerChunk<X>);
  }
}

}  // namespace lowrank::gemv
