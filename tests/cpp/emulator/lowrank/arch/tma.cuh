// Stands in for csrc/lowrank/arch/tma.cuh.
#pragma once

#include <cuda.h>

#include "lowrank/arch/ptx.cuh"

namespace lowrank::tma {

inline constexpr bool kAvailable = true;

inline void prefetch(const CUtensorMap& /*map*/) {}

inline void load(void* to, const CUtensorMap& map, int row, int col, uint64_t* mbarrier) {
  const uint32_t block = ptx::cluster_ctarank();
  emulator::count_bytes(block, mbarrier, emulator::load_box(block, to, &map, {row, col}));
}

inline void load_bytes(void* to, const void* from, uint32_t bytes, uint64_t* mbarrier) {
  emulator::require_aligned(to);
  emulator::require_aligned(static_cast<const char*>(from) + bytes);
  std::memcpy(to, from, bytes);
  emulator::count_bytes(ptx::cluster_ctarank(), mbarrier, bytes);
}

inline void wait(uint64_t* mbarrier, int parity) { emulator::mbarrier_wait(mbarrier, parity); }

}  // namespace lowrank::tma
