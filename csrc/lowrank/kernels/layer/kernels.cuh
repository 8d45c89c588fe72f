#pragma once

#include "lowrank/blocks/sm90_cluster_sums.cuh"
#include "lowrank/kernels/layer/adapter.cuh"
#include "lowrank/kernels/layer/quantized_readers.cuh"

namespace lowrank::layer {

// Where a block of the first launch is. It lies in shared memory, where it takes no register.
struct Progress {
  int turn = 0;
  int pass = 0;

  // After a pass. Returns whether the tile's pair has ranks for another.
  LOWRANK_DEVICE bool advance(const DownParams& params, const FactorTable& table,
                              const VectorTile& tile) {
    const auto [slice, top] = RankTile(params, table, pass);
    const int left = find_factor(table, slice, tile.pair, kDown).rank - top;
    const bool has_more = left > params.rank_tiles * params.tiling.tile_rows;
    __syncthreads();
    if (thread_id() == 0) *this = {left > 0 ? turn + 1 : turn, has_more ? pass + 1 : 0};
    __syncthreads();
    return has_more;
  }
};

// The ranks that a tile's pair does not have.
template <class F>
LOWRANK_DEVICE void clear_unused_ranks(const DownParams& params, const FactorTable& table,
                                       const VectorTile& tile) {
  using Ranks = Fragment<Saved<F>, kRankMultiple>;
  auto* t = static_cast<Ranks*>(std::is_same_v<F, BFloat16> ? params.t.rounded : params.t.data);
#pragma unroll 1
  for (int slice = 0; slice < table.slices && thread_id() < tile.count; ++slice) {
    const FactorTable::Span& span = table.span[slice];
    const int64_t first = times(tile[thread_id()], params.t.pitch) + span.first_rank;
#pragma unroll 1
    for (int rank = find_factor(table, slice, tile.pair, kDown).rank; rank < span.padded_rank;
         rank += kRankMultiple) {
      t[(first + rank) / kRankMultiple] = {};
    }
  }
}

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
  if (table.ranks.data != nullptr && thread_id() == 0) ptx::prefetch_l2(table.ranks.data);
  // The second launch takes a microsecond to start, in which DRAM would be idle.
  if (weight.prefetch_bytes > 0 && blockIdx.z == 0) {
    const int blocks = static_cast<int>(gridDim.x * gridDim.y);
    const int block = static_cast<int>(blockIdx.y * gridDim.x + blockIdx.x);
    for (int row = thread_id() * blocks + block; row < weight.prefetch_rows;
         row += blocks * kGemmThreads) {
      ptx::prefetch_bulk_l2(weight.data + times(row, weight.row_bytes), weight.prefetch_bytes);
    }
  }
  if (blockIdx.x == 0 && thread_id() < weight.table_lines)
    ptx::prefetch_l2(weight.tables[thread_id()]);
  Progress& progress = *shared_at<Progress>(kSearchBytes);
  if (thread_id() == 0) progress = {};
  for_each_vector_tile(vectors, table.index, {}, [&](const VectorTile& tile) {
    do {
      project_down<F, X, kDownWarp>(params, table, tile, progress.turn, progress.pass);
    } while (LOWRANK_RARELY(table.ranks.data != nullptr || !tile.is_last) &&
             progress.advance(params, table, tile));
    if (LOWRANK_RARELY(params.is_saved && blockIdx.x == 0))
      clear_unused_ranks<F>(params, table, tile);
  });
}

// All warps of a block wait here, between the last write of the adapter's terms and their first
// read.
LOWRANK_DEVICE void wait_for_terms(const AdapterParams& params) {
  ptx::barrier_sync(0, params.first_thread + params.threads);
}

// The adapter warps' side of that. The first two waits order nothing that the third does not, but
// without the one racecheck reports a race, and without the other it hangs.
LOWRANK_DEVICE void hand_over_terms(const AdapterParams& params, bool in_cluster) {
  adapter_barrier(params);
  if (in_cluster) ptx::cluster_wait();
  wait_for_terms(params);
}

// Two blocks share an SM for a dense W. For a 4-bit one a block has it to itself, and with few
// vectors leaves room for a block of the first launch.
constexpr int direct_registers(const Instance& instance) {
  return !instance.quantized ? 80 : instance.warp.vectors == kOctet ? 112 : 168;
}

