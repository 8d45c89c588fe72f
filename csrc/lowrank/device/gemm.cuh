// A tile of a factor's rows times up to 64 vectors, on the tensor cores of sm_80 and later. Both go
// through shared memory by cp.async, several stages ahead of the arithmetic. The factor is mma's
// 16-row operand, so a few vectors waste little.
#pragma once

#include <concepts>

#include "lowrank/device/tile_loader.cuh"

namespace lowrank {

template <class Loader, class T>
concept StageLoader = requires(const Loader loader, char* stage, StageLayout<T> layout) {
  // Starts to bring the columns from that one on to a stage. cp_async_wait() waits for them.
  loader.load(stage, layout, 0);
};

LOWRANK_DEVICE void gemm_barrier() { ptx::bar_sync(1, kGemmThreads); }

// 16 rows of a step's columns, as mma takes them: as its first operand, or with kVectors as the
// second operands of two octets. With kSplit each value is the sum of two bfloat16 terms, which
// have float32's range and 16 bits of precision, and hold float16 exactly.
template <class T, bool kSplit, bool kVectors>
struct MmaOperand {
  static constexpr bool kHasLow = kSplit && !std::is_same_v<T, BFloat16>;
  uint4 high;
  uint4 low;

  // Rows after `last` repeat it.
  LOWRANK_DEVICE MmaOperand(const char* stage, const StageLayout<T>& layout, int top, int last,
                            int step, int lane) {
    // The operand is four 8 x 8 matrices, each in the lower or upper rows and the left or right
    // columns.
    const auto row_of = [&](int matrix, int row) {
      return min(top + row + 8 * (kVectors ? matrix / 2 : matrix % 2), last);
    };
    const auto eighth_of = [&](int matrix) {
      return 2 * step + (kVectors ? matrix % 2 : matrix / 2);
    };
    float2 pairs[4];
    if constexpr (sizeof(T) == 2) {
      high = ptx::ldmatrix(stage + layout.offset(row_of(lane / 8, lane % 8), eighth_of(lane / 8)));
      if constexpr (kHasLow) {
        pairs[0] = widen_pair<T>(high.x), pairs[1] = widen_pair<T>(high.y);
        pairs[2] = widen_pair<T>(high.z), pairs[3] = widen_pair<T>(high.w);
      }
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int offset = layout.offset(row_of(i, lane / 4), 2 * eighth_of(i) + lane % 4 / 2);
        pairs[i] = *reinterpret_cast<const float2*>(stage + offset + lane % 2 * sizeof(float2));
      }
    }
    if constexpr (kHasLow) {
      split(pairs[0], high.x, low.x);
      split(pairs[1], high.y, low.y);
      split(pairs[2], high.z, low.z);
      split(pairs[3], high.w, low.w);
    }
  }

  static LOWRANK_DEVICE void split(float2 pair, uint32_t& first, uint32_t& second) {
    first = narrow_pair<BFloat16>(pair.x, pair.y);
    const float2 rounded = widen_pair<BFloat16>(first);
    second = narrow_pair<BFloat16>(pair.x - rounded.x, pair.y - rounded.y);
  }
};

// The finished sums of the rows that this block is to store.
struct TileTotals {
  const float* data;  // [part][slot][row]
  int parts;
  int part_pitch;
  int pitch;
  int first_row;  // In the tile.
  int rows;

  template <int kCount>
  LOWRANK_DEVICE Fragment<float, kCount> at(int slot, int row) const {
    using Sums = Fragment<float, kCount>;
    const float* from = data + slot * pitch + row;
    Sums total = *reinterpret_cast<const Sums*>(from);
#pragma unroll 2
    for (int part = 1; part < parts; ++part) {
      const Sums next = *reinterpret_cast<const Sums*>(from + part * part_pitch);
#pragma unroll
      for (int i = 0; i < kCount; ++i) total.values[i] += next.values[i];
    }
    return total;
  }
};

// The rows of a tile that this block finishes: all, or in a cluster its share.
struct RowShare {
  int first;
  int count;

  LOWRANK_DEVICE RowShare(const GemmTiling& tiling, int rows)
      : first((static_cast<int>(blockIdx.x) & ((1 << tiling.cluster_log2) - 1)) *
              tiling.share_rows),
        count(max(0, min(tiling.share_rows, rows - first))) {}
};

