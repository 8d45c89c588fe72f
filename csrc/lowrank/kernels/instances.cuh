// The instantiations that exist for each element type.
#pragma once

#include <tuple>

#include "lowrank/kernels/forms.cuh"
#include "lowrank/kernels/generic.cuh"
#include "lowrank/kernels/registry.h"
#include "lowrank/kernels/shuffle_walks.cuh"
#include "lowrank/kernels/small_batch.cuh"
#include "lowrank/kernels/tensor_walks.cuh"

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

template <DType kType>
using ElementOf =
    std::tuple_element_t<static_cast<int>(kType), std::tuple<float, BFloat16, Float16, double>>;

// Returns visit<Walks, Table>() for a plan of the tiled routine.
template <class T, bool kIndexed, class Visit>
const Kernel* with_walks(const Plan& plan, Visit visit) {
  using Table = std::conditional_t<kIndexed, PairTable, NoTable>;
  if constexpr (kIndexed && sizeof(T) == 8) {
    return nullptr;
  } else {
    if (plan.family == Family::kShuffle)
      return visit.template operator()<ShuffleWalks<T, 1>, Table>();
    if constexpr (sizeof(T) == 2) {
      if (plan.group > kManyVectors) {
        return visit.template operator()<SeveralWalks<T, 2, kIndexed>, Table>();
      }
    }
    if constexpr (sizeof(T) == 4 && !kIndexed) {
      if (plan.group > kFewVectors) {
        return visit.template operator()<ShuffleWalks<T, kManyVectors>, Table>();
      }
    }
    return visit.template operator()<SeveralWalks<T, 1, kIndexed>, Table>();
  }
}

template <DType kType, bool kIndexed>
const Kernel& general_instance([[maybe_unused]] const Shape& shape, const Plan& plan) {
  using T = ElementOf<kType>;
  if constexpr (kIndexed) {
    if (plan.family == Family::kGeneric) return entry<generic_kernel<T>>();
  } else if (plan.family == Family::kSmallBatch) {
    return shape.vectors == 1 ? entry<small_batch_kernel<T, 1>>()
                              : entry<small_batch_kernel<T, kSmallTile>>();
  }
  return *with_walks<T, kIndexed>(
      plan, [&]<class Walks, class Table>() { return &entry<any_launch_kernel<Walks, Table>>(); });
}

template <class Walks, class Table, Phase kPhase>
const Kernel* phase_instance(const Plan& plan) {
  const Kernel* kernel = nullptr;
  with_walk<Walks, kPhase>(plan.tiling[kPhase], [&]<Walk kWalk, bool kRagged>() {
    kernel = &entry<phase_kernel<Walks, Table, kPhase, kWalk, kRagged>>();
  });
  return kernel;
}

template <class Walks, class Table>
const Kernel* special_kernel(const Plan& plan, Phase phase) {
  // Each adds to the time of a build, and float64 is not where microseconds count.
  if constexpr (sizeof(typename Walks::Element) < 8) {
    if (!plan.standalone) {
      return phase == kDown ? phase_instance<Walks, Table, kDown>(plan)
                            : phase_instance<Walks, Table, kUp>(plan);
    }
    if constexpr (Walks::kVectors == 1) return &entry<standalone_kernel<Walks, Table>>();
  }
  return nullptr;
}

template <DType kType, bool kIndexed>
const Kernel* special_instance(const Plan& plan, const Launch& launch) {
  if (launch.first != launch.last || plan.family == Family::kGeneric) return nullptr;
  return with_walks<ElementOf<kType>, kIndexed>(plan, [&]<class Walks, class Table>() {
    return special_kernel<Walks, Table>(plan, launch.first);
  });
}

}  // namespace lowrank
