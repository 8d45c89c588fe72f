#include "lowrank/kernels/backward/kernels.cuh"
#include "lowrank/kernels/backward/sm90_kernels.cuh"
#include "lowrank/runtime/tensor_map.h"

namespace lowrank::backward {
namespace {

// The rows of kernels(). Each pass has one for bfloat16, and then one for float16.
// A staged pass has those for 32 ranks, and then for 64.
enum Instance : uint8_t {
  kSum = 0,
  kDyPass = 1,
  kXPassOfOneStep = 3,
  kXPass = 5,
  kStagedDyPass = 7,
  kStagedXPass = 11,
};

const Kernel& kernel_for(int instance, DType streamed) {
  return kernels()[instance + (streamed == DType::kFloat16 ? 1 : 0)];
}

void launch_staged(Instance instance, const PassParams& pass, DType streamed, int row_splits,
                   const StagedTiling& tiling, const Context& context) {
  StagedParams params{pass};
  params.tiling = tiling;
  params.streamed_map = swizzled_map(
      {const_cast<char*>(pass.streamed), pass.rows, pass.cols, pass.row_bytes / 2}, kSlabRows);
  if (tiling.rank_bytes > 0) {
    const int64_t halves = size_of(pass.rank_matrix.type) / 2;
    params.rank_map = plain_map({pass.rank_matrix.data, pass.rows, pass.rank * halves,
                                 pass.rank_matrix.col_stride * halves},
                                kSlabRows, tiling.rank_bytes / kSlabRows / 2);
  }
  launch_kernel(kernel_for(instance + (tiling.ranks == kMaxSmallRank ? 2 : 0), streamed),
                {.grid = dim3(ceil_div(pass.cols, kBlockCols), row_splits),
                 .block = dim3(kGemmThreads),
                 .shared_bytes = tiling.shared_bytes,
                 .dependent = true},
                context, {&params});
}

class Passes {
 public:
  Passes(const BackwardProblem& problem, const Plan& plan, const Context& context)
      : problem_(problem),
        plan_(plan),
        context_(context),
        steps_(static_cast<int>(ceil_div<int64_t>(problem.k, kRankStep))),
        u_(u_in(problem, context)) {}

  void over_dy(bool wants_u) const {
    PassParams params = params_of(kUp, problem_.dy, problem_.t);
    const int column_blocks = ceil_div(params.cols, kBlockCols);
    float* u_parts = in_workspace(plan_.u_parts_offset);
    if (wants_u) params.product = u_parts;
    params.product_pitch = static_cast<int>(u_.col_stride);
    run(kDyPass, kUp, params, column_blocks * steps_, kStepBytes + kWarpPartsBytes,
        {u_parts, wants_u ? problem_.vectors * u_.col_stride : 0, column_blocks, u_});
  }

  void over_x() const {
    PassParams params = params_of(kDown, problem_.gradient[kDown] ? problem_.x : Matrix{}, u_);
    params.product = problem_.dx;
    params.dropout = problem_.dropout;
    run(steps_ == 1 ? kXPassOfOneStep : kXPass, kDown, params, ceil_div(params.cols, kBlockCols),
        steps_ * kStepBytes, {});
  }

 private:
  float* in_workspace(int64_t offset) const {
    return reinterpret_cast<float*>(static_cast<char*>(context_.workspace) + offset);
  }

  PassParams params_of(Phase phase, const Matrix& streamed, const Matrix& rank_matrix) const {
    const int64_t cols = phase == kUp ? problem_.n : problem_.m;
    const int64_t size = cols * problem_.k;
    PassParams params{{.rows = static_cast<int>(problem_.vectors),
                       .cols = static_cast<int>(cols),
                       .rank = static_cast<int>(problem_.k),
                       .pairs = static_cast<int>(problem_.pairs),
                       .sorted = problem_.sorted,
                       .streamed = static_cast<const char*>(streamed.data),
                       .row_bytes = streamed.col_stride * 2,
                       .rank_matrix = rank_matrix,
                       .factor = problem_.factor[phase]},
                      {problem_.gradient[phase],
                       problem_.k,
                       1,
                       {problem_.pairs * size, size},
                       problem_.factor[phase].type}};
    params.epilogue = {.scale = problem_.scale, .scales = problem_.scales};
    if (phase == kDown) {
      params.factor = transposed(params.factor);
      params.gradient.row_stride = 1;
      params.gradient.col_stride = cols;
    }
    return params;
  }

