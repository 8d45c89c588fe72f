// Y = A T for a rank up to 64, where Y's bytes are what counts. A tile's T streams past each strip
// of A, and Y goes from registers straight to memory. The warps share no barrier, so some multiply
// while others wait for their stores.
#pragma once

#include <bit>

#include "lowrank/blocks/strip_product.cuh"

namespace lowrank {

// Which strips of a tile, and which of its bands, a warp takes.
struct WarpStrips {
  int top;
  int row_step;
  int first_slot;
  int slot_step;
};

// A tile has `a`, its `rows`, their `first_row` in Y, and `count` vectors. It gives the vector of
// any slot of a band, which is meaningless past the last.
template <class Tile>
concept StripTile =
    requires(const Tile& tile) { tile.a.rank + tile.rows + tile.first_row + tile.count + tile[0]; };

// Brings `add` to a warp by cp.async, kQueuedBands bands ahead. A lane reads only what it has
// copied itself, so no barrier is needed.
template <class Y, StripTile Tile>
class AddQueue {
 public:
  LOWRANK_DEVICE AddQueue(const Tile& tile, const WarpStrips& own, const Matrix& add, int offset)
      : tile_(tile),
        own_(own),
        add_(add),
        data_(shared_at<uint4>(offset) +
              fresh_thread_id() / kWarpSize * (kQueueBytes / kChunkBytes) + lane_id()),
        top_(own.top + lane_in_quad() * kLaneCols),
        slot_(own.first_slot) {
    if (add.data == nullptr) return;
#pragma unroll 1
    for (int band = 0; band < kQueuedBands; ++band) push();
  }

  // The lane's chunks for its two vectors of the next band, or zeros without `add`.
  LOWRANK_DEVICE void pop(uint4 (&chunks)[2]) const {
    chunks[0] = chunks[1] = {};
    if (add_.data == nullptr) return;
    ptx::cp_async_wait<kQueuedBands - 1>();
    chunks[0] = data_[oldest_], chunks[1] = data_[oldest_ + kWarpSize];
  }

  // Refills what pop() has read, once that is in use.
  LOWRANK_DEVICE void push() {
    if (add_.data == nullptr) return;
    const int count = tile_.count;
    const int end = top_ < tile_.rows ? count - quad_id() : 0;
    const Y* from = static_cast<const Y*>(add_.data) + (tile_.first_row + top_);
    const int vectors[] = {tile_[slot_ + quad_id()], tile_[slot_ + quad_id() + 8]};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Y* own = from + times(vectors[i], add_.col_stride);
      if (slot_ + 8 * i < end) ptx::cp_async_cg(data_ + oldest_ + i * kWarpSize, own, kChunkBytes);
    }
    ptx::cp_async_commit();
    oldest_ = (oldest_ + 2 * kWarpSize) & (kQueueBytes / kChunkBytes - 1);
    slot_ += own_.slot_step;
    if (slot_ >= count) slot_ = own_.first_slot, top_ += own_.row_step;
  }

 private:
  const Tile& tile_;
  const WarpStrips& own_;
  const Matrix& add_;
  uint4* data_;
  int oldest_ = 0;
  int top_;  // These two are of the next band to ask for.
  int slot_;
};

// Takes a warp's strips to a Y and an `add` whose rows are whole, aligned chunks. `loader` has
// asked for the first. Each warp of the block has kQueueBytes of shared memory from `queue_offset`
// on.
template <class Y, class F, int kRanks, StripTile Tile>
LOWRANK_DEVICE void store_strips(const Tile& tile, const WarpStrips& own,
                                 StripLoader<F, kRanks>& loader, const SharedDown<kRanks>& t,
                                 const Matrix& y, const EpilogueParams& epilogue,
                                 int queue_offset) {
  // Whether the registers hold the next strip beside this one.
  constexpr bool kLoadsAhead =
      kRanks * (sizeof(F) == 4 && kSplitsFactors<Y> ? 2 : 1) < kMaxSmallRank;
  const int count = tile.count;
  const int rows = own.first_slot < count ? tile.rows : 0;
  if (own.top >= rows) return;
  AddQueue<Y, Tile> queue(tile, own, epilogue.add, queue_offset);
#pragma unroll 1
  for (int top = own.top; top < rows; top += own.row_step) {
    const StripProduct<F, Y, kRanks> product(loader);
    if (kLoadsAhead) loader.load(top + own.row_step);
    const int own_row = top + lane_in_quad() * kLaneCols;
    const int row = tile.first_row + min(own_row, rows - kLaneCols);
    const int end = own_row < rows ? count - quad_id() : 0;
    Y* const to = static_cast<Y*>(y.data) + row;
    const auto for_each_band = [&](auto finish) {
#pragma unroll 1
      for (int slot = own.first_slot; slot < count; slot += own.slot_step) {
        const int vectors[] = {tile[slot + quad_id()], tile[slot + quad_id() + 8]};
        float results[2][kLaneCols];
        product.multiply(t, slot >> floor_log2(kBand), results);
        finish(results);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          ptx::st_chunk_if(slot + 8 * i < end, to + times(vectors[i], y.col_stride),
                           std::bit_cast<uint4>(Fragment<Y, kLaneCols>::of(results[i])));
        }
      }
    };
    if (!epilogue.has_terms) {
      for_each_band([](float (& /*results*/)[2][kLaneCols]) {});
    } else {
      const FragmentTerms<Y, kLaneCols> terms(epilogue, row);
      for_each_band([&](float (&results)[2][kLaneCols]) {
        uint4 added[2];
        queue.pop(added);
        for (int i = 0; i < 2; ++i) terms.apply({1}, added[i], results[i]);
        queue.push();
      });
    }
    if (!kLoadsAhead) loader.load(top + own.row_step);
  }
}

}  // namespace lowrank
