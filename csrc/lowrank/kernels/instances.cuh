// The instantiations that exist for each element type.
#pragma once

#include "lowrank/kernels/register_tile.cuh"
#include "lowrank/kernels/registry.h"
#include "lowrank/kernels/shuffle.cuh"
#include "lowrank/kernels/small_batch.cuh"
#include "lowrank/kernels/staged.cuh"
#include "lowrank/kernels/tensor_core.cuh"

namespace lowrank {

// One name for all targets, since the host picks the kernel. sm_75 has neither bfloat16 nor TF32
// matrix instructions.
template <class T>
struct HalfTile
    : std::conditional_t<ptx::kHasTensorCores, TensorCoreTile<T>, RegisterTile<T, kManyVectors>> {};

template <auto kFunction>
const Kernel& entry(bool staged) {
  static const Kernel kernel{ptx::handle_of<kFunction>(), staged};
  return kernel;
}

template <class T>
const Kernel& instance(const Shape& shape, const Plan& plan) {
  if (plan.family == Family::kShuffle) return entry<shuffle_kernel<T>>(false);
  if (plan.family == Family::kSmallBatch) {
    return shape.vectors == 1 ? entry<small_batch_kernel<T, 1>>(true)
                              : entry<small_batch_kernel<T, kSmallTile>>(true);
  }
  if constexpr (sizeof(T) == 2) {
    return entry<staged_kernel<HalfTile<T>>>(true);
  } else {
    if constexpr (sizeof(T) == 4) {
      if (plan.group > kFewVectors) return entry<staged_kernel<RegisterTile<T, kManyVectors>>>(true);
    }
    return entry<staged_kernel<RegisterTile<T, kFewVectors>>>(true);
  }
}

}  // namespace lowrank
