// The product on a GPU: it follows the route that the kernels' library gives.
#pragma once

#include <string>

#include "ops/call.h"

namespace lowrank::op {

#ifdef LOWRANK_CUDA
inline constexpr bool kHasKernels = true;
// In the tests' emulator that is the CPU.
bool has_kernels(c10::Device device);
#else
inline constexpr bool kHasKernels = false;
inline bool has_kernels(c10::Device /*device*/) { return false; }
#endif

struct Explanation {
  std::string text;
  bool by_kernels = false;  // Whether ours do all of the work.
};

// These three are defined only if kHasKernels.

// The call has passed check(). With `out`, the result is written there.
Result gpu_product(const Call& call, const Tensor& out = {});

// Its route on `device`. The tensors may be meta tensors.
Explanation gpu_explain(const Call& call, c10::Device device);

// Whether cuBLAS multiplies bfloat16 on that GPU's tensor cores.
bool has_bfloat16_gemm(c10::Device device);

}  // namespace lowrank::op
