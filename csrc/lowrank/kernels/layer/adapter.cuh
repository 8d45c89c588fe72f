// What the adapter warps of a block do while the others stream W: for each of the block's results
// they leave  scale * A T + add + bias  in shared memory. Each pair in use is multiplied by all
// vectors, and only the results of its own are kept.
#pragma once

#include "lowrank/device/down_projection.cuh"
#include "lowrank/device/rank_loader.cuh"
#include "lowrank/kernels/layer/params.h"

namespace lowrank::layer {

LOWRANK_DEVICE int adapter_thread() { return fresh_thread_id() - kGemmThreads; }
LOWRANK_DEVICE void adapter_barrier() { ptx::bar_sync(2, kAdapterThreads); }

// It lies in the header of shared memory, after the mbarrier.
struct PairsInUse {
  int of_vector[kMostVectors];
  int distinct[kMostVectors];
  int count;

  static LOWRANK_DEVICE PairsInUse& get() { return *shared_at<PairsInUse>(kChunkBytes); }

  // By the first adapter warp. A lane has two vectors.
  LOWRANK_DEVICE void find(const IndexParams& index, int vectors) {
    int pairs[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int vector = lane_id() + i * kWarpSize;
      pairs[i] = of_vector[vector] = vector < vectors ? pair_of(index, vector) : kNoPair;
    }
    for (int found = 0;; ++found) {
      const int left = max(pairs[0], pairs[1]);
      const unsigned lanes = __ballot_sync(kWholeWarp, left >= 0);
      const int pair = __shfl_sync(kWholeWarp, left, __popc(~lanes & (lanes - 1)));
      if (lane_id() == 0) (lanes == 0 ? count : distinct[found]) = lanes == 0 ? found : pair;
      if (lanes == 0) return;
      for (int& own : pairs) own = own == pair ? kNoPair : own;
    }
  }
};
static_assert(kChunkBytes + sizeof(PairsInUse) <= kGemmHeaderBytes);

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
    const bool bad = PairsInUse::get().of_vector[vector] == kOutOfRange;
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

// One step of ranks, of one band of rows, of one pair's A. A warp's items are numbered from 0, and
// all steps of a band and a pair are one warp's, so no two warps add to the same term.
template <class F>
class UpItem {
 public:
  LOWRANK_DEVICE UpItem(const Params& params, const FactorTable& table, int slice, int top,
                        int rows, int number)
      : params_(params), span_(table.span[slice]), top_(top), rows_(rows) {
    const int bands_log2 = 32 - __clz((rows - 1) / kBand);
    const int unit = adapter_thread() / kWarpSize + (number >> params.steps_log2) * kAdapterWarps;
    const PairsInUse& pairs = PairsInUse::get();
    pair_ = unit >> bands_log2 < pairs.count ? pairs.distinct[unit >> bands_log2] : kNoPair;
    first_rank_ = (number & ((1 << params.steps_log2) - 1)) * kStepRanks;
    row_ = (unit & ((1 << bands_log2) - 1)) * kBand + quad_id();
    a_ = find_factor(table, slice, pair_, kUp);
  }

  LOWRANK_DEVICE bool is_past_the_last() const { return pair_ == kNoPair; }

  LOWRANK_DEVICE void prefetch() const {
    if (first_rank_ >= a_.rank || lane_in_quad() >= 2) return;
    ptx::prefetch_l2(a_.data + times(row_of_a(lane_in_quad()), a_.row_bytes) +
                     times(first_rank_, a_.col_bytes));
  }