// With a cluster, every thread of a block calls this once, before TileGemm::totals().
LOWRANK_DEVICE void open_cluster(const GemmTiling& tiling) {
  if (tiling.cluster_log2 == 0) return;
  if (thread_id() == 0) ptx::mbarrier_init(shared_at<uint64_t>(0));
  ptx::cluster_arrive_relaxed();
}

// For the first kGemmThreads threads of a block.
template <class F, class X, int kOctets>
class TileGemm {
 public:
  LOWRANK_DEVICE TileGemm(const GemmTiling& tiling, int rows, int vectors, int cols)
      : tiling_(tiling),
        rows_(rows),
        vectors_(vectors),
        cols_(cols),
        top_((warp_id() & ((1 << tiling.row_warps_log2) - 1)) * kWarpRows),
        part_(warp_id() >> tiling.row_warps_log2) {}

  // Starts the factor's first stages, for a caller that must wait before it can read the vectors.
  template <StageLoader<F> Factor>
  LOWRANK_DEVICE void preload(const Factor& factor) {
#pragma unroll 1
    for (int i = 0; i < kGemmStages - 1 && col_of(i) < cols_; ++i) {
      factor.load(stage(i), StageLayout<F>(tiling_), col_of(i));
    }
    preloaded_ = true;
  }

  template <StageLoader<F> Factor, StageLoader<X> Vectors>
  LOWRANK_DEVICE void run(const Factor& factor, const Vectors& x) {
#pragma unroll 1
    for (int i = 1 - kGemmStages; i < 0 || col_of(i) < cols_; ++i) {
      if (i >= 0) {
        ptx::cp_async_wait<kGemmStages - 2>();
        gemm_barrier();
      }
      const int ahead = i + kGemmStages - 1;
      if (col_of(ahead) < cols_) {
        if (i >= 0 || !preloaded_)
          factor.load(stage(ahead), StageLayout<F>(tiling_), col_of(ahead));
        x.load(stage(ahead) + tiling_.x_offset, StageLayout<X>(tiling_), col_of(ahead));
      }
      ptx::cp_async_commit();
      if (i >= 0 && is_active())
        multiply(stage(i), min(1 << tiling_.stage_cols_log2, cols_ - col_of(i)));
    }
  }

  // Adds up the warps' sums, and the cluster's.
  LOWRANK_DEVICE TileTotals totals() const {
    float* sums = shared_at<float>(kGemmHeaderBytes);
    const int pitch = tiling_.sums_pitch();
    const TileTotals own{sums, 1 << tiling_.col_warps_log2, tiling_.tile_vectors * pitch, pitch, 0,
                         rows_};
    gemm_barrier();
    if (is_active()) store_sums(sums + part_ * own.part_pitch, pitch);
    gemm_barrier();
    return tiling_.cluster_log2 == 0 ? own : exchange(own);
  }

 private:
  static constexpr bool kSplit = sizeof(F) == 4 || sizeof(X) == 4;
  using Mma = std::conditional_t<kSplit, BFloat16, F>;

  LOWRANK_DEVICE int col_of(int number) const { return number << tiling_.stage_cols_log2; }
  LOWRANK_DEVICE char* stage(int number) const {
    return shared_at<char>(kGemmHeaderBytes + (number & (kGemmStages - 1)) * tiling_.stage_bytes);
  }
  LOWRANK_DEVICE bool is_active() const {
    return top_ < rows_ && part_ >> tiling_.col_warps_log2 == 0;
  }

