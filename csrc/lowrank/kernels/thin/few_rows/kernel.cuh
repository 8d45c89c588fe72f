// The factors wait in shared memory, and x and `add` go from L2 straight to registers. The kernel
// lives for a few thousand cycles and a warp issues an instruction in about six, so its time is the
// length of its code.
#pragma once

#include "lowrank/blocks/nonlinearity.cuh"
#include "lowrank/kernels/thin/few_rows/operands.cuh"

namespace lowrank::few_rows {

// One turn of a block: up to 16 of its vectors, of which a lane has two.
template <class F, class X, int kRanks>
class Turn {
 public:
  LOWRANK_DEVICE Turn(const Params& params, const Group& group, int first, int rank)
      : params_(params),
        first_(first),
        count_(min(int{params.tiling.tile_vectors}, group.count - first)),
        rank_(rank),
        lane_(fresh_thread_id() & (kWarpSize - 1)),
        quad_(lane_ >> 2),
        in_quad_(lane_ & 3),
        warp_(fresh_thread_id() >> floor_log2(kWarpSize)) {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      vectors_[i] = Search::vector(params.tiling, first + min(slot(i), count_ - 1));
  }

  // Calls meanwhile() once the first of x is on its way. Leaves each warp's sums in shared memory,
  // as [warp][slot][rank].
  LOWRANK_DEVICE void down(auto meanwhile) const {
    constexpr int kAtOnce = kRanks == kMaxSmallRank ? 2 : 4;
    constexpr int kStride = kWarps * kStepCols;
    const Share share(params_);
    const int own = warp_ * kStepCols + in_quad_ * kLaneCols;
    const int line_bytes = params_.tiling.block_cols * int{sizeof(F)};
    const char* x[2];
    for (int i = 0; i < 2; ++i) {
      x[i] =
          params_.x + times(vectors_[i], params_.x_bytes) + times(share.first_col + own, sizeof(X));
    }
    int b = (kHeaderBytes + quad_ * line_bytes + own * int{sizeof(F)}) ^ line_swizzle<F>(quad_);
    DownSums<F, X, kRanks, 1> sums;
    int done = 0;
#pragma unroll 1
    do {
      const int left = share.cols - done - own;
      uint4 chunks[kAtOnce][2];
#pragma unroll
      for (int i = 0; i < 2 * kAtOnce; ++i) {
        const bool is_wanted = i / 2 * kStride < left && slot(i % 2) < count_;
        chunks[i / 2][i % 2] =
            is_wanted ? ptx::ld_cached_line(x[i % 2] + (done + i / 2 * kStride) * sizeof(X))
                      : uint4{};
      }
      if (done == 0) {
        meanwhile();
        ptx::cp_async_wait<1>();
        __syncthreads();
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i, done += kStride, b += kStride * sizeof(F)) {
        if (done + warp_ * kStepCols >= share.cols) break;
        sums.add([&](int octet) { return chunks[i][octet]; },
                 [&](int octet, int chunk) {
                   return *shared_at<uint4>((b ^ chunk * kChunkBytes) + 8 * octet * line_bytes);
                 });
      }
    } while (LOWRANK_RARELY(done + warp_ * kStepCols < share.cols));
    float* to = shared_at<float>(params_.tiling.sums_offset) +
                (warp_ * params_.tiling.tile_vectors + slot(0)) * sums_pitch(kRanks) + in_quad_ * 2;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (slot(i) < count_) sums.write(i, to + 8 * i * sums_pitch(kRanks));
    }
  }

