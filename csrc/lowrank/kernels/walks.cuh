// A tile of a factor times one vector, with the tile in registers. A thread issues all of its
// loads before it uses any, and the warps of a block never wait for each other.
#pragma once

#include "lowrank/kernels/reduce.cuh"

namespace lowrank {

using Registers = uint4[kWordsInFlight];

// The vector, widened, in shared memory. A word of a half-precision factor meets two words of it,
// so neighbouring lanes read every other word. Swapping the pairs in every second run of eight
// spreads them over all banks.
template <class T>
struct SharedVector {
  uint4* words;

  LOWRANK_DEVICE uint4& word(int i) const { return words[sizeof(T) == 2 ? i ^ (i >> 3 & 1) : i]; }

  LOWRANK_DEVICE Sum<T>& element(int i) const {
    return reinterpret_cast<Sum<T>*>(words)[sizeof(T) == 2 ? i ^ (i >> 3 & 4) : i];
  }
};

template <class T>
struct Tile {
  const char* data;
  int64_t line_bytes;  // From one line to the next.
  int rows;
  int depth;
  int lanes_log2;

  LOWRANK_DEVICE int lanes() const { return 1 << lanes_log2; }
  LOWRANK_DEVICE int lane() const { return thread_id() & (lanes() - 1); }
  LOWRANK_DEVICE int teams() const { return kThreads >> lanes_log2; }
  LOWRANK_DEVICE int team() const { return thread_id() >> lanes_log2; }

  LOWRANK_DEVICE void emit(const TileSums<Sum<T>>& sums, int part, int row, Sum<T> sum) const {
    if (row < rows) sums.at(part, 0, row) = sum;
  }
};

// A word at any element's address. If that is not aligned, the two aligned words around it are
// loaded and shifted together. Only words with a wanted byte are touched, so none can fault.
template <class T, bool kAligned>
struct Words {
  static LOWRANK_DEVICE void load(Registers& held, int slot, const char* address, int wanted) {
    if constexpr (kAligned) {
      held[slot] = ptx::load_once(address);
    } else {
      const int lead = lead_of(address);
      held[2 * slot] = ptx::load_cached(address - lead);
      if (lead + min(wanted, kWordBytes) > kWordBytes) {
        held[2 * slot + 1] = ptx::load_cached(address - lead + kWordBytes);
      }
    }
  }

  // Only the low four bits of `lead` count.
  static LOWRANK_DEVICE uint4 get(const Registers& held, int slot, int lead) {
    if constexpr (kAligned) {
      return held[slot];
    } else {
      return realign<T>(held[2 * slot], held[2 * slot + 1], lead);
    }
  }
};

// Row-major: a team of lanes shares kRows rows, and one butterfly sums them all.
template <class T, Walk kWalk, bool kAligned>
struct RowWalk {
  static constexpr int kRows = walk_shape(kWalk, kAligned).rows;
  static constexpr int kCols = walk_shape(kWalk, kAligned).words;
  static constexpr int kValues = kPerWord<T>;

  static LOWRANK_DEVICE void load(Registers& held, const Tile<T>& tile, int row = 0, int word = 0) {
    row += tile.team();
    word += tile.lane();
    const char* corner = tile.data + row * tile.line_bytes + word * kWordBytes;
    const int64_t row_step = tile.teams() * tile.line_bytes;
#pragma unroll
    for (int j = 0; j < kCols; ++j) {
      const int wanted = (tile.depth - (word + j * tile.lanes()) * kValues) * int{sizeof(T)};
      if (wanted <= 0) break;
      const char* address = corner + j * tile.lanes() * kWordBytes;
#pragma unroll
      for (int i = 0; i < kRows; ++i, address += row_step) {
        if (row + i * tile.teams() < tile.rows) {
          Words<T, kAligned>::load(held, j * kRows + i, address, wanted);
        }
      }
    }
  }

  // Goes on from the first load().
  static LOWRANK_DEVICE void run(Registers& held, const Tile<T>& tile, SharedVector<T> x,
                                 const TileSums<Sum<T>>& sums) {
    Sum<T> sum[kRows] = {};
    int row = 0;
    int word = 0;
#pragma unroll 1
    while (true) {
      multiply(held, tile, x, row + tile.team(), word + tile.lane(), sum);
      const int first = row + tile.team();
      word += kCols * tile.lanes();
      const bool rows_done = word * kValues >= tile.depth;
      if (rows_done) {
        word = 0;
        row += kRows * tile.teams();
      }
      if (row < tile.rows) load(held, tile, row, word);
      if (!rows_done) continue;
      butterfly<kRows>(sum, 1, min(tile.lanes(), kWarpSize), [&](int i, Sum<T> total) {
        tile.emit(sums, tile.lane() / kWarpSize, first + i * tile.teams(), total);
      });
      if (row >= tile.rows) return;
#pragma unroll
      for (int i = 0; i < kRows; ++i) sum[i] = 0;
    }
  }

