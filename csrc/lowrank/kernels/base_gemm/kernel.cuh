// One thread of a block keeps the stages filled by TMA, and two groups of four warps multiply them.
// The next tile's stages fill while the last one is stored.
#pragma once

#include "lowrank/kernels/base_gemm/adapter_loads.cuh"
#include "lowrank/kernels/base_gemm/adapter_sums.cuh"

namespace lowrank::base_gemm {

template <Instance kOne>
LOWRANK_DEVICE void load_base(const Params& params) {
  const Tiling& tiling = params.tiling;
  for_each_tile<kOne.cols>(tiling, [&](const Tile& tile) {
    if (ptx::elect()) {
      const Filler<kOne.cols, kOne.column_major> filler(tiling, params.x, tile.top, params.weight,
                                                        tile.left);
      Stage stage = Stage::left_by_other_warp();
#pragma unroll 1
      for (int col = 0; col < tiling.m; col += kStepCols, stage.advance(tiling)) {
        stage.wait_until_empty();
        filler.fill(stage, col);
      }
      stage.leave_for_other_warp();
    }
    Stage::meet_other_warp();
    Stage::meet_other_warp();
  });
}

// A step's wgmma are under way before the last step's are waited for.
template <class T, bool kColumnMajor, int kOctets>
LOWRANK_DEVICE void multiply_base(const Tiling& tiling, Stage& stage, float (&sums)[kOctets][4]) {
  constexpr int kDepth = 16;
  constexpr int kRowsAdvance = kDepth * sizeof(T) / kChunkBytes;
  constexpr int kMatrixAdvance =
      kColumnMajor ? kDepth * kCacheLineBytes / kChunkBytes : kRowsAdvance;
  const uint32_t rows =
      ptx::wgmma_address(shared_at<char>(warp_id() / kGroupWarps * kWgmmaRows * kCacheLineBytes));
  const uint32_t matrix = ptx::wgmma_address(shared_at<char>(tiling.matrix_offset));
  Stage before;
  sm90::finish_before_wgmma(sums);
#pragma unroll 1
  for (int col = 0; col < tiling.m; col += kStepCols, stage.advance(tiling)) {
    const uint32_t offset = __shfl_sync(kWholeWarp, stage.offset() / kChunkBytes, 0);
    stage.wait_until_full();
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kStepCols / kDepth; ++i) {
      sm90::wgmma<T, kColumnMajor>(sums, rows + offset + i * kRowsAdvance,
                                   matrix + offset + i * kMatrixAdvance);
    }
    sm90::wgmma_commit_and_wait_for_earlier();
    if (col > 0) before.release(false);
    before = stage;
  }
  sm90::wgmma_wait(sums);
  before.release(false);
}

// Each warp stores its own band, through its boxes in turn. Their lines are swizzled.
template <class T, int kOctets>
LOWRANK_DEVICE void store_tile(const Params& params, const float (&sums)[kOctets][4],
                               const Tile& tile) {
  constexpr int kCols = kOctets * kOctet;
  constexpr int kBoxOctets = box_cols(kCols) / kOctet;
  constexpr int kLineBytes = kBoxOctets * kChunkBytes;
  if (warp_id() * kBand >= params.tiling.block_rows) return;
  const int line = lane_id() % kBand * kLineBytes;
#pragma unroll
  for (int number = 0; number < kOctets / kBoxOctets; ++number) {
    char* box =
        shared_at<char>(params.tiling.boxes_offset +
                        (boxes_per_warp(kCols) * warp_id() + number % 2) * box_bytes(kCols));
    if (lane_id() == 0) number == 0 ? sm90::wait_for_stores<0>() : sm90::wait_for_stores<1>();
    ptx::converge_warp();
#pragma unroll
    for (int octet = 0; octet < kBoxOctets; octet += 2) {
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* own = sums[number * kBoxOctets + octet + i / 2] + i % 2 * 2;
        pairs[i] = narrow_pair<T>(own[0], own[1]);
      }
      const int chunk = (octet + lane_id() / kBand) ^ (line / kCacheLineBytes % kBoxOctets);
      sm90::stmatrix(box + line + chunk * kChunkBytes, pairs);
    }
    ptx::fence_proxy_async();
    ptx::converge_warp();
    if (lane_id() == 0) {
      sm90::store(params.y, {tile.top + warp_id() * kBand, tile.left + number * box_cols(kCols)},
                  box);
    }
  }
}

// With wide tiles, the loading warps give most of theirs to the others.
constexpr int registers_at_start(int cols) { return cols <= kMaxOverlappingCols ? 112 : 168; }

template <size_t kRow>
__global__ __maxnreg__(registers_at_start(kInstances[kRow].cols)) void gemm_kernel(
    const __grid_constant__ Params params) {
  if constexpr (tma::kAvailable) {
    constexpr Instance kOne = kInstances[kRow];
    using T = ElementOf<kOne.type>;
    const Tiling& tiling = params.tiling;
    const int warp = __shfl_sync(kWholeWarp, warp_id(), 0);
    if (warp == kLoadingWarp && lane_id() < 2)
      tma::prefetch(lane_id() == 0 ? params.x : params.weight);
    Stage::open_ring(tiling);
    ptx::griddepcontrol_launch_dependents();
    if (warp >= kLoadingWarp) {
      sm90::lower_registers_to<56>();
      if (!params.starts_early) ptx::griddepcontrol_wait();
      if (warp == kLoadingWarp) load_base<kOne>(params);
      if (warp == kLoadingWarp + 1) {
        if (lane_id() < params.map_count) tma::prefetch(params.maps[lane_id()]);
        if (lane_id() == 0) tma::prefetch(params.y);
        for_each_tile<kOne.cols>(
            tiling, [&](const Tile& tile) { AdapterLoads<T, kOne.cols>(params, tile).run(); });
      }
    } else {
      sm90::raise_registers_to<(3 * registers_at_start(kOne.cols) - 56) / 16 * 8>();
      Stage stage;
      for_each_tile<kOne.cols>(tiling, [&](const Tile& tile) {
        if (warp >= tiling.math_warps) return;
        float sums[kOne.cols / kOctet][4] = {};
        multiply_base<T, kOne.column_major>(tiling, stage, sums);
        add_adapters<T>(params, stage, sums);
        store_tile<T>(params, sums, tile);
      });
      if (lane_id() == 0) sm90::wait_for_stores<0>();
    }
    // The other block may still arrive on this one's mbarriers.
    ptx::converge_warp();
    ptx::cluster_arrive_relaxed();
    ptx::cluster_wait();
  }
}

}  // namespace lowrank::base_gemm
