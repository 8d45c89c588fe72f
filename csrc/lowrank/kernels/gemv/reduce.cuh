// Split-K: sums across the warps of a block and the blocks of a cluster, always in the same order.
#pragma once

#include "lowrank/kernels/gemv/butterfly.cuh"
#include "lowrank/kernels/gemv/sync.cuh"
#include "lowrank/kernels/gemv/tile.cuh"

namespace lowrank::gemv {

// The parts that split-K leaves of a fragment's sums.
template <class Value>
struct PartSums {
  const Value* first;
  int pitch;
  int count;

  template <int kRows>
  LOWRANK_DEVICE Fragment<Value, kRows> part(int number) const {
    return *reinterpret_cast<const Fragment<Value, kRows>*>(first + number * pitch);
  }

  template <int kRows>
  LOWRANK_DEVICE Fragment<Value, kRows> total() const {
    Fragment<Value, kRows> sums[kWarps] = {part<kRows>(0)};
    if (count == 1) return sums[0];
#pragma unroll
    for (int i = 1; i < kWarps; ++i) {
      if (i == 1 || count > (i < 4 ? 2 : 4)) sums[i] = part<kRows>(i);
    }
#pragma unroll
    for (int i = kWarps - 1; i > 0; --i) {  // A tree: each goes to i less its lowest bit.
#pragma unroll
      for (int row = 0; row < kRows; ++row) sums[i & (i - 1)].values[row] += sums[i].values[row];
    }
    return sums[0];
  }
};

// Sums in shared memory, as [part][slot][row]. One more part holds what the epilogue combines with
// their total.
template <class Value>
class TileSums {
 public:
  LOWRANK_DEVICE TileSums(Value* data, int pitch, int warp_split_log2, int rows, int slots)
      : data_(data),
        pitch_(pitch),
        part_pitch_(slots * pitch),
        parts_(1 << warp_split_log2),
        rows_(rows),
        slots_(slots) {}

  LOWRANK_DEVICE Value* at(int part, int slot, int row) const {
    return data_ + part * part_pitch_ + slot * pitch_ + row;
  }

  // A sum, or a fragment of them. It is dropped if it begins outside the tile.
  template <class Sums>
  LOWRANK_DEVICE void put(int part, int slot, int row, const Sums& sums) const {
    if (static_cast<unsigned>(row) < static_cast<unsigned>(rows_) && slot < slots_) {
      *reinterpret_cast<Sums*>(at(part, slot, row)) = sums;
    }
  }

  // The same sums, counted from that part and row.
  LOWRANK_DEVICE TileSums from(int part, int row) const {
    TileSums rest = *this;
    rest.data_ = at(part, 0, row);
    rest.rows_ = max(0, rows_ - row);
    return rest;
  }

  LOWRANK_DEVICE void pin() {
    ptx::pin_shared(data_);
    ptx::pin(rows_);
  }

  LOWRANK_DEVICE Value* extra(int slot, int row) const { return at(parts_, slot, row); }

  LOWRANK_DEVICE PartSums<Value> parts(int slot, int row) const {
    return {at(0, slot, row), part_pitch_, parts_};
  }

 private:
  Value* data_;
  int pitch_;
  int part_pitch_;
  int parts_;
  int rows_;
  int slots_;
};

// The fragments of totals that a thread finishes, and where they go.
template <class Value, int kRows, class Target>
struct OutputIterator {
  PartSums<Value> parts;
  Target* to;
  int64_t pitch;
  int at;
  int step;
  int left;  // Rows, from `at` on.

  LOWRANK_DEVICE void pin() {
    ptx::pin_shared(parts.first);
    ptx::pin(to);
    ptx::pin(left);
  }

  // Calls visit(total, extra) at each fragment.
  template <class Visit>
  LOWRANK_DEVICE void for_each(bool has_extra, Visit visit) {
    if (left <= 0) return;
#pragma unroll 1
    do {
      const auto extra =
          has_extra ? parts.template part<kRows>(parts.count) : Fragment<Value, kRows>{};
      visit(parts.template total<kRows>(), extra);
      parts.first += step;
      to += times(step, pitch);
      at += step;
      left -= step;
    } while (LOWRANK_RARELY(left > 0));
  }
};

// From the sums that a block's warps leave to the totals that it finishes. With split-K in a
// cluster, each block finishes a share of the tile's rows, and sends the others theirs.
template <class Value, int kRows>
class Totals {
 public:
  const TileSums<Value> warps;
  const int row;  // The first that this block finishes. The others follow as the tile's do.
  const int rows;

