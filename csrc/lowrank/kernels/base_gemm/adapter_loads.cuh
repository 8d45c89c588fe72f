// One warp finds the pairs that a tile's vectors use while W streams past, and then loads a step
// for each panel of their ranks. Only this warp knows of the index, the slices and the scales.
#pragma once

#include "lowrank/blocks/index.cuh"
#include "lowrank/kernels/base_gemm/ring.cuh"

namespace lowrank::base_gemm {

template <class T, int kCols>
class AdapterLoads {
 public:
  LOWRANK_DEVICE AdapterLoads(const Params& params, const Tile& tile)
      : params_(params), tiling_(params.tiling), tile_(tile) {}

  LOWRANK_DEVICE void run() {
    uint32_t used = 0;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      pairs_[i] = pair_in(tile_.top, i);
      for (const int pair : {pairs_[i], pair_in(tile_.other_top, i)})
        used |= pair >= 0 ? 1U << pair : 0;
    }
    int cols[kLaneCols];
#pragma unroll
    for (int i = 0; i < kLaneCols; ++i)
      cols[i] = min(tile_.left + i * kWarpSize + lane_id(), tiling_.n - 1);
    const auto bias = read_rows<float>(params_.epilogue.bias, {}, cols);
    used = sm90::warp_or(used);
#pragma unroll 1
    for (int slice = 0; slice < params_.slices; ++slice) load_slice(slice, used);

    const AdapterStep last = rows_of(kOutOfRange);
    take_ring();
    stage_.wait_until_empty();
#pragma unroll
    for (int i = 0; i < kCols / kWarpSize; ++i) {
      ptx::st_async<4>(block_in_cluster(),
                       shared_at<float>(stage_.offset()) + i * kWarpSize + lane_id(),
                       &bias.values[i], stage_.full());
    }
    ptx::converge_warp();
    if (ptx::elect()) {
      stage_.step() = last;
      ptx::mbarrier_expect_tx(stage_.full(), kCols * sizeof(float));
      stage_.advance(tiling_);
      stage_.leave_for_other_warp();
    }
    Stage::meet_other_warp();
  }

 private:
  static constexpr int kLaneRows = kMaxBlockRows / kWarpSize;
  static constexpr int kLaneCols = std::bit_ceil(unsigned{kCols / kWarpSize});

  LOWRANK_DEVICE int pair_in(int top, int i) const {
    const int row = i * kWarpSize + lane_id();
    const int pair = pair_of(params_.index, min(top + row, tiling_.vectors - 1));
    return row < min(tiling_.block_rows, tiling_.vectors - top) ? pair : kNoPair;
  }

  LOWRANK_DEVICE AdapterStep rows_of(int pair) const {
    AdapterStep step;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) step.rows[i] = __ballot_sync(kWholeWarp, pairs_[i] == pair);
    return step;
  }

  LOWRANK_DEVICE void take_ring() {
    if (has_ring_) return;
    Stage::meet_other_warp();
    stage_ = Stage::left_by_other_warp();
    ptx::griddepcontrol_wait();
    has_ring_ = true;
  }

  // TMA fills in zeros for the columns that another slice has. A pair's last wgmma ends at its
  // rank, so what lies past that is never multiplied, and the first may start with zeros before
  // rank 0.
  LOWRANK_DEVICE void load_slice(int slice, uint32_t used) {
    const UpFactor& whole = params_.factors[slice];
    const auto overlaps = [&](int left) {
      return max(left, whole.first_col) < min(left + kCols, whole.first_col + whole.cols);
    };
    if (!overlaps(tile_.left) && !overlaps(tile_.other_left)) return;
    const int depth_log2 = params_.has_float32_factors ? 3 : 4;
    const int ranks = step_ranks(params_.has_float32_factors ? DType::kFloat32 : dtype_of<T>());
    const int col = tile_.left + lane_id() * kOctet - whole.first_col;
    const uint32_t other_octets =
        __ballot_sync(kWholeWarp, lane_id() < kCols / kOctet && (col < 0 || col >= whole.cols));
    int own_rank = 0;
    float own_scale = 0;
    if ((used >> lane_id() & 1) != 0) {
      const UpFactor& factor = params_.factors[params_.is_list ? lane_id() : slice];
      own_rank = true_rank(params_.ranks, slice, lane_id(), factor.rank);
      own_scale = scale_of<T>(params_.epilogue, lane_id()) * factor.scale;
    }
#pragma unroll 1
    for (uint32_t left = __ballot_sync(kWholeWarp, own_rank > 0); left != 0; left &= left - 1) {
      const int pair = __popc(~left & (left - 1));
      const int end = __shfl_sync(kWholeWarp, own_rank, pair);
      AdapterStep step = rows_of(overlaps(tile_.left) ? pair : kMaxStackedPairs);
      step.other_octets = other_octets;
      step.scale = __shfl_sync(kWholeWarp, own_scale, pair);
      const Filler<kCols> filler(tiling_, params_.maps[slice], tile_.top,
                                 params_.maps[params_.slices + (params_.is_list ? pair : slice)],
                                 tile_.left - whole.first_col, params_.is_list ? 0 : pair);
      take_ring();
#pragma unroll 1
      for (int rank = -(-end & ((1 << depth_log2) - 1)); rank < end; rank += ranks) {
        step.depth = min(ranks, end - rank) >> depth_log2;
        stage_.wait_until_empty();
        if (ptx::elect()) {
          stage_.step() = step;
          filler.fill(stage_, rank);
        }
        stage_.advance(tiling_);
      }
    }
  }

  const Params& params_;
  const Tiling& tiling_;
  const Tile& tile_;
  Stage stage_;
  int pairs_[kLaneRows];
  bool has_ring_ = false;
};

}  // namespace lowrank::base_gemm