 private:
  // Rows past the tile's end hold whatever the registers held. Their sums are dropped.
  static LOWRANK_DEVICE void multiply(const Registers& held, const Tile<T>& tile, SharedVector<T> x,
                                      int row, int word, Sum<T> (&sum)[kRows]) {
    const int lead_step = static_cast<int>(tile.line_bytes % kWordBytes);
    const int lead = lead_of(tile.data) + row * lead_step;
#pragma unroll
    for (int j = 0; j < kCols; ++j) {
      const int at = word + j * tile.lanes();
      const int wanted = (tile.depth - at * kValues) * int{sizeof(T)};
      if (wanted <= 0) break;
      constexpr int kSpread = kValues / kPerWord<Sum<T>>;
      Sum<T> weight[kValues];
#pragma unroll
      for (int h = 0; h < kSpread; ++h) {
        unpack<Sum<T>>(x.word(at * kSpread + h), weight + h * kPerWord<Sum<T>>);
      }
      uint4 words[kRows];
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        words[i] =
            Words<T, kAligned>::get(held, j * kRows + i, lead + i * tile.teams() * lead_step);
      }
      if (!kAligned && wanted < kWordBytes) {
#pragma unroll
        for (int i = 0; i < kRows; ++i) words[i] = truncate(words[i], wanted);
      }
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        Sum<T> values[kValues];
        unpack<T>(words[i], values);
#pragma unroll
        for (int e = 0; e < kValues; ++e) sum[i] += values[e] * weight[e];
      }
    }
  }
};

// Column-major: a thread owns the rows of one word, and the teams share the columns.
template <class T, bool kAligned>
struct ColumnWalk {
  static constexpr int kCols = walk_shape(Walk::kColumns, kAligned).rows;
  static constexpr int kValues = kPerWord<T>;
  static constexpr int kRun = 4;  // Columns that are skipped together, by a branch.

  static LOWRANK_DEVICE void load(Registers& held, const Tile<T>& tile, int col = 0) {
    col += tile.team();
    const int wanted = (tile.rows - tile.lane() * kValues) * int{sizeof(T)};
    const char* address = tile.data + col * tile.line_bytes + tile.lane() * kWordBytes;
    const int64_t step = tile.teams() * tile.line_bytes;
    if (wanted <= 0) return;
#pragma unroll
    for (int j = 0; j < kCols; ++j, address += step) {
      const bool inside = col + j * tile.teams() < tile.depth;
      if (j % kRun == 0 && !inside) break;
      if (inside) Words<T, kAligned>::load(held, j, address, wanted);
    }
  }

  static LOWRANK_DEVICE void run(Registers& held, const Tile<T>& tile, SharedVector<T> x,
                                 const TileSums<Sum<T>>& sums) {
    Sum<T> sum[kValues] = {};
    const int lead_step = static_cast<int>(tile.line_bytes % kWordBytes);
    int col = 0;
#pragma unroll 1
    while (true) {
#pragma unroll
      for (int j = 0; j < kCols; ++j) {
        const int at = col + tile.team() + j * tile.teams();
        if (j % kRun == 0 && at >= tile.depth) break;
        const bool inside = at < tile.depth;
        const Sum<T> weight = inside ? x.element(at) : 0;
        Sum<T> values[kValues];
        unpack<T>(Words<T, kAligned>::get(held, j, lead_of(tile.data) + at * lead_step), values);
#pragma unroll
        for (int e = 0; e < kValues; ++e) {
          if (inside) sum[e] += values[e] * weight;
        }
      }
      col += kCols * tile.teams();
      if (col >= tile.depth) break;
      load(held, tile, col);
    }
    const int part = thread_id() >> max(tile.lanes_log2, 5);
    butterfly<kValues>(sum, tile.lanes(), kWarpSize, [&](int i, Sum<T> total) {
      tile.emit(sums, part, tile.lane() * kValues + i, total);
    });
  }
};

// Calls `visit` with the walk that the plan chose. The switch is uniform across the grid.
template <class T, class Visit>
LOWRANK_DEVICE void with_walk(const Tiling& tiling, Visit visit) {
  const auto choose = [&]<bool kAligned>(std::bool_constant<kAligned>) {
    if (tiling.walk == Walk::kOneRow) return visit(RowWalk<T, Walk::kOneRow, kAligned>{});
    if (tiling.walk == Walk::kFewRows) return visit(RowWalk<T, Walk::kFewRows, kAligned>{});
    if (tiling.walk == Walk::kManyRows) return visit(RowWalk<T, Walk::kManyRows, kAligned>{});
    visit(ColumnWalk<T, kAligned>{});
  };
  if (tiling.aligned) return choose(std::true_type{});
  choose(std::false_type{});
}

}  // namespace lowrank
