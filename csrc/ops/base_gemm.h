// A layer of many rows as one GEMM of ours, where that is quicker than cuBLAS and a pass over y.
#pragma once

#include "lowrank/kernels/base_gemm/base_gemm.h"
#include "ops/call.h"

namespace lowrank::op {

class BaseGemm {
 public:
  // It leaves B and the dropout to the caller. One stride must lead from row to row of x.
  static std::optional<BaseGemm> plan(const Call& call, const Context& context);

  // `t` has a row of B x for each of x.
  void launch(const Matrix& t, const Tensor& y, Context context) const;
  std::string describe() const { return base_gemm::describe(problem_, plan_); }

 private:
  base_gemm::Problem problem_;
  base_gemm::Plan plan_;
};

}  // namespace lowrank::op
