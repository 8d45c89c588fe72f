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
  constexpr bool kMayHaveNorm = kLoop.takes_t && kLoop.vectors <= kMaxNonlinearVectors;
  if (kMayHaveNorm && LOWRANK_RARELY(params.squares.data != nullptr))
    find_norm_factors(params, tile);
  typename TmaMainloop<kLoop>::Sums sums = {};
  mainloop.multiply(sums);
  if (kMayHaveNorm && LOWRANK_RARELY(params.squares.data != nullptr))
    apply_norm_factors(params.tiling, sums);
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

// Between the two launches. It writes over what the down launch left in T.
template <class F>
__global__ __launch_bounds__(NonlinearityParams::kThreads) void nonlinearity_kernel(
    const __grid_constant__ NonlinearityParams params, char* t) {
  ptx::griddepcontrol_launch_dependents();
  params.run([&](int vector, int rank, float value) {
    char* to = place_in_t<F>(t, params.vectors, rank, vector);
    if constexpr (std::is_same_v<F, BFloat16>) {
      *reinterpret_cast<F*>(to) = static_cast<F>(value);
    } else {
      *reinterpret_cast<float*>(to) = ptx::cvt_tf32(value);
    }
  });
}

}  // namespace lowrank::wide
