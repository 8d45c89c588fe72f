// What the adapter warps of a block do while the others stream W: for each of the block's results
// they leave  scale * A T + add + bias  in shared memory. They go through the vectors in
// groups that share a pair and fill one mma.
#pragma once

#include "lowrank/device/down_projection.cuh"
#include "lowrank/device/rank_loader.cuh"
#include "lowrank/kernels/layer/params.h"

namespace lowrank::layer {

LOWRANK_DEVICE int adapter_thread() { return fresh_thread_id() - kGemmThreads; }
LOWRANK_DEVICE void adapter_barrier() { ptx::bar_sync(2, kAdapterThreads); }

// It lies in the header of shared memory, after the mbarrier.
struct Groups {
  static constexpr int kNoVector = 0xff;
  int pair_of_vector[kMostVectors];
  uint8_t members[kMostVectors][kOctet];
  int count;

  static LOWRANK_DEVICE Groups& get() { return *shared_at<Groups>(kChunkBytes); }

  // By the first adapter warp. A lane has two vectors.
  LOWRANK_DEVICE void find(const IndexParams& index, int vectors) {
    const int lane = lane_id();
    int pairs[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int vector = lane + i * kWarpSize;
      pairs[i] = pair_of_vector[vector] = vector < vectors ? pair_of(index, vector) : kNoPair;
    }
    const auto put = [&](int place, int vector) {
      members[place / kOctet][place % kOctet] = vector;
    };
    for (int placed = 0;; placed = round_up(placed, kOctet)) {
      const int left = max(pairs[0], pairs[1]);
      const unsigned lanes = __ballot_sync(kWholeWarp, left >= 0);
      if (lanes == 0) {
        if (lane == 0) count = placed / kOctet;
        return;
      }
      const int pair = __shfl_sync(kWholeWarp, left, __popc(~lanes & (lanes - 1)));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const unsigned matches = __ballot_sync(kWholeWarp, pairs[i] == pair);
        if (pairs[i] == pair) {
          put(placed + __popc(matches & ((1U << lane) - 1)), lane + i * kWarpSize);
          pairs[i] = kNoPair;
        }
        placed += __popc(matches);
      }
      if (placed + lane < round_up(placed, kOctet)) put(placed + lane, kNoVector);
    }
  }
};
static_assert(kChunkBytes + sizeof(Groups) <= kGemmHeaderBytes);

// A group's A, from the first row that the block needs.
struct alignas(kChunkBytes) GroupFactor {
  FoundFactor a;
  float scale;
  bool is_aligned;
};
static_assert(sizeof(GroupFactor) == kGroupBytes);

LOWRANK_DEVICE int slice_of(const FactorTable& table, int row) {
  int slice = 0;
  while (row >= table.span[slice].first_row + table.span[slice].rows) ++slice;
  return slice;
}

// Sets the terms to add + bias. A thread keeps to one row.
template <class T>
LOWRANK_DEVICE void start_terms(const Params& params, int top, int rows) {
  const int lanes_log2 = 32 - __clz(rows - 1);
  const int row = adapter_thread() & ((1 << lanes_log2) - 1);
  if (row >= rows) return;
  const FragmentTerms<T, 1> others(params.epilogue, top + row);
#pragma unroll 4
  for (int vector = adapter_thread() >> lanes_log2; vector < params.vectors;
       vector += kAdapterThreads >> lanes_log2) {
    const bool bad = Groups::get().pair_of_vector[vector] == kOutOfRange;
    float value = 0;
    others.apply(bad ? Scale<float>::out_of_range() : Scale<float>::missing(), others.load(vector),
                 &value);
    shared_at<float>(params.terms_offset)[vector * params.tiling.share_rows + row] = value;
  }
}

// Brings to shared memory the T of the slices that those rows belong to.
LOWRANK_DEVICE void gather_down(const Params& params, const FactorTable& table, int top, int rows) {
  const FactorTable::Span& last = table.span[slice_of(table, top + rows - 1)];
  const int first = table.span[slice_of(table, top)].first_rank;
  const int fragments = (last.first_rank + last.padded_rank - first) / 4;
  float* t = shared_at<float>(params.t_offset);
#pragma unroll 1
  for (int item = adapter_thread(); item < params.vectors * fragments; item += kAdapterThreads) {
    const int at = item / fragments * params.t.pitch + first + item % fragments * 4;
    if (params.t.partials == 1) {
      ptx::cp_async_cg(t + at, params.t.data + at, kChunkBytes);
    } else {
      *reinterpret_cast<uint4*>(t + at) = sum_partials(params.t, params.t.data + at);
    }
  }
  ptx::cp_async_commit();
  ptx::cp_async_wait<0>();
}

// The products for those of a block's rows that belong to one slice. An item is one step of ranks,
// of one band of rows, for one group. Each warp numbers its own from 0. All steps of a band and a
// group are one warp's, so no two warps add to the same term.
template <class F>
class SliceProducts {
 public:
  static constexpr int kAtOnce = kMostThinRank / kStepRanks;
  using Held = uint4[kAtOnce][2];

  LOWRANK_DEVICE SliceProducts(const Params& params, const FactorTable& table, int slice, int top,
                               int rows)
      : params_(params),
        first_rank_(table.span[slice].first_rank),
        first_row_(max(0, table.span[slice].first_row - top)),
        rows_(min(rows, table.span[slice].first_row + table.span[slice].rows - top) - first_row_),
        per_band_(1.0F / static_cast<float>(bands())) {
    const Groups& groups = Groups::get();
    const int group = adapter_thread();
    if (group < groups.count) {
      const int pair = groups.pair_of_vector[groups.members[group][0]];
      FoundFactor a = find_factor(table, slice, pair, kUp);
      a.data += times(top + first_row_ - table.span[slice].first_row, a.row_bytes);
      factors()[group] = {a, scale_for<float>(params.epilogue, pair, a.rank, a.scale).factor,
                          has_aligned_ranks<F>(a)};
    }
    adapter_barrier();
  }

