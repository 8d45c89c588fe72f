// The instantiations that exist for each element type.
#pragma once

#include "lowrank/kernels/generic.cuh"
#include "lowrank/kernels/registry.h"
#include "lowrank/kernels/shuffle_walks.cuh"
#include "lowrank/kernels/small_batch.cuh"
#include "lowrank/kernels/tensor_walks.cuh"
#include "lowrank/kernels/tiled.cuh"

namespace lowrank {

// One name for all targets, since the host picks the kernel. sm_75 has neither bfloat16 nor TF32
// matrix instructions.
template <class T, int kOctets, bool kIndexed>
struct SeveralWalks
    : std::conditional_t<sizeof(T) == 2 && ptx::kHasTensorCores, TensorWalks<T, kOctets, kIndexed>,
                         ShuffleWalks<T, kFewVectors>> {};

template <auto kFunction>
const Kernel& entry() {
  static const Kernel kernel{ptx::handle_of<kFunction>()};
  return kernel;
}

template <class T>
const Kernel& instance(const Shape& shape, const Plan& plan) {
  if (plan.family == Family::kShuffle) return entry<tiled_kernel<ShuffleWalks<T, 1>>>();
  if (plan.family == Family::kSmallBatch) {
    return shape.vectors == 1 ? entry<small_batch_kernel<T, 1>>()
                              : entry<small_batch_kernel<T, kSmallTile>>();
  }
  if (plan.family == Family::kGeneric) return entry<generic_kernel<T>>();
  if constexpr (sizeof(T) == 2) {
    if (plan.group > kManyVectors) {
      return shape.indexed ? entry<indexed_kernel<SeveralWalks<T, 2, true>>>()
                           : entry<tiled_kernel<SeveralWalks<T, 2, false>>>();
    }
  }
  if constexpr (sizeof(T) == 4) {
    if (plan.group > kFewVectors) return entry<tiled_kernel<ShuffleWalks<T, kManyVectors>>>();
  }
  if constexpr (sizeof(T) < 8) {
    if (shape.indexed) return entry<indexed_kernel<SeveralWalks<T, 1, true>>>();
  }
  return entry<tiled_kernel<SeveralWalks<T, 1, false>>>();
}

}  // namespace lowrank
