#include "lowrank/api.h"
#include "lowrank/arch/collectives.cuh"
#include "lowrank/blocks/nonlinearity.cuh"
#include "lowrank/runtime/launch.h"

namespace lowrank::fp16_fixup {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kBlocksPerSm = 4;
constexpr int kEach = 4;  // The elements that a thread narrows together.
constexpr int kRowsPerWarp = 2;
constexpr float kLargest = 65504;
constexpr float kMinNormal = 0x1p-14F;
constexpr float kSubnormalError = 0x1p-25F;  // At most, from rounding.
// A result is mended if it could be off by more than this.
constexpr float kTolerance = kMinNormal / 8;

struct Params {
  Problem problem;
  Operands operands;
  EpilogueParams epilogue;
  int block_vectors = 0;
  int narrowing_blocks = 0;
  int64_t first_problem = 0;
};

LOWRANK_DEVICE bool underflows(float value) {
  return (fabsf(value) < kMinNormal) & (value != static_cast<float>(static_cast<Float16>(value)));
}

LOWRANK_DEVICE bool overflows(float value) { return (fabsf(value) > kLargest) & isfinite(value); }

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
  const Float16* xs = static_cast<const Float16*>(x.data) + coord.offset(x, 0, vector);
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

// A problem's notes are what each vector lost, and then the most that any of each block's lost.
LOWRANK_DEVICE float* notes_of(const Params& params, int64_t number) {
  return params.operands.lost + number * notes_for(params.problem.vectors);
}

// The largest of the block's values. It uses the shared memory after the vectors' counts.
LOWRANK_DEVICE float block_max(float value) {
  float* by_warp = shared_at<float>(kThreads * sizeof(int));
  value = warp_max(value);
  if (lane_id() == 0) by_warp[warp_id()] = value;
  __syncthreads();
  return __shfl_sync(kWholeWarp, warp_max(by_warp[lane_id() % kWarps]), 0);
}

// A block's vectors, whose elements are one run in T and in N.
class Narrowing {
 public:
  LOWRANK_DEVICE explicit Narrowing(const Params& params)
      : params_(params),
        problem_(params.problem),
        number_(params.first_problem + blockIdx.y),
        first_(static_cast<int>(blockIdx.x) * params.block_vectors),
        k_(static_cast<unsigned>(problem_.k)),
        vectors_(min(params.block_vectors, static_cast<int>(problem_.vectors) - first_)),
        wide_(static_cast<float*>(problem_.saved.data) + coord().offset(problem_.saved, 0, first_)),
        narrow_(static_cast<Float16*>(params.operands.narrow) +
                coord().offset(problem_.saved, 0, first_)) {}

  // Returns whether this thread has counted a loss.
  template <bool kChanges>
  LOWRANK_DEVICE bool narrow() const {
    const float scale = scale_of<Float16>(params_.epilogue, 0);
    const int size = vectors_ * static_cast<int>(k_);
    int misfits = 0;
    int last_misfit = 0;
#pragma unroll 1
    for (int first = thread_id(); first < size; first += kEach * kThreads) {
      float values[kEach];
#pragma unroll
      for (int i = 0; i < kEach; ++i)
        values[i] = first + i * kThreads < size ? wide_[first + i * kThreads] : 0;
      if constexpr (kChanges) change(first, size, values);
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        const int at = first + i * kThreads;
        const float value = values[i] * scale;
        if (at < size) narrow_[at] = static_cast<Float16>(value);
        const bool is_misfit = (at < size) & (underflows(value) | overflows(value));
        misfits += is_misfit ? 1 : 0;
        last_misfit = is_misfit ? at : last_misfit;
      }
    }
    return LOWRANK_RARELY(misfits > 0) &&
           count_losses(misfits == 1 ? last_misfit : thread_id(),
                        misfits == 1 ? last_misfit + 1 : size, misfits <= kMaxByChance, scale);
  }

  // After a barrier. A vector that overflows is left out of N as a whole, since its large terms may
  // cancel the others.
  LOWRANK_DEVICE void note(bool has_any_lost) const {
    float* notes = notes_of(params_, number_);
    const int count = has_any_lost ? counts()[thread_id()] : 0;
    const float lost = count >= kOverflow ? INFINITY : static_cast<float>(count) * kSubnormalError;
    if (thread_id() < vectors_) notes[first_ + thread_id()] = lost;
    const float most_lost = has_any_lost ? block_max(lost) : 0;
    if (thread_id() == 0) notes[problem_.vectors + blockIdx.x] = most_lost;
    if (!LOWRANK_RARELY(most_lost == INFINITY)) return;
    const float scale = scale_of<Float16>(params_.epilogue, 0);
#pragma unroll 1
    for (unsigned at = thread_id(); at < vectors_ * k_; at += kThreads) {
      if (counts()[at / k_] >= kOverflow && isfinite(wide_[at] * scale)) narrow_[at] = Float16{};
    }
  }

  // How many elements of each vector became subnormal, or kOverflow and more.
  static LOWRANK_DEVICE int* counts() { return shared_at<int>(0); }

 private:
  static constexpr int kOverflow = INT32_MAX / 2;
  static constexpr int kMaxByChance = 2;  // Among the elements of a thread.

  LOWRANK_DEVICE BatchCoord coord() const { return batch_coord(number_, problem_.batch[1]); }

