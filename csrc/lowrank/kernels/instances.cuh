// The instantiations that exist for each element type.
#pragma once

#include <tuple>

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
const Kernel& plain_instance(const Shape& shape, const Plan& plan) {
  if (plan.family == Family::kShuffle) return entry<tiled_kernel<ShuffleWalks<T, 1>>>();
  if (plan.family == Family::kSmallBatch) {
    return shape.vectors == 1 ? entry<small_batch_kernel<T, 1>>()
                              : entry<small_batch_kernel<T, kSmallTile>>();
  }
  if constexpr (sizeof(T) == 2) {
    if (plan.group > kManyVectors) return entry<tiled_kernel<SeveralWalks<T, 2, false>>>();
  }
  if constexpr (sizeof(T) == 4) {
    if (plan.group > kFewVectors) return entry<tiled_kernel<ShuffleWalks<T, kManyVectors>>>();
  }
  return entry<tiled_kernel<SeveralWalks<T, 1, false>>>();
}

template <class T>
const Kernel& indexed_instance(const Plan& plan) {
  if constexpr (sizeof(T) == 2) {
    if (plan.group > kManyVectors) return entry<indexed_kernel<SeveralWalks<T, 2, true>>>();
  }
  if constexpr (sizeof(T) < 8) {
    if (plan.family == Family::kShuffle) return entry<indexed_kernel<ShuffleWalks<T, 1>>>();
    if (plan.family != Family::kGeneric) return entry<indexed_kernel<SeveralWalks<T, 1, true>>>();
  }
  return entry<generic_kernel<T>>();
}

template <DType kType, bool kIndexed>
const Kernel& instance(const Shape& shape, const Plan& plan) {
  using T =
      std::tuple_element_t<static_cast<int>(kType), std::tuple<float, BFloat16, Float16, double>>;
  if constexpr (kIndexed) {
    return indexed_instance<T>(plan);
  } else {
    return plain_instance<T>(shape, plan);
  }
}

}  // namespace lowrank
