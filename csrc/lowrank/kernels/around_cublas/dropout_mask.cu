#include "lowrank/api.h"
#include "lowrank/blocks/elements.cuh"
#include "lowrank/core/dropout_mask.h"
#include "lowrank/runtime/launch.h"

namespace lowrank::dropout_mask {
namespace {

constexpr int kThreads = 256;

__global__ __launch_bounds__(kThreads) void mask_kernel(Dropout dropout, bool* mask,
                                                        int64_t elements) {
  const int64_t draw = int64_t{blockIdx.x} * kThreads + thread_id();
  const int64_t left = elements - draw * kDrawElements;
  if (left <= 0) return;
  const auto bits = dropout_bits(*dropout.seed, draw);
  bool kept[kDrawElements];
#pragma unroll
  for (int i = 0; i < kDrawElements; ++i) kept[i] = is_kept(bits, i, dropout.threshold);
  store_fragment<kDrawElements>(mask + draw * kDrawElements, 1,
                                left < kDrawElements ? static_cast<int>(left) : kDrawElements,
                                kept);
}

}  // namespace

void launch(const Dropout& dropout, bool* mask, int64_t elements, const Context& context) {
  static const Kernel kernel{ptx::handle_of<mask_kernel>()};
  if (elements == 0) return;
  const dim3 grid(ceil_div<int64_t>(elements, kThreads * kDrawElements));
  launch_kernel(kernel, {.grid = grid, .block = dim3(kThreads)}, context,
                {&dropout, &mask, &elements});
}

}  // namespace lowrank::dropout_mask
