// The three ways to compute a dense base layer with its adapters: the layer family, our GEMM after
// B X, and cuBLAS with a call for the adapters.
#pragma once

#include "lowrank/api.h"
#include "lowrank/dispatch/plan.h"
#include "lowrank/kernels/base_gemm/base_gemm.h"

namespace lowrank {

struct DenseLayer {
  Base base = Base::kNone;
  std::optional<base_gemm::Plan> gemm;
  Shape rest;  // What is left for the adapter's step.
  AnyPlan adapter;
  double microseconds = 0;
};

// `in_kernel` is the families' plan for the whole.
DenseLayer quickest_dense_layer(const Shape& whole, const AnyPlan& in_kernel, const Device& device);

// For a layer whose T is already there. Empty unless it beats cuBLAS and a pass over Y.
std::optional<base_gemm::Plan> gemm_for_dx(const Shape& layer, const Device& device);

}  // namespace lowrank
