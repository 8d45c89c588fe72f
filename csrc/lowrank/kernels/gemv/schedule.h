// The launches that carry out a plan. The schedule never changes the arithmetic.
#pragma once

#include <array>
#include <cstdint>

#include "lowrank/kernels/gemv/plan.h"
#include "lowrank/runtime/launch.h"

namespace lowrank::gemv {

struct Launch {
  int grid_x = 0;
  Phase first = kDown;
  Phase last = kUp;
  int cluster = 1;         // Blocks.
  bool dependent = false;  // It may start before the kernel ahead of it has ended.
  bool cooperative = false;
};

struct Launches {
  std::array<Launch, 2> launch{};
  int count = 0;
};

// kCooperative gives the PDL launches when the grid cannot be resident all at once, or when the
// plan has no kernel for both phases.
Launches launches_of(const Shape& shape, const Plan& plan, const Context& context);

// Blocks that an SM holds at once.
int resident_blocks(const Device& device, const Plan& plan);

}  // namespace lowrank::gemv