  // A pass, and the sums of its gradient's parts and of `other`.
  void run(Instance instance, Phase phase, PassParams params, int blocks, int shared_bytes,
           const Sum& other) const {
    const Pass& pass = plan_.pass[phase];
    Sums sums{other};
    if (pass.has_parts() && params.gradient.data != nullptr) {
      float* parts = in_workspace(plan_.gradient_parts_offset);
      sums[1] = {parts, params.gradient.batch_stride[0], pass.row_splits, params.gradient};
      params.gradient.data = parts;
      params.gradient.type = DType::kFloat32;
    }
    const int groups = params.sorted.order == nullptr ? 1 : params.pairs + kFirstPair + 1;
    if (pass.staged) {
      launch_staged(phase == kUp ? kStagedDyPass : kStagedXPass, params, problem_.dy.type,
                    pass.row_splits, *pass.staged, context_);
    } else {
      launch_kernel(kernel_for(instance, problem_.dy.type),
                    {.grid = dim3(blocks, pass.row_splits, groups),
                     .block = dim3(kGemmThreads),
                     .shared_bytes = shared_bytes,
                     .dependent = true},
                    context_, {&params});
    }
    if (const int64_t size = std::max(sums[0].size, sums[1].size); size > 0) {
      const dim3 grid(ceil_div<int64_t>(size, 4 * kGemmThreads), sums.size());
      launch_kernel(kernels()[kSum], {.grid = grid, .block = dim3(kGemmThreads), .dependent = true},
                    context_, {&sums});
    }
  }

  const BackwardProblem& problem_;
  const Plan& plan_;
  const Context& context_;
  int steps_;
  Matrix u_;
};

}  // namespace

std::span<const Kernel> kernels() {
  static const Kernel table[] = {{ptx::handle_of<sum_kernel>()},
                                 {ptx::handle_of<dy_pass_kernel<BFloat16>>()},
                                 {ptx::handle_of<dy_pass_kernel<Float16>>()},
                                 {ptx::handle_of<x_pass_kernel<BFloat16, 1>>()},
                                 {ptx::handle_of<x_pass_kernel<Float16, 1>>()},
                                 {ptx::handle_of<x_pass_kernel<BFloat16, kMaxRankSteps>>()},
                                 {ptx::handle_of<x_pass_kernel<Float16, kMaxRankSteps>>()},
                                 {ptx::handle_of<staged_dy_pass_kernel<BFloat16, 32>>()},
                                 {ptx::handle_of<staged_dy_pass_kernel<Float16, 32>>()},
                                 {ptx::handle_of<staged_dy_pass_kernel<BFloat16, 64>>()},
                                 {ptx::handle_of<staged_dy_pass_kernel<Float16, 64>>()},
                                 {ptx::handle_of<staged_x_pass_kernel<BFloat16, 32>>()},
                                 {ptx::handle_of<staged_x_pass_kernel<Float16, 32>>()},
                                 {ptx::handle_of<staged_x_pass_kernel<BFloat16, 64>>()},
                                 {ptx::handle_of<staged_x_pass_kernel<Float16, 64>>()}};
  return table;
}

Matrix u_in(const BackwardProblem& problem, const Context& context) {
  return {context.workspace, 1, round_up<int64_t>(problem.k, kRankStep)};
}

void launch(const BackwardProblem& problem, const Plan& plan, const Context& context) {
  const bool passes_x = problem.gradient[kDown] != nullptr || problem.dx != nullptr;
  const Passes passes(problem, plan, context);
  passes.over_dy(passes_x);
  if (passes_x) passes.over_x();
}

}  // namespace lowrank::backward
