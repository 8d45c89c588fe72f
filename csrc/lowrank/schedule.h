// The launches that carry out a plan. The schedule never changes the arithmetic.
#pragma once

#include <array>
#include <cstdint>

#include "lowrank/plan.h"

namespace lowrank {

enum class Schedule : uint8_t {
  kFused,    // One cooperative launch, with a grid barrier between the phases.
  kChained,  // A launch for each phase.
};

struct Launch {
  int grid_x = 0;
  int threads = kThreads;
  int shared_bytes = 0;
  Phase first = kDown;
  Phase last = kUp;
  bool cooperative = false;
  bool dependent = false;  // It may start before the kernel ahead of it has ended.
};

struct Launches {
  std::array<Launch, 2> launch{};
  int count = 0;
};

// kFused gives the chained launches when the grid cannot be resident all at once.
Launches launches_of(const Shape& shape, const Plan& plan, const Device& device, Schedule schedule);

// Blocks of the tiled kernels that an SM holds at once.
int resident_blocks(const Device& device, int shared_bytes);

}  // namespace lowrank