  // By `middle`, or by a nonlinearity without a norm.
  LOWRANK_DEVICE void change(int at, int size, float (&values)[kEach]) const {
    int ranks[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) ranks[i] = static_cast<int>((at + i * kThreads) % k_);
    if (problem_.middle.data != nullptr) {
      const auto middle = read_rows<Float16>(problem_.middle, coord(), ranks);
#pragma unroll
      for (int i = 0; i < kEach; ++i) values[i] *= middle.values[i];
    } else {
      RankOperands operands[kEach];
      RankOperands::load(problem_.nonlinearity, ranks, operands);
#pragma unroll
      for (int i = 0; i < kEach; ++i)
        values[i] = operands[i].before_norm(problem_.nonlinearity, values[i]);
      activate(problem_.nonlinearity.activation, values);
    }
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (at + i * kThreads < size) wide_[at + i * kThreads] = values[i];
    }
  }

  // Among the thread's elements from `at` up to `end`.
  LOWRANK_DEVICE bool count_losses(int at, int end, bool may_be_chance, float scale) const {
    bool has_lost = false;
#pragma unroll 1
    for (; at < end; at += kThreads) {
      const float value = wide_[at] * scale;
      const int vector = static_cast<int>(at / k_);
      const int rank = at - vector * static_cast<int>(k_);
      if (overflows(value)) {
        atomicMax(counts() + vector, kOverflow);
      } else if (underflows(value) &&
                 !(may_be_chance &&
                   is_small_by_chance(params_, coord(), first_ + vector, rank, scale))) {
        atomicAdd(counts() + vector, 1);
      } else {
        continue;
      }
      has_lost = true;
    }
    return has_lost;
  }

  const Params& params_;
  const Problem& problem_;
  int64_t number_;
  int first_;
  unsigned k_;
  int vectors_;
  float* wide_;
  Float16* narrow_;
};

template <bool kChanges>
__global__ __launch_bounds__(kThreads, kBlocksPerSm) void narrow_kernel(
    const __grid_constant__ Params params) {
  const Narrowing block(params);
  Narrowing::counts()[thread_id()] = 0;
  __syncthreads();
  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();
  block.note(__syncthreads_count(block.narrow<kChanges>()) > 0);
}

// By a warp, for a few rows of A from `top` on.
LOWRANK_DEVICE void mend_rows(const Params& params, int64_t number, float most_lost, int64_t top) {
  const Problem& problem = params.problem;
  const BatchCoord coord = batch_coord(number, problem.batch[1]);
  const float* lost = notes_of(params, number);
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
      const int64_t start = coord.offset(problem.saved, 0, vector);
      const float* wide = static_cast<const float*>(problem.saved.data) + start;
      const Float16* narrow = static_cast<const Float16*>(params.operands.narrow) + start;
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
__global__ __launch_bounds__(kThreads, 2) void mend_kernel(const __grid_constant__ Params params) {
  const Problem& problem = params.problem;
  const int64_t number = params.first_problem + blockIdx.y;
  const float* lost = notes_of(params, number);
  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();
  float most_lost = 0;
#pragma unroll 2
  for (int block = thread_id(); block < params.narrowing_blocks; block += kThreads)
    most_lost = max(most_lost, lost[problem.vectors + block]);
  if (__syncthreads_count(most_lost > 0) == 0) return;
  most_lost = block_max(most_lost);
#pragma unroll 1
  for (int64_t top = (int64_t{blockIdx.x} * kWarps + warp_id()) * kRowsPerWarp; top < problem.n;
       top += int64_t{gridDim.x} * kWarps * kRowsPerWarp) {
    mend_rows(params, number, most_lost, top);
  }
}

// A block takes whole vectors, and with many so many that the blocks are about one wave.
Params params_of(const Problem& problem, const Operands& operands, const Device& device) {
  const int64_t all = problem.vectors * problem.batch[0] * problem.batch[1];
  const int64_t wanted =
      std::max(kEach * kThreads / problem.k, ceil_div<int64_t>(all, kBlocksPerSm * device.sms));
  const int64_t most = std::clamp<int64_t>(kMaxExtent / problem.k, 1, kThreads);
  const int64_t vectors =
      problem.saved.col_stride == problem.k ? std::clamp<int64_t>(wanted, 1, most) : 1;
  return {problem, operands, epilogue_params(problem), static_cast<int>(vectors),
          static_cast<int>(ceil_div(problem.vectors, vectors))};
}

void launch(const Kernel& kernel, int64_t blocks, Params params, const Context& context) {
  const int64_t problems = params.problem.batch[0] * params.problem.batch[1];
  for (; params.first_problem < problems; params.first_problem += kMaxGridYZ) {
    const dim3 grid(blocks, std::min(kMaxGridYZ, problems - params.first_problem));
    launch_kernel(kernel,
                  {.grid = grid,
                   .block = dim3(kThreads),
                   .shared_bytes = (kThreads + kWarps) * 4,
                   .dependent = true},
                  context, {&params});
  }
}

std::span<const Kernel> kernels() {
  static const Kernel table[] = {{ptx::handle_of<narrow_kernel<false>>()},
                                 {ptx::handle_of<narrow_kernel<true>>()},
                                 {ptx::handle_of<mend_kernel>()}};
  return table;
}

}  // namespace

void launch_narrow(const Problem& problem, const Operands& operands, const Context& context) {
  const Params params = params_of(problem, operands, context.device);
  const Nonlinearity& function = problem.nonlinearity;
  const bool changes_t = problem.middle.data != nullptr ||
                         (function.is_present && function.norm_weight.data == nullptr);
  launch(kernels()[changes_t ? 1 : 0], params.narrowing_blocks, params, context);
}

void launch_mend(const Problem& problem, const Operands& operands, const Context& context) {
  const int64_t one_wave =
      ceil_div<int64_t>(2 * int64_t{context.device.sms}, problem.batch[0] * problem.batch[1]);
  const int64_t blocks = ceil_div<int64_t>(problem.n, int64_t{kWarps} * kRowsPerWarp);
  launch(kernels()[2], std::min(blocks, one_wave), params_of(problem, operands, context.device),
         context);
}

}  // namespace lowrank::fp16_fixup
