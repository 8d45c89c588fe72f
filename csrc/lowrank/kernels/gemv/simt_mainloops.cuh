// Mainloops on the CUDA cores, for one vector or a few: a thread sums a small tile of rows and
// vectors in registers, and one butterfly of shuffles adds up the lanes' tiles.
#pragma once

#include "lowrank/kernels/gemv/mainloop.cuh"

namespace lowrank::gemv {

// Row-major: a row group of lanes shares kRows rows.
template <class T, int kVectors, int kHeld, Mainloop kMainloop, bool kUnaligned>
class SimtRowMainloop : public RowTile<T, kUnaligned> {
 public:
  LOWRANK_DEVICE SimtRowMainloop(const FactorView& factor, const Tile& tile, const Tiling& tiling)
      : RowTile<T, kUnaligned>(factor, tile),
        lanes_(1 << tiling.lanes_log2),
        lane_(thread_id() & (lanes_ - 1)),
        row_groups_(kThreads >> tiling.lanes_log2),
        row_group_(thread_id() >> tiling.lanes_log2),
        chunks_left_(this->chunks - lane_) {}

  LOWRANK_DEVICE void load(int row = 0, int position = 0) {
    row += row_group_;
    position += lane_;
    const char* corner = this->unwrapped(row, position);
    const int64_t row_step = times(row_groups_, this->line_bytes);
#pragma unroll
    for (int j = 0; j < kCols; ++j) {
      const bool inside = position + j * lanes_ < this->chunks;
      if (kRows > 1 && !inside) break;
      const char* address =
          corner + static_cast<unsigned>(j == 0 ? this->wrap(position) : j * lanes_) * kChunkBytes;
#pragma unroll
      for (int i = 0; i < kRows; ++i, address += row_step) {
        if (inside && row + i * row_groups_ < this->rows)
          held_[j][i] = ptx::ld_streaming(address, this->stays_in_l2);
      }
    }
  }

  template <bool kPins>
  LOWRANK_DEVICE TileSums<Acc<T>> view(const TileSums<Acc<T>>& sums) {
    TileSums<Acc<T>> own = sums.from(static_cast<unsigned>(lane_) / kWarpSize, row_group_);
    if constexpr (kPins) {
      own.pin();
      ptx::pin(lane_);
      ptx::pin(chunks_left_);
    }
    return own;
  }

  template <class X>
  LOWRANK_DEVICE void run(const SharedVectors<X>& x, const TileSums<Acc<T>>& sums) {
    int row = 0;
#pragma unroll 1
    do {
      Acc<T> sum[kRows * kVectors] = {};
      int position = 0;
#pragma unroll 1
      while (true) {
        multiply(x, position, sum);
        position += kCols * lanes_;
        if (kOneRound || !LOWRANK_RARELY(position < this->chunks)) break;
        load(row, position);
      }
      const int first = row;
      row += kRows * row_groups_;
      if (!kOneRound && LOWRANK_RARELY(row < this->rows)) load(row);
      butterfly<kRows * kVectors>(sum, 1, min(lanes_, kWarpSize), [&](unsigned i, Acc<T> total) {
        sums.put(0, i % kVectors, first + i / kVectors * row_groups_, total);
      });
    } while (!kOneRound && LOWRANK_RARELY(row < this->rows));
  }

 private:
  static constexpr bool kOneRound = is_one_round(kMainloop, kVectors == 1);
  static constexpr int kRows = register_shape(kMainloop, false, kHeld).rows;
  static constexpr int kCols = register_shape(kMainloop, false, kHeld).chunks;
  static constexpr int kValues = kPerChunk<T>;

  // Rows past the tile's end hold whatever the registers held. Their sums are dropped.
  template <class X>
  LOWRANK_DEVICE void multiply(const SharedVectors<X>& x, int done, Acc<T>* sum) {
#pragma unroll
    for (int j = 0; j < kCols; ++j, done += lanes_) {
      if (done >= chunks_left_) break;
      const int position = done + lane_;
      const int chunk = position - this->rotation + (j == 0 ? this->wrap(position) : 0);
      if (j == 0) this->template trim<kRows>(chunk, held_[j]);
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        Acc<T> xs[kValues];
        read_x<T>(x[v], chunk, xs);
#pragma unroll
        for (int i = 0; i < kRows; ++i) {
          Acc<T> values[kValues];
          unpack<T>(held_[j][i], values);
#pragma unroll
          for (int e = 0; e < kValues; ++e) sum[i * kVectors + v] += values[e] * xs[e];
        }
      }
    }
  }

