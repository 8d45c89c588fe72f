#include "lowrank/api.h"
#include "lowrank/arch/collectives.cuh"
#include "lowrank/blocks/epilogue.cuh"
#include "lowrank/blocks/thread_sums.cuh"
#include "lowrank/runtime/launch.h"

namespace lowrank::fp16_fixup {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kRowsPerWarp = 2;
constexpr float kLargest = 65504;
constexpr float kMinNormal = 0x1p-14F;
// A result is mended if it could be off by more than this.
constexpr float kTolerance = kMinNormal / 8;

struct Params {
  Problem problem;
  Operands operands;
  EpilogueParams epilogue;
  int lanes = kWarpSize;  // The threads that narrow one vector, from one to a whole block.
  int narrowing_blocks = 0;
  int64_t first_problem = 0;
};

template <class T>
LOWRANK_DEVICE T* vector_of(const Matrix& matrix, BatchCoord coord, int64_t vector) {
  return static_cast<T*>(matrix.data) + coord.offset(matrix, 0, vector);
}

// Whether rounding an element of N to a subnormal stays within the error that its sum may have
// anyway, eps |B| |x|. A few of the sum's terms bound that from below. Among many elements some are
// this small by chance, and would make every call read A again.
LOWRANK_DEVICE bool is_small_by_chance(const Params& params, BatchCoord coord, int64_t vector,
                                       int rank, float scale) {
  constexpr int kSamples = 8;
  const Problem& problem = params.problem;
  const Matrix& x = params.operands.x;
  const Matrix& b = problem.factor[kDown];
  if (x.data == nullptr) return false;
  const Float16* xs = vector_of<Float16>(x, coord, vector);
  const Float16* bs = static_cast<const Float16*>(b.data) + coord.offset(b, rank);
  const int64_t step = (problem.m + kSamples - 1) >> floor_log2(kSamples);
  // No load is under a condition, so that all are in flight together.
  float size = 0;
#pragma unroll
  for (int i = 0; i < kSamples; ++i) {
    const int64_t col = i * step < problem.m ? i * step : 0;
    const float term =
        static_cast<float>(xs[col * x.row_stride]) * static_cast<float>(bs[col * b.col_stride]);
    size += col == i * step ? fabsf(term) : 0;
  }
  return size * fabsf(scale * problem.nonlinearity.scale) >= kMinNormal;
}

// Over the lanes of one vector.
LOWRANK_DEVICE float vector_sum(const Params& params, float value) {
  if (params.lanes <= kWarpSize) return sum_over_lanes(value, params.lanes);
  value =
      sum_over_warps(value, params.lanes / kWarpSize, shared_at<float>(0), [] { __syncthreads(); });
  __syncthreads();
  return value;
}

// Returns what the vector lost. One that overflows is left out of N as a whole, since its large
// terms may cancel the others.
LOWRANK_DEVICE float narrow_vector(const Params& params, BatchCoord coord, int64_t vector) {
  constexpr int kAtOnce = 4;
  constexpr int kNone = -1;
  constexpr int kSeveral = -2;
  const Problem& problem = params.problem;
  const int k = vector < problem.vectors ? static_cast<int>(problem.k) : 0;
  const int lanes = params.lanes;
  const int lane = thread_id() & (lanes - 1);
  float* wide = vector_of<float>(problem.saved, coord, vector);
  Float16* narrow = vector_of<Float16>(params.operands.narrow, coord, vector);
  const float scale = scale_of<Float16>(params.epilogue, 0);
  if (problem.middle.data != nullptr) {
    for (int rank = lane; rank < k; rank += lanes) {
      wide[rank] *= read<Float16>(problem.middle, coord.offset(problem.middle, rank));
    }
  }
  bool too_large = false;
  float lost = 0;
  int losing_rank = kNone;
#pragma unroll 1
  for (int first = lane; first < k; first += kAtOnce * lanes) {
    float values[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      values[i] = first + i * lanes < k ? wide[first + i * lanes] : 0;
#pragma unroll
    for (int i = 0; i < kAtOnce && first + i * lanes < k; ++i) {
      const float value = values[i] * scale;
      const auto rounded = static_cast<Float16>(value);
      narrow[first + i * lanes] = rounded;
      too_large |= fabsf(value) > kLargest && isfinite(value);
      if (!LOWRANK_RARELY(fabsf(value) < kMinNormal && value != static_cast<float>(rounded)))
        continue;
      lost += fabsf(value - static_cast<float>(rounded));
      losing_rank = losing_rank == kNone ? first + i * lanes : kSeveral;
    }
  }
  if (LOWRANK_RARELY(vector_sum(params, too_large ? 1 : 0) != 0)) {
    lost = 0;
    for (int rank = lane; rank < k; rank += lanes) {
      const float value = wide[rank] * scale;
      if (!isfinite(value)) continue;
      narrow[rank] = Float16{};
      lost += fabsf(value);
    }
  } else if (losing_rank >= 0 && is_small_by_chance(params, coord, vector, losing_rank, scale)) {
    lost = 0;
  }
  return vector_sum(params, lost);
}

// The largest of the values that lane 0 of each warp has.
LOWRANK_DEVICE float block_max(float value) {
  float* by_warp = shared_at<float>(0);
  if (lane_id() == 0) by_warp[warp_id()] = value;
  __syncthreads();
  return __shfl_sync(kWholeWarp, warp_max(by_warp[lane_id() % kWarps]), 0);
}

// A problem's notes are what each vector lost, and then the most that any of each block's lost.
LOWRANK_DEVICE float* notes_of(const Params& params, int64_t number) {
  return params.operands.lost + number * notes_for(params.problem.vectors);
}

__global__ __launch_bounds__(kThreads) void narrow_kernel(const __grid_constant__ Params params) {
  const Problem& problem = params.problem;
  const int64_t number = params.first_problem + blockIdx.y;
  const int64_t vector = (int64_t{blockIdx.x} * kThreads + thread_id()) / params.lanes;
  float* notes = notes_of(params, number);
  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();
  const float lost = narrow_vector(params, batch_coord(number, problem.batch[1]), vector);
  if (vector < problem.vectors && thread_id() % params.lanes == 0) notes[vector] = lost;
  const float most_lost = block_max(warp_max(lost));
  if (thread_id() == 0) notes[problem.vectors + blockIdx.x] = most_lost;
}

// By a warp, for a few rows of A from `top` on.
LOWRANK_DEVICE void mend_rows(const Params& params, BatchCoord coord, const float* lost,
                              float most_lost, int64_t top) {
  const Problem& problem = params.problem;
  const Matrix& a = problem.factor[kUp];
  const auto a_at = [&](int i, int rank) {
    const int64_t row = top + i < problem.n ? top + i : problem.n - 1;
    return static_cast<float>(static_cast<const Float16*>(a.data)[coord.offset(a, row, rank)]);
  };
  float largest = 0;
#pragma unroll 8
  for (int rank = lane_id(); rank < problem.k; rank += kWarpSize) {
#pragma unroll
    for (int i = 0; i < kRowsPerWarp; ++i) largest = max(largest, fabsf(a_at(i, rank)));
  }
  const float least_lost = kTolerance / __shfl_sync(kWholeWarp, warp_max(largest), 0);
  if (most_lost <= least_lost) return;
  const float scale = scale_of<Float16>(params.epilogue, 0);
#pragma unroll 1
  for (int first = 0; first < problem.vectors; first += kWarpSize) {
    const bool mine = first + lane_id() < problem.vectors && lost[first + lane_id()] > least_lost;
    for (unsigned left = __ballot_sync(kWholeWarp, mine); left != 0; left &= left - 1) {
      const int vector = first + __popc(~left & (left - 1));
      const float* wide = vector_of<float>(problem.saved, coord, vector);
      const Float16* narrow = vector_of<Float16>(params.operands.narrow, coord, vector);
      float sums[kRowsPerWarp] = {};
#pragma unroll 4
      for (int rank = lane_id(); rank < problem.k; rank += kWarpSize) {
        const float value = wide[rank] * scale;
        const float rest = isfinite(value) ? value - static_cast<float>(narrow[rank]) : 0;
#pragma unroll
        for (int i = 0; i < kRowsPerWarp; ++i) sums[i] += a_at(i, rank) * rest;
      }
#pragma unroll
      for (int i = 0; i < kRowsPerWarp; ++i) {
        const float sum = warp_sum(sums[i]);
        if (lane_id() != 0 || top + i >= problem.n) continue;
        const int64_t offset = coord.offset(problem.y, top + i, vector);
        write<Float16>(problem.y, offset, read<Float16>(problem.y, offset) + sum);
      }
    }
  }
}

// It is one short launch when nothing was lost.
__global__ __launch_bounds__(kThreads) void mend_kernel(const __grid_constant__ Params params) {
  const Problem& problem = params.problem;
  const int64_t number = params.first_problem + blockIdx.y;
  const float* lost = notes_of(params, number);
  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();
  float most_lost = 0;
#pragma unroll 2
  for (int block = thread_id(); block < params.narrowing_blocks; block += kThreads)
    most_lost = max(most_lost, lost[problem.vectors + block]);
  most_lost = block_max(warp_max(most_lost));
  if (most_lost == 0) return;
#pragma unroll 1
  for (int64_t top = (int64_t{blockIdx.x} * kWarps + warp_id()) * kRowsPerWarp; top < problem.n;
       top += int64_t{gridDim.x} * kWarps * kRowsPerWarp) {
    mend_rows(params, batch_coord(number, problem.batch[1]), lost, most_lost, top);
  }
}

Params params_of(const Problem& problem, const Operands& operands) {
  // With many vectors a thread takes more ranks, so that the blocks are about one wave.
  constexpr int64_t kWaveThreads = 1 << 18;
  const int64_t vectors = problem.vectors * problem.batch[0] * problem.batch[1];
  const int64_t most = std::max(problem.k / 8, kWaveThreads / vectors);
  const int lanes = power_of_2_within(std::min(problem.k / 2, most), 1, kThreads);
  return {problem, operands, epilogue_params(problem), lanes,
          static_cast<int>(ceil_div<int64_t>(problem.vectors * lanes, kThreads))};
}

void launch(const Kernel& kernel, int64_t blocks, Params params, const Context& context) {
  const int64_t problems = params.problem.batch[0] * params.problem.batch[1];
  for (; params.first_problem < problems; params.first_problem += kMaxGridYZ) {
    const dim3 grid(blocks, std::min(kMaxGridYZ, problems - params.first_problem));
    launch_kernel(
        kernel,
        {.grid = grid, .block = dim3(kThreads), .shared_bytes = kWarps * 4, .dependent = true},
        context, {&params});
  }
}

std::span<const Kernel> kernels() {
  static const Kernel table[] = {{ptx::handle_of<narrow_kernel>()},
                                 {ptx::handle_of<mend_kernel>()}};
  return table;
}

}  // namespace

void launch_narrow(const Problem& problem, const Operands& operands, const Context& context) {
  const Params params = params_of(problem, operands);
  launch(kernels()[0], params.narrowing_blocks, params, context);
}

void launch_mend(const Problem& problem, const Operands& operands, const Context& context) {
  const int64_t one_wave =
      ceil_div<int64_t>(2 * int64_t{context.device.sms}, problem.batch[0] * problem.batch[1]);
  const int64_t blocks = ceil_div<int64_t>(problem.n, int64_t{kWarps} * kRowsPerWarp);
  launch(kernels()[1], std::min(blocks, one_wave), params_of(problem, operands), context);
}

}  // namespace lowrank::fp16_fixup