  LOWRANK_DEVICE void multiply(const char* stage, int cols) {
    using Band = MmaOperand<F, kSplit, false>;
    using Octets = MmaOperand<X, kSplit, true>;
    const StageLayout<F> f_layout(tiling_);
    const StageLayout<X> x_layout(tiling_);
    const int lane = fresh_thread_id() & (kWarpSize - 1);
#pragma unroll 1
    for (int step = part_; step * kStepCols < cols; step += 1 << tiling_.col_warps_log2) {
      const Band bands[] = {Band(stage, f_layout, top_, rows_ - 1, step, lane),
                            Band(stage, f_layout, top_ + 16, rows_ - 1, step, lane)};
      const char* vectors = stage + tiling_.x_offset;
#pragma unroll
      for (int octet = 0; octet < kOctets; octet += 2) {
        if (octet > 0 && octet * kOctet >= vectors_) break;
        const Octets x(vectors, x_layout, 0, 2 * kOctet - 1, step, lane);
        vectors += x_layout.offset(2 * kOctet, 0);
        const auto add = [&](uint4 Band::* term, uint4 both) {
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            ptx::mma<Mma>(sum_[i][octet], bands[i].*term, both.x, both.y);
            ptx::mma<Mma>(sum_[i][octet + 1], bands[i].*term, both.z, both.w);
          }
        };
        add(&Band::high, x.high);
        if constexpr (Band::kHasLow) add(&Band::low, x.high);
        if constexpr (Octets::kHasLow) add(&Band::high, x.low);
      }
    }
  }

  LOWRANK_DEVICE void store_sums(float* to, int pitch) const {
    const int lane = fresh_thread_id() % kWarpSize;
    const int top = top_ + lane / 4;
    to += lane % 4 * 2 * pitch + top;
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      if (octet * kOctet >= vectors_) break;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (top + i / 2 * 8 < rows_) to[i % 2 * pitch + i / 2 * 8] = sum_[i / 4][octet][i % 4];
      }
      to += kOctet * pitch;
    }
  }

  // Each block of the cluster sends every other one the sums of that one's rows.
  LOWRANK_DEVICE TileTotals exchange(const TileTotals& own) const {
    uint64_t* mbarrier = shared_at<uint64_t>(0);
    const RowShare share(tiling_, rows_);
    const int blocks = 1 << tiling_.cluster_log2;
    float* inbox = shared_at<float>(tiling_.inbox_offset);
    const int pitch = tiling_.share_rows;
    const TileTotals all{inbox, blocks,      tiling_.tile_vectors * pitch,
                         pitch, share.first, share.count};
    ptx::cluster_wait();
    const int lanes_log2 = 32 - __clz((rows_ - 1) / 4);
    const int row = (fresh_thread_id() & ((1 << lanes_log2) - 1)) * 4;
    if (row < rows_) {
      const int block = row / pitch;
      float* to = inbox + (static_cast<int>(blockIdx.x) & (blocks - 1)) * all.part_pitch + row -
                  block * pitch;
#pragma unroll 2
      for (int slot = thread_id() >> lanes_log2; slot < vectors_;
           slot += kGemmThreads >> lanes_log2) {
        const auto sums = own.template at<4>(slot, row);
        ptx::st_async<sizeof sums>(block, to + slot * pitch, &sums, mbarrier);
      }
    }
    if (thread_id() == 0) {
      ptx::mbarrier_expect_tx(mbarrier,
                              blocks * vectors_ * round_up(share.count, 4) * int{sizeof(float)});
    }
    ptx::mbarrier_wait(mbarrier);
    return all;
  }

  const GemmTiling& tiling_;
  int rows_;
  int vectors_;
  int cols_;
  int top_;
  int part_;
  bool preloaded_ = false;
  float sum_[2][kOctets][4] = {};
};

// Shares a tile's totals among the threads, as fragments of kCount rows. A thread keeps to one.
template <int kCount>
struct OutputMap {
  int row;
  int count;  // Of the fragment's rows, those inside the tile. Not positive without work.
  int first_slot;
  int slot_step;

  LOWRANK_DEVICE explicit OutputMap(int rows) {
    const int lanes_log2 = 32 - __clz(max(rows - 1, 0) / kCount);
    const int thread = fresh_thread_id();
    row = (thread & ((1 << lanes_log2) - 1)) * kCount;
    count = min(kCount, rows - row);
    first_slot = thread >> lanes_log2;
    slot_step = kGemmThreads >> lanes_log2;
  }
};

// Which run of a tile's columns a block multiplies.
struct ColumnSplit {
  int first;
  int count;

  LOWRANK_DEVICE ColumnSplit(const GemmTiling& tiling, int cols)
      : first((static_cast<int>(blockIdx.x) & ((1 << tiling.split_k_log2) - 1)) *
              tiling.split_cols),
        count(max(0, min(tiling.split_cols, cols - first))) {}
};

}  // namespace lowrank
