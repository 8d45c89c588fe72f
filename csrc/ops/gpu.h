// The product on a CUDA device. These are defined only if kHasKernels.
#pragma once

#include <string>

#include "ops/call.h"

namespace lowrank::op {

#ifdef LOWRANK_CUDA
inline constexpr bool kHasKernels = true;
#else
inline constexpr bool kHasKernels = false;
#endif

// The call has passed check(). With `out`, the result is written there.
Result gpu_product(const Call& call, const Tensor& out = {});

// Whether cuBLAS multiplies bfloat16 on that GPU's tensor cores.
bool has_bfloat16_gemm(c10::Device device);

// The plan on `device`. The tensors may be meta tensors.
std::string gpu_explain(const Call& call, c10::Device device);

}  // namespace lowrank::op