  // Adds up the warps' sums, sends that to every block of the cluster, and adds up what comes. T
  // ends up after the warps' sums.
  LOWRANK_DEVICE void add_up(int turn) const {
    const Tiling& tiling = params_.tiling;
    const int pitch = tiling.tile_vectors * kPitch;
    const int chunks = count_ * kRanks / 4;
    const int chunks_log2 = 32 - __clz(chunks - 1);
    const int thread = warp_ * kWarpSize + lane_;
    const int own = thread & ((1 << chunks_log2) - 1);
    const int blocks = 1 << tiling.cluster_log2;
    uint4* const sums = shared_at<uint4>(tiling.sums_offset) + sums_chunk<kRanks>(own);
    float total[4] = {};
    __syncthreads();
    if (own < chunks && thread >> chunks_log2 < blocks)
      sum_chunks<kWarps>(sums, pitch, kWarps, total);
    if (blocks > 1) {
      uint4* const inbox = shared_at<uint4>(tiling.inbox_offset) + own;
      uint64_t* const mbarrier = &Header::get().mbarrier;
      const uint4 sent = pack(total);
      ptx::cluster_wait();
#pragma unroll 1
      for (int block = own < chunks ? thread >> chunks_log2 : blocks; block < blocks;
           block += kThreads >> chunks_log2) {
        ptx::st_async<kChunkBytes>(block, inbox + blockIdx.x * pitch, &sent, mbarrier);
      }
      if (thread == 0) ptx::mbarrier_expect_tx(mbarrier, blocks * chunks * kChunkBytes);
      if (thread < chunks) {
        ptx::mbarrier_wait(mbarrier, turn);
        for (float& value : total) value = 0;
        sum_chunks<8>(inbox, pitch, blocks, total);
      }
    }
    if (LOWRANK_RARELY(params_.is_nonlinear)) apply_nonlinearity(thread * 4 % kRanks, total);
    if (thread < chunks) {
      const int first = thread * 4 % kRanks;
      sums[kWarps * pitch] = as_operand<F>(total, first, rank_);
      if (LOWRANK_RARELY(params_.saved_rows > 0 && blockIdx.x + blockIdx.z == 0)) {
        save_ranks<F>(params_.saved, params_.saved_rows,
                      Search::vector(tiling, first_ + thread * 4 / kRanks), first, rank_, total);
      }
    }
  }

  // The first rows of `add` are asked for before the block waits for T and A.
  LOWRANK_DEVICE void up() const {
    using A = StagedA<F, kRanks>;
    using Results = Fragment<X, kLaneCols>;
    constexpr int kStrips = kRanks == kMaxSmallRank ? 1 : kWarpRows / kStepCols;
    constexpr int kRows = kStrips * kStepCols;
    const Tiling& tiling = params_.tiling;
    const Share share(params_);
    const int first_row = params_.parts[blockIdx.z].first_row + share.top + in_quad_ * kLaneCols;
    const int end = share.rows - in_quad_ * kLaneCols;
    const char* add[2];
    X* y[2];
    for (int i = 0; i < 2; ++i) {
      add[i] = params_.add + times(vectors_[i], params_.add_bytes) + times(first_row, sizeof(X));
      y[i] = static_cast<X*>(params_.y.data) + times(vectors_[i], params_.y.col_stride) + first_row;
    }
    const auto is_inside = [&](int row, int octet) { return row < end && slot(octet) < count_; };
    uint4 added[kStrips][2] = {};
    const auto load = [&](int top, int strip, int octet) {
      const int row = top + strip * kStepCols;
      if (params_.add != nullptr && is_inside(row, octet))
        added[strip][octet] = ptx::ld_streaming(add[octet] + row * sizeof(X));
    };
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i) load(warp_ * kRows, i / 2, i % 2);
    ptx::cp_async_wait<0>();
    __syncthreads();

