#pragma once

#include "lowrank/kernels/wide/stores.cuh"

namespace lowrank::wide {

// The down launch releases the up launch only once the kernel before it is done and flushed. So
// that launch may read all but T at once, as long as it reads from L2.
template <TmaLoop kLoop>
LOWRANK_DEVICE void run_tile(const Params& params) {
  using F = ElementOf<kLoop.type>;
  const TmaTile tile(params.tiling);
  const TmaMainloop<kLoop> mainloop(params, tile);
  if (mainloop.first_thread_of_warp() == params.tiling.threads) {
    return mainloop.load([] {
      if (!kLoop.takes_t) ptx::griddepcontrol_wait();
      ptx::griddepcontrol_launch_dependents();
    });
  }

  mainloop.begin();
  const ClusterSums<kLoop.rows> cluster(params.tiling, tile);
  using Store = std::conditional_t<kLoop.takes_t, UpStore<F>, DownStore<F>>;
  const Store store(params, tile, cluster.output());
  typename TmaMainloop<kLoop>::Sums sums = {};
  mainloop.multiply(sums);
  cluster.add_up(sums);
  store(sums);
}

// Two blocks of the smaller tiles, one of each launch, have room on an SM.
template <size_t kRow>
__global__ __launch_bounds__(2 * kWgmmaThreads + kWarpSize,
                             kInstances[kRow].vectors <= 64
                                 ? 2
                                 : 1) void wide_kernel(const __grid_constant__ Params params) {
  if constexpr (tma::kAvailable) run_tile<kInstances[kRow]>(params);
}

}  // namespace lowrank::wide
