// What all walks share. A walk multiplies a tile of a factor, held in registers, by vectors in
// shared memory. Each thread issues all of its loads before it uses any, and the warps of a block
// never wait for each other. A walk has:
//   shift()   how far into shared memory the vectors must be put
//   load()    issues the first round of loads
//   view()    a thread's view of the tile's sums in shared memory, taken while those are in flight
//   run()     goes on from there, and leaves the sums in that view
// Only aligned words that hold a byte of the factor are ever loaded, so none can fault.
#pragma once

#include "lowrank/kernels/reduce.cuh"
#include "lowrank/kernels/task.cuh"

namespace lowrank {

struct PlainView {
  template <bool kPins, class Value>
  LOWRANK_DEVICE TileSums<Value> view(const TileSums<Value>& sums) const {
    return sums;
  }
};

// A row-major tile, from the start of the word in which its rows begin. If they end within another,
// the walk takes that one first, so that only a thread's first word can need trimming.
template <class T, bool kRagged>
struct RowTile : PlainView {
  static constexpr bool kByRows = true;
  static constexpr int kValues = kPerWord<T>;

  const char* data;
  int64_t line_bytes;
  int rows;
  int begin;
  int end;
  int words;
  int rotation;

  LOWRANK_DEVICE RowTile(const Source& source, const Task& task)
      : data(task.corner - (kRagged ? lead_of(task.corner) : 0)),
        line_bytes(times(task.row_step, source.row_bytes)),
        rows(task.rows),
        begin(kRagged ? lead_of(task.corner) / int{sizeof(T)} : 0),
        end(begin + task.depth),
        words(task.depth > 0 ? static_cast<unsigned>(end + kValues - 1) / kValues : 0),
        rotation(kRagged && words > 1 && (end & (kValues - 1)) != 0 ? 1 : 0) {}

  LOWRANK_DEVICE int shift() const { return begin; }

  // The walk's word at `position` is that less the rotation, plus this.
  LOWRANK_DEVICE int wrap(int position) const { return kRagged && position < rotation ? words : 0; }

  LOWRANK_DEVICE const char* unwrapped(int row, int position) const {
    return ptx::opaque(data + times(row, line_bytes) + (position - rotation) * kWordBytes);
  }

  // Clears what the words number `word` hold of other rows.
  template <int kCount>
  LOWRANK_DEVICE void trim(int word, uint4* held) const {
    if (!kRagged || (word > 0 && word < words - 1)) return;
    const WordMask<T> mask(begin - word * kValues, end - word * kValues);
#pragma unroll
    for (int i = 0; i < kCount; ++i) held[i] = mask(held[i]);
  }
};

// The part of a column-major tile that one thread reads: a word of every `step`-th column. The
// planner spaces a warp's columns so that they all begin at the same place within a word.
template <class T>
struct ColumnTile : PlainView {
  static constexpr bool kByRows = false;

  const char* data;  // In the thread's first column.
  int64_t step_bytes;
  int row;  // Of the word's first element. It may lie before the tile.
  int column;
  int step;
  int depth;  // 0 if the word is past the tile.

  LOWRANK_DEVICE ColumnTile(const Source& source, const Task& task, int word, int first, int every)
      : step_bytes(times(every, source.col_bytes)), column(first), step(every) {
    const char* top = task.corner + times(first, source.col_bytes);
    data = top - lead_of(top) + word * kWordBytes;
    row = word * kPerWord<T> - lead_of(top) / int{sizeof(T)};
    depth = row < task.rows ? task.depth : 0;
  }

  LOWRANK_DEVICE int shift() const { return 0; }

  // Loads the next columns. Past the last, the rest of a run of four is zero.
  template <int kCols>
  LOWRANK_DEVICE void load_columns(uint4 (&held)[kCols], int done, int limit) {
    const char* address = ptx::opaque(data);
    const int left = ptx::opaque(depth - column - done);
    data += kCols * step_bytes;
#pragma unroll
    for (int j = 0; j < kCols; ++j, address += step_bytes) {
      if (j % 4 == 0 && done + j * step >= limit) break;
      held[j] = j * step < left ? ptx::load_once(address) : uint4{};
    }
  }
};

// The elements of a vector that meet one word of a factor of T.
template <class T, class Weight>
LOWRANK_DEVICE void read_weights(const Weight* vector, int word, Sum<T>* weights) {
  const uint4* from = reinterpret_cast<const uint4*>(vector + word * kPerWord<T>);
#pragma unroll
  for (int i = 0; i < kPerWord<T> / kPerWord<Weight>; ++i) {
    unpack<Weight>(from[i], weights + i * kPerWord<Weight>);
  }
}

}  // namespace lowrank
