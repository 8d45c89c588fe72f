#include "ops/base_gemm.h"

#include <c10/cuda/CUDACachingAllocator.h>

#include "ops/bind.h"

namespace lowrank::op {

std::optional<BaseGemm> BaseGemm::plan(const Call& call, const Context& context) {
  if (!call.weight.defined() || call.packed || call.index.defined() || call.scales.defined() ||
      call.add.defined() || call.x.dim() < 2 || call.x.numel() == 0) {
    return std::nullopt;
  }
  const int64_t m = call.x.size(-1);
  BaseGemm gemm;
  gemm.problem_ = {.rows = call.x.numel() / m,
                   .n = call.weight.size(0),
                   .k = call.a[0].size(1),
                   .m = m,
                   .x = view_of(call.x.view({-1, m})),
                   .weight = view_of(call.weight),
                   .a = view_of(call.a[0]),
                   .bias = column_of(call.bias),
                   .scale = call.scale[0]};
  const std::optional<base_gemm::Plan> found = base_gemm::plan(gemm.problem_, context.device);
  if (!found) return std::nullopt;
  gemm.plan_ = *found;
  return gemm;
}

void BaseGemm::launch(const Matrix& t, const Tensor& y, Context context) const {
  const c10::DataPtr workspace =
      c10::cuda::CUDACachingAllocator::get()->allocate(plan_.workspace_bytes);
  context.workspace = workspace.get();
  base_gemm::Problem problem = problem_;
  problem.t = t;
  problem.y = y.data_ptr();
  base_gemm::launch(problem, plan_, context);
}

}  // namespace lowrank::op
