#pragma once

#include "lowrank/blocks/sm90_cluster_sums.cuh"
#include "lowrank/kernels/layer/adapter.cuh"

namespace lowrank::layer {

// It releases the second launch only once the kernel before it is done and flushed. So that launch
// may read all but T at once, even a W that was just written, as long as it reads from L2.
template <class F, class X>
__global__ __launch_bounds__(kGemmThreads,
                             3) void down_kernel(const __grid_constant__ DownParams params,
                                                 const __grid_constant__ VectorTiling vectors,
                                                 const __grid_constant__ Weight weight,
                                                 const __grid_constant__ FactorTable table) {
  if (!ptx::kHasTensorCores) return;
  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();
  // The second launch takes a microsecond to start, in which DRAM would be idle.
  if (weight.prefetch_bytes > 0) {
    const int blocks = static_cast<int>(gridDim.x * gridDim.y);
    const int block = static_cast<int>(blockIdx.y * gridDim.x + blockIdx.x);
    for (int row = thread_id() * blocks + block; row < weight.prefetch_rows;
         row += blocks * kGemmThreads) {
      ptx::prefetch_bulk_l2(weight.data + times(row, weight.row_bytes), weight.prefetch_bytes);
    }
  }
  for_each_vector_tile(vectors, table.index, {}, [&](const VectorTile& tile) {
    project_down<F, X, kDownWarp>(params, table, tile);
  });
}

// All warps of a block wait here, between the last write of the adapter's terms and their first
// read.
LOWRANK_DEVICE void wait_for_terms() { ptx::block_barrier(); }

// The adapter warps' side of that. The first two waits order nothing that the third does not, but
// without the one racecheck reports a race, and without the other it hangs.
LOWRANK_DEVICE void hand_over_terms(const AdapterParams& params, bool in_cluster) {
  adapter_barrier(params);
  if (in_cluster) ptx::cluster_wait();
  wait_for_terms();
}

// blockIdx.x counts the splits of K, and then the tiles of W's rows.
template <class T, int kWarpRows, int kWarpVectors>
__global__ __launch_bounds__(kDirectThreads,
                             2) void layer_kernel(const __grid_constant__ DirectParams params,
                                                  const __grid_constant__ FactorTable table) {
  if (!ptx::kHasTensorCores) return;
  const GemmTiling& tiling = params.tiling;
  const Weight& weight = params.weight;
  const int top = (static_cast<int>(blockIdx.x) >> tiling.split_k_log2) * tiling.tile_rows;
  const int rows = min(tiling.tile_rows, weight.rows - top);
  ptx::griddepcontrol_launch_dependents();
  open_cluster(tiling);
  if (thread_id() >= kGemmThreads) {
    const RowShare share(tiling, rows);
    compute_adapter_terms<T>(params.adapter, table, top + share.first, share.count);
    return hand_over_terms(params.adapter, tiling.cluster_log2 > 0);
  }

  const ColumnSplit split(tiling, params.cols);
  const int64_t start = split.first * int64_t{sizeof(T)};
  using Loader = AlignedLoader<T, Source::kL2>;
  const Loader w{weight.data + times(top, weight.row_bytes) + start, weight.row_bytes};
  const Loader x{params.x + start, params.vector_bytes};
  TileGemm<T, T, WarpShape{kWarpRows, kWarpVectors}> gemm(tiling, rows, params.adapter.vectors);
  run_direct<kWarpRows == kBand ? 12 : 10>(gemm, split.count, w, x);
  const TileTotals totals = gemm.totals();
  wait_for_terms();

  constexpr int kCount = 4;
  const OutputMap<kCount> map(totals.rows);
  if (map.count <= 0) return;
  const float* terms = shared_at<float>(params.adapter.terms_offset) + map.row;
  T* to =
      static_cast<T*>(params.y.data) + times(top + totals.first_row + map.row, params.y.row_stride);
#pragma unroll 1
  for (int vector = map.first_slot; vector < params.adapter.vectors; vector += map.slot_step) {
    auto sums = totals.template at<kCount>(vector, map.row);
    float adapter[kCount];
    read_fragment<kCount>(terms + vector * params.adapter.terms_pitch, adapter);
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums.values[i] += adapter[i];
    store_fragment<kCount>(to + times(vector, params.y.col_stride), params.y.row_stride, map.count,
                           sums.values);
  }
}

// The same by TMA. Its bounds leave the registers for a block of the first launch.
template <size_t kRow>
__global__ __launch_bounds__(kStagedThreads + kGemmThreads, 1) void staged_layer_kernel(
    const __grid_constant__ StagedParams params, const __grid_constant__ FactorTable table) {
  if constexpr (tma::kAvailable) {
    constexpr TmaLoop kLoop = kInstances[kRow].loop();
    using T = ElementOf<kLoop.type>;
    const TmaTiling& tiling = params.tiling;
    const TmaTile tile(tiling);
    const TmaMainloop<kLoop> mainloop(params, tile);
    const int warp_start = mainloop.first_thread_of_warp();
    if (warp_start == tiling.threads) {
      mainloop.load(ptx::griddepcontrol_launch_dependents);
      wait_for_terms();
      return;
    }
    const int share = tile.part << tiling.share_log2;
    const int top = tile.top + share;
    if (warp_start > tiling.threads) {
      if (tiling.split_log2 > 0) ptx::cluster_arrive_relaxed();
      const int rows =
          min(1 << tiling.share_log2, min(tiling.tile_rows - share, tiling.rows - top));
      compute_adapter_terms<T>(params.adapter, table, top, max(0, rows));
      return hand_over_terms(params.adapter, tiling.split_log2 > 0);
    }

    mainloop.begin();
    const ClusterSums<Rows::kAligned> cluster(tiling, tile);
    typename TmaMainloop<kLoop>::Sums sums = {};
    mainloop.multiply(sums);
    cluster.add_up(sums);
    const ThreadOutput& own = cluster.output();
    const int pitch = params.adapter.terms_pitch;
    const float* terms =
        shared_at<float>(params.adapter.terms_offset) + own.vector * pitch + own.row - top;
    T* to = static_cast<T*>(params.y.data) + BatchCoord{}.offset(params.y, own.row, own.vector);
    ptx::pin(to);
    wait_for_terms();
    own.for_each<0, kLoop.vectors / kOctet>([&](int number, int i) {
      const int slot = number * own.step + i;
      const float2 term = *reinterpret_cast<const float2*>(terms + slot * pitch);
      ptx::st_global(to + times(slot, params.y.col_stride),
                     narrow_pair<T>(sums[number][i] + term.x, sums[number][2 + i] + term.y));
    });
  }
}

}  // namespace lowrank::layer