  int lanes_;
  int lane_;
  int row_groups_;
  int row_group_;
  int chunks_left_;  // What is left of a row, from this lane's first chunk on.
  uint4 held_[kCols][kRows];
};

// Column-major: a thread owns the rows of one chunk, and the other threads of those rows take other
// columns.
template <class T, int kVectors, int kHeld>
class SimtColumnMainloop : public ColumnTile<T> {
 public:
  LOWRANK_DEVICE SimtColumnMainloop(const FactorView& factor, const Tile& tile,
                                    const Tiling& tiling)
      : ColumnTile<T>(factor, tile, thread_id() & ((1 << tiling.lanes_log2) - 1),
                      part_of(tiling) + (lane_id() >> tiling.lanes_log2 << tiling.warp_split_log2),
                      kThreads >> tiling.lanes_log2),
        lanes_(1 << tiling.lanes_log2),
        part_(part_of(tiling)),
        limit_(tile.cols) {}

  LOWRANK_DEVICE void load(int done = 0) { this->load_columns(held_, done, limit_); }

  template <class X>
  LOWRANK_DEVICE void run(const SharedVectors<X>& x, const TileSums<Acc<T>>& sums) {
    Acc<T> sum[kValues * kVectors] = {};
    int done = 0;
#pragma unroll 1
    while (true) {
#pragma unroll
      for (int j = 0; j < kCols; ++j) {
        if (j % 4 == 0 && done + j * this->step >= limit_) break;
        const int at = this->column + done + j * this->step;
        Acc<T> values[kValues];
        unpack<T>(held_[j], values);
#pragma unroll
        for (int v = 0; v < kVectors; ++v) {
          const Acc<T> element = at < limit_ ? static_cast<Acc<T>>(x[v][at]) : 0;
#pragma unroll
          for (int e = 0; e < kValues; ++e) sum[e * kVectors + v] += values[e] * element;
        }
      }
      done += kCols * this->step;
      if (!LOWRANK_RARELY(done < limit_)) break;
      load(done);
    }
    butterfly<kValues * kVectors>(sum, lanes_, kWarpSize, [&](unsigned i, Acc<T> total) {
      sums.put(part_, i % kVectors, this->row + static_cast<int>(i / kVectors), total);
    });
  }

 private:
  static constexpr int kCols = register_shape(Mainloop::kColumns, false, kHeld).chunks;
  static constexpr int kValues = kPerChunk<T>;

  static LOWRANK_DEVICE int part_of(const Tiling& tiling) {
    return thread_id() >> (kThreadsLog2 - tiling.warp_split_log2);
  }

  int lanes_;
  int part_;
  int limit_;
  uint4 held_[kCols];
};

// With kLean, the mainloops that would spill hold less. That never changes the order of a sum.
template <class T, int kCount, bool kLean>
struct SimtMainloops {
  static constexpr int kHeld =
      chunks_in_flight(kCount == 1 ? Method::kOneVector : Method::kRegisterTile) /
      (ptx::kIsShortOfRegisters && kLean && (kCount > 1 || sizeof(T) == 8) ? 2 : 1);
  using Element = T;
  static constexpr int kVectors = kCount;
  static constexpr bool kRoundsToTf32 = false;
  template <Mainloop kMainloop, bool kUnaligned>
  using Rows =
      SimtRowMainloop<T, kCount, kLean && kMainloop == Mainloop::kManyRows ? kHeld / 2 : kHeld,
                      kMainloop, kUnaligned>;
  using Columns = SimtColumnMainloop<T, kCount, kLean && kCount == 1 ? kHeld * 3 / 4 : kHeld>;
};

}  // namespace lowrank::gemv