// blockIdx.x counts the splits of K, and then the tiles of W's rows.
template <size_t kRow>
__global__ __maxnreg__(direct_registers(kInstances[kRow])) void layer_kernel(
    const __grid_constant__ DirectParams params, const __grid_constant__ FactorTable table) {
  if (!ptx::kHasTensorCores) return;
  constexpr Instance kOne = kInstances[kRow];
  using T = ElementOf<kOne.x>;
  const GemmTiling& tiling = params.tiling;
  const Weight& weight = params.weight;
  const int top = (static_cast<int>(blockIdx.x) >> tiling.split_k_log2) * tiling.tile_rows;
  const int rows = min(tiling.tile_rows, weight.rows - top);
  ptx::griddepcontrol_launch_dependents();
  open_cluster(tiling);
  // Beside a dense W the registers allow only one tile of vectors.
  const TileVectors vectors = kOne.quantized ? TileVectors::of_block(params.adapter)
                                             : TileVectors{0, params.adapter.vectors};
  if (thread_id() >= kGemmThreads) {
    const RowShare share(tiling, rows);
    compute_adapter_terms<T, kOne.quantized>(params.adapter, table, vectors, top + share.first,
                                             share.count);
    return hand_over_terms(params.adapter, tiling.cluster_log2 > 0);
  }

  const ColumnSplit split(tiling, params.cols);
  const char* x = params.x + times(vectors.first, params.vector_bytes);
  TileGemm<T, T, kOne.warp> gemm(tiling, rows, vectors.count);
  if constexpr (kOne.quantized) {
    // It reads x through L1, which may hold older lines of that memory until a fence.
    __threadfence();
    DirectCodes<T, kOne.warp>(params, gemm, top, split).multiply(gemm, x);
  } else {
    const int64_t start = split.first * int64_t{sizeof(T)};
    using Loader = AlignedLoader<T, Source::kL2>;
    run_direct<kOne.warp.rows == kBand ? 12 : 10>(
        gemm, split.count,
        Loader{weight.data + times(top, weight.row_bytes) + start, weight.row_bytes},
        Loader{x + start, params.vector_bytes});
  }
  const TileTotals totals = gemm.totals();
  wait_for_terms(params.adapter);

  constexpr int kCount = 4;
  const OutputMap<kCount> map(totals.rows);
  if (map.count <= 0) return;
  const float* terms = shared_at<float>(params.adapter.terms_offset) + map.row;
  T* to =
      static_cast<T*>(params.y.data) + times(top + totals.first_row + map.row, params.y.row_stride);
#pragma unroll 1
  for (int vector = map.first_slot; vector < gemm.vectors; vector += map.slot_step) {
    auto sums = totals.template at<kCount>(vector, map.row);
    float adapter[kCount];
    read_fragment<kCount>(terms + vector * params.adapter.terms_pitch, adapter);
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums.values[i] += adapter[i];
    store_fragment<kCount>(to + times(vectors.first + vector, params.y.col_stride),
                           params.y.row_stride, map.count, sums.values);
  }
}

// What is to add up the sums is made before the mainloop, where it costs no time, unless that needs
// the registers.
template <TmaLoop kLoop>
LOWRANK_DEVICE ClusterSums<Rows::kAligned> multiply_staged(
    const StagedParams& params, const TmaTile& tile, const TmaMainloop<kLoop>& mainloop,
    typename TmaMainloop<kLoop>::Sums& sums) {
  if constexpr (kLoop.quantized) {
    StagedCodes<kLoop> codes(params, tile);
    mainloop.begin();
    mainloop.multiply(
        sums, [&](const char* stage, uint32_t vectors) { codes.add_stage(sums, stage, vectors); });
    StagedCodes<kLoop>::join_turns(params, sums);
    return {params.tiling, tile};
  } else {
    mainloop.begin();
    const ClusterSums<Rows::kAligned> cluster(params.tiling, tile);
    mainloop.multiply(sums);
    return cluster;
  }
}

// The same by TMA. Its limit leaves just the registers for a block of the first launch.
template <size_t kRow>
__global__ __maxnreg__(88) void staged_layer_kernel(const __grid_constant__ StagedParams params,
                                                    const __grid_constant__ FactorTable table) {
  if constexpr (tma::kAvailable) {
    constexpr TmaLoop kLoop = kInstances[kRow].loop();
    using T = ElementOf<kLoop.type>;
    const TmaTiling& tiling = params.tiling;
    const TmaTile tile(tiling);
    const TmaMainloop<kLoop> mainloop(params, tile);
    const int warp_start = mainloop.first_thread_of_warp();
    if (warp_start == tiling.threads) {
      mainloop.load(ptx::griddepcontrol_launch_dependents);
      wait_for_terms(params.adapter);
      return;
    }
    const int share = tile.part << tiling.share_log2;
    const int top = tile.top + share;
    if (warp_start > tiling.threads) {
      if (tiling.split_log2 > 0) ptx::cluster_arrive_relaxed();
      const int rows =
          min(1 << tiling.share_log2, min(tiling.tile_rows - share, tiling.rows - top));
      compute_adapter_terms<T, true>(params.adapter, table, {tile.first_vector, tile.vectors}, top,
                                     max(0, rows));
      return hand_over_terms(params.adapter, tiling.split_log2 > 0);
    }

    typename TmaMainloop<kLoop>::Sums sums = {};
    const ClusterSums<Rows::kAligned> cluster = multiply_staged(params, tile, mainloop, sums);
    cluster.add_up(sums);
    const ThreadOutput& own = cluster.output();
    const int pitch = params.adapter.terms_pitch;
    const float* terms = shared_at<float>(params.adapter.terms_offset) +
                         (own.vector - tile.first_vector) * pitch + own.row - top;
    T* to = static_cast<T*>(params.y.data) + BatchCoord{}.offset(params.y, own.row, own.vector);
    ptx::pin(to);
    wait_for_terms(params.adapter);
    own.for_each<0, kLoop.vectors / kOctet>([&](int number, int i) {
      const int slot = number * own.step + i;
      const float2 term = *reinterpret_cast<const float2*>(terms + slot * pitch);
      ptx::st_global(to + times(slot, params.y.col_stride),
                     narrow_pair<T>(sums[number][i] + term.x, sums[number][2 + i] + term.y));
    });
  }
}

}  // namespace lowrank::layer
