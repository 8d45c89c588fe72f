// What the adapter warps of a block do while the others stream W: for each of the block's results
// they leave  scale * A T + add + bias  in shared memory. That is little work, and each vector may
// have another A, so it runs on the CUDA cores.
#pragma once

#include "lowrank/device/down_projection.cuh"
#include "lowrank/kernels/layer/params.h"

namespace lowrank::layer {

LOWRANK_DEVICE int adapter_thread() { return thread_id() - kGemmThreads; }
LOWRANK_DEVICE void adapter_barrier() { ptx::bar_sync(2, kAdapterThreads); }

LOWRANK_DEVICE int slice_of(const FactorTable& table, int row) {
  int slice = 0;
  while (row >= table.span[slice].first_row + table.span[slice].rows) ++slice;
  return slice;
}

// Some ranks of one row of A. It stays in registers for as long as the vectors use the same pair.
template <class T>
class UpFragment {
 public:
  static constexpr int kRanks = 16;

  LOWRANK_DEVICE UpFragment(const Params& params, const FactorTable& table, int row)
      : params_(params),
        table_(table),
        slice_(slice_of(table, row)),
        row_(row - table.span[slice_].first_row) {}

  LOWRANK_DEVICE int first_rank() const { return table_.span[slice_].first_rank; }

  LOWRANK_DEVICE void prefetch(int pair) const {
    const FoundFactor a = find_factor(table_, slice_, pair, kUp);
    const char* line = a.data + times(row_, a.row_bytes);
    const int step = kCacheLineBytes / size_of(table_.type);
    for (int at = 0; at < a.rank; at += step) ptx::prefetch_l2(line + times(at, a.col_bytes));
  }

  // With `early` it loads only whole chunks, which come from L2, and else leaves it for later.
  LOWRANK_DEVICE void load(int pair, int first, bool early) {
    if (pair == pair_ && first == first_) return;
    const FoundFactor a = find_factor(table_, slice_, pair, kUp);
    const char* from = a.data + times(row_, a.row_bytes) + times(first, a.col_bytes);
    count_ = a.rank - first;
    const bool by_chunks = a.col_bytes == size_of(table_.type) && misalignment(from) == 0 &&
                           a.rank % kRankMultiple == 0;
    if (early && !by_chunks) return;
    pair_ = pair;
    first_ = first;
    scale_ = scale_for<float>(params_.epilogue, pair, max(count_, 0), a.scale);
    table_.type == DType::kFloat32 ? load_values<float>(from, a.col_bytes, by_chunks)
                                   : load_values<T>(from, a.col_bytes, by_chunks);
  }

  // `t` is padded with zeros to a multiple of kRankMultiple.
  LOWRANK_DEVICE float add_product(const float* t, float terms) const {
    float sums[2] = {};
#pragma unroll
    for (int at = 0; at < kRanks; at += kRankMultiple) {
      if (at >= count_) break;
      float ts[kRankMultiple];
      read_fragment<kRankMultiple>(t + first_ + at, ts);
#pragma unroll
      for (int i = 0; i < kRankMultiple; ++i) sums[i % 2] += values_[at + i] * ts[i];
    }
    return scale_.apply(sums[0] + sums[1], terms);
  }

 private:
  template <class F>
  LOWRANK_DEVICE void load_values(const char* from, int64_t col_bytes, bool by_chunks) {
    if (by_chunks) {
      uint4 chunks[kRanks / kPerChunk<F>] = {};
#pragma unroll
      for (int i = 0; i < kRanks / kPerChunk<F>; ++i) {
        if (i * kPerChunk<F> < count_) chunks[i] = ptx::ld_relaxed(from + i * kChunkBytes);
      }
#pragma unroll
      for (int i = 0; i < kRanks / kPerChunk<F>; ++i)
        unpack<F>(chunks[i], values_ + i * kPerChunk<F>);
    } else {
#pragma unroll
      for (int i = 0; i < kRanks; ++i, from += col_bytes) {
        values_[i] = static_cast<float>(i < count_ ? *reinterpret_cast<const F*>(from) : F{});
      }
    }
  }

  const Params& params_;
  const FactorTable& table_;
  int slice_;
  int row_;
  int pair_ = kNoPair;
  int first_ = -1;
  int count_ = 0;
  Scale<float> scale_{};
  float values_[kRanks];
};

// Brings to shared memory the T of the slices that those rows belong to.
LOWRANK_DEVICE void gather_down(const Params& params, const FactorTable& table, int top, int rows) {
  const FactorTable::Span& last = table.span[slice_of(table, top + rows - 1)];
  const int first = table.span[slice_of(table, top)].first_rank;
  const int fragments = (last.first_rank + last.padded_rank - first) / 4;
  float* t = shared_at<float>(params.t_offset);
#pragma unroll 1
  for (int item = adapter_thread(); item < params.vectors * fragments; item += kAdapterThreads) {
    const int at = item / fragments * params.t.pitch + first + item % fragments * 4;
    *reinterpret_cast<uint4*>(t + at) = sum_partials<8>(params.t, params.t.data + at);
  }
}

// For `rows` rows of Y from `top` on. A thread takes one row, and a run of the vectors.
template <class T>
LOWRANK_DEVICE void compute_adapter_terms(const Params& params, const FactorTable& table, int top,
                                          int rows) {
  if (rows == 0) return ptx::griddepcontrol_wait();
  int* pairs = shared_at<SearchState>(SearchState::kOffset)->listed;
  if (adapter_thread() < params.vectors)
    pairs[adapter_thread()] = pair_of(table.index, adapter_thread());
  adapter_barrier();

  const int lanes_log2 = 32 - __clz(rows - 1);
  const int row = adapter_thread() & ((1 << lanes_log2) - 1);
  const int run = (params.vectors - 1 >> (kAdapterThreadsLog2 - lanes_log2)) + 1;
  const int begin = (adapter_thread() >> lanes_log2) * run;
  const int end = row < rows ? min(begin + run, params.vectors) : 0;
  const int pitch = params.tiling.share_rows;
  float* terms = shared_at<float>(params.terms_offset) + row;
  UpFragment<T> up(params, table, top + min(row, rows - 1));
#pragma unroll 1
  for (int vector = begin; vector < end; ++vector) {
    if (vector == begin || pairs[vector] != pairs[vector - 1]) up.prefetch(pairs[vector]);
  }
  if (begin < end) {
    const FragmentTerms<T, 1> others(params.epilogue, top + row);
#pragma unroll 4
    for (int vector = begin; vector < end; ++vector) {
      float value = 0;
      others.apply(Scale<float>::missing(), others.load(vector), &value);
      terms[vector * pitch] = value;
    }
    up.load(pairs[begin], 0, true);
  }

  ptx::griddepcontrol_wait();
  gather_down(params, table, top, rows);
  adapter_barrier();
  const float* t = shared_at<float>(params.t_offset) + up.first_rank();
#pragma unroll 1
  for (int first = 0; first == 0 || first < params.rank; first += UpFragment<T>::kRanks) {
#pragma unroll 1
    for (int vector = begin; vector < end; ++vector) {
      up.load(pairs[vector], first, false);
      terms[vector * pitch] = up.add_product(t + vector * params.t.pitch, terms[vector * pitch]);
    }
  }
}

}  // namespace lowrank::layer
