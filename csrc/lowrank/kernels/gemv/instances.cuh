// Makes a kernel of each row of kInstances.
#pragma once

#include <utility>

#include "lowrank/kernels/gemv/kernels.cuh"
#include "lowrank/kernels/gemv/mma_mainloops.cuh"
#include "lowrank/kernels/gemv/simt_mainloops.cuh"

namespace lowrank::gemv {

// One name for all architectures, since the host picks the kernel. sm_75 has neither bfloat16 nor
// TF32 matrix instructions.
template <class T, int kCount, bool kLean>
struct MainloopsFor
    : std::conditional_t<sizeof(T) == 2 && (kCount > 1) && ptx::kHasTensorCores,
                         MmaMainloops<T, kCount / 8, kLean>,
                         SimtMainloops<T, vectors_of({dtype_of<T>(), kCount}, false), kLean>> {};

template <DType kType, size_t kNumber>
void enter_kernel(Kernel& kernel) {
  constexpr Instance kOne = kInstances[kNumber];
  constexpr Variant kVariant = kVariants[kOne.variant];
  if constexpr (kVariant.type == kType) {
    constexpr bool kLean =
        kOne.entry != kPhases || (kVariant.lookup == Lookup::kGrouped &&
                                  kVariant.vectors == kManyVectors && kOne.phase == kUp);
    using Mainloops = MainloopsFor<ElementOf<kType>, kVariant.vectors, kLean>;
    using List = std::conditional_t<kVariant.lookup == Lookup::kIndexed, PairList, NoList>;
    if constexpr (kVariant.lookup == Lookup::kGrouped) {
      kernel.function = ptx::handle_of<grouped_kernel<Mainloops, kOne.phase, kOne.mainloop>>();
    } else if constexpr (kOne.entry == kAnyLaunch) {
      kernel.function = ptx::handle_of<any_launch_kernel<Mainloops, List>>();
    } else if constexpr (kOne.entry == kClusterFused) {
      kernel.function = ptx::handle_of<cluster_fused_kernel<Mainloops, List>>();
    } else {
      kernel.function = ptx::handle_of<
          phase_kernel<Mainloops, List, kOne.phase, kOne.mainloop, kOne.unaligned>>();
    }
  }
}

template <DType kType>
void enter_kernels(Kernels& kernels) {
  [&]<size_t... kNumber>(std::index_sequence<kNumber...>) {
    (enter_kernel<kType, kNumber>(kernels[kNumber]), ...);
  }(std::make_index_sequence<kInstances.size()>());
}

}  // namespace lowrank::gemv
