// Stands in for csrc/lowrank/arch/grid_barrier.cuh.
#pragma once

#include "lowrank/arch/ptx.cuh"

namespace lowrank {

struct GridToken {};

inline GridToken grid_arrive() {
  __syncthreads();
  emulator::arrive(emulator::Scope::kGrid);
  return {};
}

inline void grid_wait(GridToken /*token*/) { emulator::wait(emulator::Scope::kGrid); }

}  // namespace lowrank
