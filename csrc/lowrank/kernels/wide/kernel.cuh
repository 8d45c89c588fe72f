#pragma once

#include "lowrank/kernels/wide/stores.cuh"

namespace lowrank::wide {

// The down launch releases the up launch only once the kernel before it is done and flushed. So
// that launch may read all but T at once, as long as it reads from L2.
template <Instance kOne>
LOWRANK_DEVICE void run_tile(const Params& params) {
  using F = ElementOf<kOne.type>;
  const Tiling& tiling = params.tiling;
  const Tile tile(tiling);
  const Mainloop<kOne> mainloop(params, tile);
  // The shuffle tells the compiler that a warp never diverges here.
  if (__shfl_sync(kWholeWarp, thread_id(), 0) == tiling.threads) {
    if (ptx::elect()) {
      tma::prefetch(params.factor);
      if (kOne.phase == kDown) tma::prefetch(params.x);
#pragma unroll 1
      for (int i = 0; i <= tiling.stages; ++i) ptx::mbarrier_init(shared_at<uint64_t>(0) + i);
    }
    ptx::converge_warp();
    ptx::bar_arrive(0, tiling.threads + kWarpSize);
    if (tiling.split_log2 > 0) ptx::cluster_arrive_relaxed();
    mainloop.load();
    // A warp that ends counts as an arrival, so this one would count twice if it did not wait.
    if (tiling.split_log2 > 0) ptx::cluster_wait();
    return;
  }

  ptx::bar_sync(0, tiling.threads + kWarpSize);
  if (tiling.split_log2 > 0 && !tiling.inbox_is_in_stages()) ptx::cluster_arrive_relaxed();
  const ClusterSums<kOne.rows> cluster(tiling, tile);
  const std::conditional_t<kOne.phase == kDown, DownStore<F>, UpStore<F>> store(params, tile,
                                                                                cluster.output());
  typename Mainloop<kOne>::Sums sums = {};
  mainloop.multiply(sums);
  cluster.add_up(sums);
  store(sums);
}

// Two blocks of the smaller tiles, one of each launch, have room on an SM.
template <size_t kRow>
__global__ __launch_bounds__(2 * kGroupThreads + kWarpSize, kInstances[kRow].vectors <= 64 ? 2 : 1)
    void wide_kernel(const __grid_constant__ Params params) {
  if constexpr (tma::kAvailable) run_tile<kInstances[kRow]>(params);
}

}  // namespace lowrank::wide