  LOWRANK_DEVICE bool has_item(int number) const {
    return item(number).group < Groups::get().count;
  }

  // A thread takes one row.
  LOWRANK_DEVICE void prefetch() const {
    if (adapter_thread() >= rows_) return;
#pragma unroll 1
    for (int group = 0; group < Groups::get().count; ++group) {
      const FoundFactor& a = factors()[group].a;
      if (a.rank == 0) continue;
      const char* row = a.data + times(adapter_thread(), a.row_bytes);
      ptx::prefetch_l2(row);
      if (a.rank * sizeof(F) > kCacheLineBytes)
        ptx::prefetch_l2(row + times(a.rank - 1, a.col_bytes));
    }
  }

  LOWRANK_DEVICE void load(int first, Held& held) const {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const Item own = item(first + i);
      const GroupFactor& factor = factors()[own.group];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = min(own.row + 8 * half, rows_ - 1);
        held[i][half] = own.group >= Groups::get().count ? uint4{}
                        : factor.is_aligned ? load_ranks<F, true>(factor.a, row, own.rank)
                                            : load_ranks<F, false>(factor.a, row, own.rank);
      }
    }
  }

  LOWRANK_DEVICE void add_to_terms(int first, const Held& held) const {
    float sums[4] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce && has_item(first + i); ++i) {
      const Item own = item(ptx::opaque(first + i));
      const GroupFactor& factor = factors()[own.group];
      const uint8_t* members = Groups::get().members[own.group];
      const int vector = members[quad_id()];
      const float* t = shared_at<float>(params_.t_offset) + first_rank_ + own.rank;
      const uint4 ranks = vector != Groups::kNoVector && own.rank < factor.a.rank
                              ? *reinterpret_cast<const uint4*>(t + vector * params_.t.pitch)
                              : uint4{};
      Terms<F, true> a[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) a[j] = Terms<F, true>::at(&held[i][j % 2], j / 2);
      const Terms<float, true> b[] = {Terms<float, true>::at(&ranks, 0),
                                      Terms<float, true>::at(&ranks, 1)};
      mma_terms<BFloat16>(sums, a, b);
      if (step_of(i + 1) != 0) continue;
      float* terms = shared_at<float>(params_.terms_offset) + first_row_ + own.row;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int member = members[2 * lane_in_quad() + j % 2];
        if (member != Groups::kNoVector && own.row + j / 2 * 8 < rows_ && factor.a.rank > 0) {
          float& term = terms[member * params_.tiling.share_rows + j / 2 * 8];
          term = Scale<float>{factor.scale}.apply(sums[j], term);
        }
        sums[j] = 0;
      }
    }
  }

 private:
  // With the lane's first row and rank.
  struct Item {
    int group;
    int row;
    int rank;
  };

  LOWRANK_DEVICE int bands() const { return ceil_div(rows_, kBand); }
  LOWRANK_DEVICE int step_of(int number) const { return number & ((1 << params_.steps_log2) - 1); }
  LOWRANK_DEVICE GroupFactor* factors() const {
    return shared_at<GroupFactor>(params_.groups_offset);
  }

  LOWRANK_DEVICE Item item(int number) const {
    const int unit = adapter_thread() / kWarpSize + (number >> params_.steps_log2) * kAdapterWarps;
    // It is exact for numbers this small, and far shorter than an integer division.
    const auto group = static_cast<int>((static_cast<float>(unit) + 0.5F) * per_band_);
    return {group, (unit - group * bands()) * kBand + quad_id(),
            step_of(number) * kStepRanks + lane_in_quad() * kLaneRanks};
  }

  const Params& params_;
  int first_rank_;
  int first_row_;  // Of the block's.
  int rows_;
  float per_band_;
};

// The first items are in registers, and the others in L2, before T has come.
template <class F>
LOWRANK_DEVICE void add_products(const Params& params, const FactorTable& table, int top,
                                 int rows) {
  using Products = SliceProducts<F>;
  bool has_t = false;
#pragma unroll 1
  for (int slice = slice_of(table, top); slice <= slice_of(table, top + rows - 1); ++slice) {
    if (table.span[slice].rows == 0) continue;
    if (has_t) adapter_barrier();  // Until then, a warp may be reading the last slice's factors.
    const Products products(params, table, slice, top, rows);
#pragma unroll 1
    for (int first = 0; !has_t || products.has_item(first); first += Products::kAtOnce) {
      typename Products::Held held;
      products.load(first, held);
      if (!has_t) {
        if (products.has_item(Products::kAtOnce - 1)) products.prefetch();
        ptx::griddepcontrol_wait();
        gather_down(params, table, top, rows);
        adapter_barrier();
        has_t = true;
      }
      products.add_to_terms(first, held);
    }
  }
}

// For `rows` rows of Y from `top` on.
template <class T>
LOWRANK_DEVICE void compute_adapter_terms(const Params& params, const FactorTable& table, int top,
                                          int rows) {
  if (rows == 0) return ptx::griddepcontrol_wait();
  if (adapter_thread() < kWarpSize) Groups::get().find(table.index, params.vectors);
  adapter_barrier();
  start_terms<T>(params, top, rows);
  table.type == DType::kFloat32 ? add_products<float>(params, table, top, rows)
                                : add_products<T>(params, table, top, rows);
}

}  // namespace lowrank::layer