  LOWRANK_DEVICE Totals(const Tiling& tiling, const Tile& tile, const Vectors& vectors)
      : warps(shared_at<Value>(tiling.sums_offset), tiling.sums_pitch, tiling.warp_split_log2,
              tile.rows, vectors.count),
        row(tile.row + (cluster_part(tiling, tile) << tiling.share_log2) * tile.row_step),
        rows(max(0, min(tile.rows - (cluster_part(tiling, tile) << tiling.share_log2),
                        1 << tiling.share_log2))),
        tiling_(tiling),
        tile_(tile),
        vectors_(vectors),
        last_(tiling.cluster_split_log2 == 0
                  ? warps
                  : TileSums<Value>(warps.extra(0, 0), tiling.shares_pitch(),
                                    tiling.cluster_split_log2, rows, vectors.count)) {}

  // Puts values(rows) beside the totals, while the factor is on its way. It asks for kCount rows at
  // a time, which are the factor's, counted from `first`.
  template <int kCount, class ValuesOf>
  LOWRANK_DEVICE void stage_extra(ThreadMap map, int first, ValuesOf values) const {
    const int step = kRows == 1 ? map.step : 1;
    map.step *= kCount / kRows;
    for_each_fragment<kRows>(map, rows, [&](int at) {
      int own[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        own[i] = first + row + min(at + i * step, rows - 1) * tile_.row_step;
      const Fragment<Value, kCount> extra = values(own);
      if constexpr (kCount == kRows) {
        *reinterpret_cast<Fragment<Value, kRows>*>(last_.extra(map.slot, at)) = extra;
      } else {
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          if (at + i * step < rows) *last_.extra(map.slot, at + i * step) = extra.values[i];
        }
      }
    });
  }

  // Or else each fragment of stage_extra() would wait for DRAM in turn.
  LOWRANK_DEVICE void prefetch(const ThreadMap& map, const char* column, int64_t row_bytes) const {
    for_each_fragment<kRows>(map, rows, [&](int at) {
      ptx::prefetch_l2(column + times(row + at * tile_.row_step, row_bytes));
    });
  }

  // Waits for the warps, and for the cluster.
  LOWRANK_DEVICE void collect(const Sync& sync, Phase phase, const ThreadMap& map) const {
    sync.barrier(phase);
    if (!LOWRANK_RARELY(tiling_.cluster_split_log2 > 0)) return;
    const int part = cluster_part(tiling_, tile_);
    const int first_block = static_cast<int>(ptx::cluster_ctarank()) - part;
    for_each_fragment<kRows>(map, tile_.rows, [&](int at) {
      sync.st_async(phase, first_block + (at >> tiling_.share_log2),
                    last_.at(part, map.slot, at & ((1 << tiling_.share_log2) - 1)),
                    warps.parts(map.slot, at).template total<kRows>());
    });
    const int bytes = round_up(rows, kRows) * vectors_.count * int{sizeof(Value)};
    sync.wait_for_bytes(phase, bytes << tiling_.cluster_split_log2);
  }

  // The fragments that are this thread's. The first goes to `to`, which moves by `pitch` a row.
  template <class Target>
  LOWRANK_DEVICE OutputIterator<Value, kRows, Target> outputs(const ThreadMap& map, Target* to,
                                                              int64_t pitch) const {
    const int first = map.first * kRows;
    return {last_.parts(map.slot, first), to, pitch, first, map.step * kRows,
            map.active ? rows - first : 0};
  }

 private:
  static LOWRANK_DEVICE int cluster_part(const Tiling& tiling, const Tile& tile) {
    return tile.split & ((1 << tiling.cluster_split_log2) - 1);
  }

  const Tiling& tiling_;
  const Tile& tile_;
  const Vectors& vectors_;
  const TileSums<Value> last_;
};

}  // namespace lowrank::gemv