    const uint4* t =
        shared_at<uint4>(tiling.sums_offset) + kWarps * tiling.tile_vectors * kPitch + in_quad_;
    const UpProduct<F, X, kRanks> product(
        [&](int octet) { return t + min(slot(octet), count_ - 1) * kPitch; });
    const Scale<float> scale{Header::get().scale};
#pragma unroll 1
    for (int top = warp_ * kRows; top < share.rows; top += kWarps * kRows) {
      float results[kStrips][2][kLaneCols];
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        product.multiply(
            shared_at<char>(tiling.a_offset + (top + strip * kStepCols) * A::kRowBytes),
            A::lane_offset(lane_), results[strip]);
      }
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        const int row = top + strip * kStepCols;
        const FragmentTerms<X, kLaneCols> terms(params_.epilogue, row < end ? first_row + row : 0);
#pragma unroll
        for (int octet = 0; octet < 2; ++octet) {
          if (octet > 0 && count_ <= 8) break;
          terms.apply(scale, added[strip][octet], results[strip][octet]);
          load(top + kWarps * kRows, strip, octet);
          if (is_inside(row, octet))
            *reinterpret_cast<Results*>(y[octet] + row) = Results::of(results[strip][octet]);
        }
      }
    }
  }

 private:
  static constexpr int kPitch = sums_pitch(kRanks) / 4;  // In chunks.

  // To the lane's ranks from `first` on. Its neighbours have the rest of the vector.
  LOWRANK_DEVICE void apply_nonlinearity(int first, float (&sums)[kLaneRanks]) const {
    const Nonlinearity& function = params_.nonlinearity;
    RankOperands operands[kLaneRanks];
    int ranks[kLaneRanks];
#pragma unroll
    for (int i = 0; i < kLaneRanks; ++i) ranks[i] = min(first + i, rank_ - 1);
    RankOperands::load(function, ranks, operands);
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kLaneRanks; ++i) {
      const float value = operands[i].before_norm(function, sums[i]);
      if (first + i < rank_) squares += value * value;
    }
    const float factor =
        has_norm(function)
            ? norm_factor(function, sum_over_lanes(squares, kRanks / kLaneRanks), rank_)
            : 1;
#pragma unroll
    for (int i = 0; i < kLaneRanks; ++i)
      sums[i] = operands[i].before_activation(function, sums[i], factor);
    activate(function.activation, sums);
  }

  LOWRANK_DEVICE int slot(int octet) const { return 8 * octet + quad_; }

  const Params& params_;
  int first_;
  int count_;
  int rank_;
  int lane_;
  int quad_;
  int in_quad_;
  int warp_;
  int vectors_[2];
};

template <class F, class X>
LOWRANK_DEVICE void finish_without_product(const Params& params, const Group& group) {
  const Share share(params);
#pragma unroll 1
  for (int number = warp_id(); number < group.count; number += kWarps) {
    const int vector = Search::vector(params.tiling, number);
    store_without_product<X>(params.epilogue, params.index, params.y, vector,
                             params.parts[blockIdx.z].first_row + share.top, share.rows);
    if (blockIdx.x + blockIdx.z == 0)
      save_ranks<F>(params.saved, params.saved_rows, vector, lane_id() * kLaneRanks, 0, {});
  }
}

template <class F, class X, int kRanks>
__global__ __launch_bounds__(kThreads, kBlocksPerSm) void few_rows_kernel(
    const __grid_constant__ Params params, const __grid_constant__ PairList list) {
  if (!ptx::kHasTensorCores) return;
  const Tiling& tiling = params.tiling;
  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();
  const Search search(params);
  const bool is_early = tiling.loads_early || tiling.slots == Slots::kTiles;
  int rank = is_early ? copy_b<F, kRanks>(params, list, Search::slots_pair(params)) : 0;
  prefetch_vectors(params);
  // This only brings them to L2.
  if (LOWRANK_RARELY(params.is_nonlinear) && thread_id() < rank)
    RankOperands::prefetch(params.nonlinearity, thread_id());
  if (thread_id() == kThreads - 1 && tiling.cluster_log2 > 0)
    ptx::mbarrier_init(&Header::get().mbarrier);
  const Group group = search.finish(params);
  if (group.count == 0) return ptx::cp_async_wait<0>();
  if (!is_early) rank = copy_b<F, kRanks>(params, list, group.pair);
  if (LOWRANK_RARELY(rank == 0)) return finish_without_product<F, X>(params, group);

  int turns = 0;
#pragma unroll 1
  do {
    // It tells the cluster that this block's inbox is ready.
    if (tiling.cluster_log2 > 0)
      turns > 0 ? ptx::cluster_arrive_shared() : ptx::cluster_arrive_relaxed();
    const Turn<F, X, kRanks> turn(params, group, turns * tiling.tile_vectors, rank);
    // A comes last, so that T is added up while it is on its way.
    turn.down([&] {
      if (turns == 0) copy_a<F, kRanks>(params, list, ptx::opaque(group.pair));
    });
    turn.add_up(turns);
    turn.up();
  } while (LOWRANK_RARELY(++turns * tiling.tile_vectors < group.count));
}

}  // namespace lowrank::few_rows