  LOWRANK_DEVICE void load(uint4 (&held)[2]) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      held[i] = has_aligned_ranks<F>(a_) ? load_ranks<F, true>(a_, row_of_a(i), own_rank())
                                         : load_ranks<F, false>(a_, row_of_a(i), own_rank());
    }
  }

  LOWRANK_DEVICE void add_to_terms(const uint4 (&held)[2]) const {
    if (first_rank_ >= a_.rank) return;
    const auto scale = scale_for<float>(params_.epilogue, pair_, a_.rank, a_.scale);
    Terms<F, true> a[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) a[i] = Terms<F, true>::at(&held[i % 2], i / 2);
    const float* t = shared_at<float>(params_.t_offset) + span_.first_rank + own_rank();
#pragma unroll 1
    for (int first = 0; first < params_.vectors; first += kOctet) {
      const int vector = first + 2 * lane_in_quad();
      const int* pairs = PairsInUse::get().of_vector + vector;
      const bool mine[] = {pairs[0] == pair_, pairs[1] == pair_};
      if (__ballot_sync(kWholeWarp, mine[0] || mine[1]) == 0) continue;
      const float* from = t + min(first + quad_id(), params_.vectors - 1) * params_.t.pitch;
      const uint4 ranks = own_rank() < a_.rank ? *reinterpret_cast<const uint4*>(from) : uint4{};
      const Terms<float, true> b[] = {Terms<float, true>::at(&ranks, 0),
                                      Terms<float, true>::at(&ranks, 1)};
      float sums[4] = {};
      mma_terms<BFloat16>(sums, a, b);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = row_ + i / 2 * 8;
        if (!mine[i % 2] || row >= rows_ || row_of_a(i / 2) != top_ + row - span_.first_row)
          continue;
        float& term = shared_at<float>(
            params_.terms_offset)[(vector + i % 2) * params_.tiling.share_rows + row];
        term = scale.apply(sums[i], term);
      }
    }
  }

 private:
  LOWRANK_DEVICE int own_rank() const { return first_rank_ + lane_in_quad() * kLaneRanks; }

  // Of the lane's two rows. One that belongs to another slice reads the nearest of this one.
  LOWRANK_DEVICE int row_of_a(int which) const {
    return max(0, min(top_ + row_ + 8 * which - span_.first_row, span_.rows - 1));
  }

  const Params& params_;
  const FactorTable::Span& span_;
  int top_;
  int rows_;
  int pair_;
  int first_rank_;
  int row_;
  FoundFactor a_;
};

// The first items are in registers, and the others in L2, before T has come.
template <class F>
LOWRANK_DEVICE void add_products(const Params& params, const FactorTable& table, int top,
                                 int rows) {
  constexpr int kAtOnce = 2;
  bool has_t = false;
#pragma unroll 1
  for (int slice = slice_of(table, top), first = 0;;) {
    const auto item = [&](int i) {
      return UpItem<F>(params, table, slice, top, rows, ptx::opaque(first + i));
    };
    const bool is_empty = table.span[slice].rows == 0;
    uint4 held[kAtOnce][2];
#pragma unroll
    for (int i = 0; i < kAtOnce && !is_empty; ++i) item(i).load(held[i]);
    if (!has_t) {
#pragma unroll 1
      for (int i = kAtOnce; !item(i).is_past_the_last(); ++i) item(i).prefetch();
      ptx::griddepcontrol_wait();
      gather_down(params, table, top, rows);
      adapter_barrier();
      has_t = true;
    }
#pragma unroll
    for (int i = 0; i < kAtOnce && !is_empty; ++i) item(i).add_to_terms(held[i]);
    first += kAtOnce;
    if (!item(0).is_past_the_last()) continue;
    if (slice == slice_of(table, top + rows - 1)) return;
    ++slice;
    first = 0;
  }
}

// For `rows` rows of Y from `top` on.
template <class T>
LOWRANK_DEVICE void compute_adapter_terms(const Params& params, const FactorTable& table, int top,
                                          int rows) {
  if (rows == 0) return ptx::griddepcontrol_wait();
  if (adapter_thread() < kWarpSize) PairsInUse::get().find(table.index, params.vectors);
  adapter_barrier();
  start_terms<T>(params, top, rows);
  table.type == DType::kFloat32 ? add_products<float>(params, table, top, rows)
                                : add_products<T>(params, table, top, rows);
}

}  // namespace lowrank::layer
