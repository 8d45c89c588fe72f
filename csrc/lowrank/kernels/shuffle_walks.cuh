// Walks on the ordinary cores, for one vector or a few: a thread sums a small tile of rows and
// vectors in registers, and one butterfly of shuffles adds up the lanes' tiles.
#pragma once

#include "lowrank/kernels/walk.cuh"

namespace lowrank {

template <int kVectors>
inline constexpr int kShuffleWords =
    words_in_flight(kVectors == 1 ? Family::kShuffle : Family::kRegisterTile, false);

// Row-major: a team of lanes shares kRows rows.
template <class T, int kVectors, Walk kWalk, bool kRagged>
class ShuffleRowWalk : public RowTile<T, kRagged> {
 public:
  LOWRANK_DEVICE ShuffleRowWalk(const Source& source, const Task& task, const Tiling& tiling)
      : RowTile<T, kRagged>(source, task),
        lanes_(1 << tiling.lanes_log2),
        lane_(thread_id() & (lanes_ - 1)),
        teams_(kThreads >> tiling.lanes_log2),
        team_(thread_id() >> tiling.lanes_log2),
        words_left_(this->words - lane_) {}

  LOWRANK_DEVICE void load(int row = 0, int position = 0) {
    row += team_;
    position += lane_;
    const char* corner = this->unwrapped(row, position);
    const int64_t row_step = times(teams_, this->line_bytes);
#pragma unroll
    for (int j = 0; j < kCols; ++j) {
      const bool inside = position + j * lanes_ < this->words;
      if (kRows > 1 && !inside) break;
      const char* address =
          corner + static_cast<unsigned>(j == 0 ? this->wrap(position) : j * lanes_) * kWordBytes;
#pragma unroll
      for (int i = 0; i < kRows; ++i, address += row_step) {
        if (inside && row + i * teams_ < this->rows) held_[j][i] = ptx::load_once(address);
      }
    }
  }

  template <bool kPins>
  LOWRANK_DEVICE TileSums<Sum<T>> view(const TileSums<Sum<T>>& sums) {
    TileSums<Sum<T>> own = sums.from(static_cast<unsigned>(lane_) / kWarpSize, team_);
    if constexpr (kPins) {
      own.pin();
      ptx::pin(lane_);
      ptx::pin(words_left_);
    }
    return own;
  }

  template <class Weight>
  LOWRANK_DEVICE void run(const SharedVectors<Weight>& x, const TileSums<Sum<T>>& sums) {
    int row = 0;
#pragma unroll 1
    do {
      Sum<T> sum[kRows * kVectors] = {};
      int position = 0;
#pragma unroll 1
      while (true) {
        multiply(x, position, sum);
        position += kCols * lanes_;
        if (kOneRound || !LOWRANK_RARELY(position < this->words)) break;
        load(row, position);
      }
      const int first = row;
      row += kRows * teams_;
      if (!kOneRound && LOWRANK_RARELY(row < this->rows)) load(row);
      butterfly<kRows * kVectors>(sum, 1, min(lanes_, kWarpSize), [&](unsigned i, Sum<T> total) {
        sums.put(0, i % kVectors, first + i / kVectors * teams_, total);
      });
    } while (!kOneRound && LOWRANK_RARELY(row < this->rows));
  }

 private:
  static constexpr bool kOneRound = is_one_round(kWalk, kVectors == 1);
  static constexpr int kRows = walk_shape(kWalk, false, kShuffleWords<kVectors>).rows;
  static constexpr int kCols = walk_shape(kWalk, false, kShuffleWords<kVectors>).words;
  static constexpr int kValues = kPerWord<T>;

  // Rows past the tile's end hold whatever the registers held. Their sums are dropped.
  template <class Weight>
  LOWRANK_DEVICE void multiply(const SharedVectors<Weight>& x, int done, Sum<T>* sum) {
#pragma unroll
    for (int j = 0; j < kCols; ++j, done += lanes_) {
      if (done >= words_left_) break;
      const int position = done + lane_;
      const int word = position - this->rotation + (j == 0 ? this->wrap(position) : 0);
      if (j == 0) this->template trim<kRows>(word, held_[j]);
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        Sum<T> weights[kValues];
        read_weights<T>(x[v], word, weights);
#pragma unroll
        for (int i = 0; i < kRows; ++i) {
          Sum<T> values[kValues];
          unpack<T>(held_[j][i], values);
#pragma unroll
          for (int e = 0; e < kValues; ++e) sum[i * kVectors + v] += values[e] * weights[e];
        }
      }
    }
  }

  int lanes_;
  int lane_;
  int teams_;
  int team_;
  int words_left_;  // Of a row, from this lane's first on.
  uint4 held_[kCols][kRows];
};

// Column-major: a thread owns the rows of one word, and the teams share the columns.
template <class T, int kVectors>
class ShuffleColumnWalk : public ColumnTile<T> {
 public:
  LOWRANK_DEVICE ShuffleColumnWalk(const Source& source, const Task& task, const Tiling& tiling)
      : ColumnTile<T>(source, task, thread_id() & ((1 << tiling.lanes_log2) - 1),
                      part_of(tiling) + (lane_id() >> tiling.lanes_log2 << tiling.parts_log2),
                      kThreads >> tiling.lanes_log2),
        lanes_(1 << tiling.lanes_log2),
        part_(part_of(tiling)),
        limit_(task.depth) {}

  LOWRANK_DEVICE void load(int done = 0) { this->load_columns(held_, done, limit_); }

  template <class Weight>
  LOWRANK_DEVICE void run(const SharedVectors<Weight>& x, const TileSums<Sum<T>>& sums) {
    Sum<T> sum[kValues * kVectors] = {};
    int done = 0;
#pragma unroll 1
    while (true) {
#pragma unroll
      for (int j = 0; j < kCols; ++j) {
        if (j % 4 == 0 && done + j * this->step >= limit_) break;
        const int at = this->column + done + j * this->step;
        Sum<T> values[kValues];
        unpack<T>(held_[j], values);
#pragma unroll
        for (int v = 0; v < kVectors; ++v) {
          const Sum<T> weight = at < limit_ ? static_cast<Sum<T>>(x[v][at]) : 0;
#pragma unroll
          for (int e = 0; e < kValues; ++e) sum[e * kVectors + v] += values[e] * weight;
        }
      }
      done += kCols * this->step;
      if (!LOWRANK_RARELY(done < limit_)) break;
      load(done);
    }
    butterfly<kValues * kVectors>(sum, lanes_, kWarpSize, [&](unsigned i, Sum<T> total) {
      sums.put(part_, i % kVectors, this->row + static_cast<int>(i / kVectors), total);
    });
  }

 private:
  static constexpr int kCols = walk_shape(Walk::kColumns, false, kShuffleWords<kVectors>).words;
  static constexpr int kValues = kPerWord<T>;

  static LOWRANK_DEVICE int part_of(const Tiling& tiling) {
    return thread_id() >> (kThreadsLog2 - tiling.parts_log2);
  }

  int lanes_;
  int part_;
  int limit_;
  uint4 held_[kCols];
};

template <class T, int kCount>
struct ShuffleWalks {
  using Element = T;
  static constexpr int kVectors = kCount;
  static constexpr bool kRoundsToTf32 = false;
  // With several vectors, its sums would not fit in registers.
  static constexpr bool kHasManyRows = kCount == 1;
  template <Walk kWalk, bool kRagged>
  using Rows = ShuffleRowWalk<T, kCount, kWalk, kRagged>;
  using Columns = ShuffleColumnWalk<T, kCount>;
};

}  // namespace lowrank
