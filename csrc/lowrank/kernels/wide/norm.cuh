// No block of the down launch has all ranks of a vector. But without an activation, a norm only
// multiplies each vector by a number, which can wait until Y. So the down launch leaves sums of
// squares, and each block of the up launch adds them up while its T is on the way.
#pragma once

#include "lowrank/blocks/nonlinearity.cuh"
#include "lowrank/blocks/sm90_cluster_sums.cuh"
#include "lowrank/kernels/wide/params.h"

namespace lowrank::wide {

// For the thread's pair of vectors with that number. A whole warp calls this.
LOWRANK_DEVICE void leave_squares(const Squares& squares, const ThreadOutput& own, int number,
                                  const float (&values)[4], int ranks) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int slot = number * own.step + i;
    const float second = ranks > 1 ? values[2 + i] : 0;
    float sum = slot < own.vectors ? values[i] * values[i] + second * second : 0;
    // Each quad has two ranks.
    if (squares.run_log2 > 1) sum += __shfl_xor_sync(kWholeWarp, sum, 4);
    if (squares.run_log2 > 2) sum += __shfl_xor_sync(kWholeWarp, sum, 8);
    if (slot < own.vectors && (own.row & ((1 << squares.run_log2) - 1)) == 0)
      squares.data[times(own.vector + slot, squares.pitch()) + (own.row >> squares.run_log2)] = sum;
  }
}

// They lie in the second half of shared memory's header.
LOWRANK_DEVICE float* norm_factors() { return shared_at<float>(kGemmHeaderBytes / 2); }

// By the multiplying warps. A run of lanes takes each vector.
LOWRANK_DEVICE void find_norm_factors(const Params& params, const TmaTile& tile) {
  constexpr int kAtOnce = 8;
  const Squares& squares = params.squares;
  const int lanes_log2 = min(5, __clz(tile.vectors - 1) - __clz(params.tiling.threads - 1));
  const int slot = thread_id() >> lanes_log2;
  const float* own =
      squares.data + times(tile.first_vector + min(slot, tile.vectors - 1), squares.pitch());
  float sum = 0;
  ptx::griddepcontrol_wait();
#pragma unroll 1
  for (int first = (thread_id() & ((1 << lanes_log2) - 1)) * 4; first < squares.runs;
       first += 4 * kAtOnce << lanes_log2) {
    uint4 chunks[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int run = first + (4 * i << lanes_log2);
      chunks[i] = ptx::ld_cached(own + (run < squares.runs ? run : 0));
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      float values[4];
      unpack<float>(chunks[i], values);
#pragma unroll
      for (int j = 0; j < 4; ++j)
        sum += first + (4 * i << lanes_log2) + j < squares.runs ? values[j] : 0;
    }
  }
  sum = sum_over_lanes(sum, 1 << lanes_log2);
  if (slot < tile.vectors && (thread_id() & ((1 << lanes_log2) - 1)) == 0)
    norm_factors()[slot] = norm_factor(params.nonlinearity, sum, params.tiling.cols);
}

// To the sums of the mainloop.
template <int kOctets>
LOWRANK_DEVICE void apply_norm_factors(const TmaTiling& tiling, float (&sums)[kOctets][4]) {
  constexpr int kNormBarrier = 2;
  ptx::barrier_sync(kNormBarrier, tiling.threads);
  const float* factors = norm_factors() + fresh_thread_id() % 4 * 2;
#pragma unroll
  for (int i = 0; i < 4 * kOctets; ++i) sums[i / 4][i % 4] *= factors[i / 4 * kOctet + i % 2];
}

}  // namespace lowrank::wide
