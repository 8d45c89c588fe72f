// The process-wide choice of schedule.
#pragma once

#include <string>

#include "lowrank/api.h"

namespace lowrank::op {

// "auto", "fused" or "chained".
void set_schedule(const std::string& name);
std::string get_schedule();

// Only "fused" is cooperative. Such a launch waits until the GPU has room for all of its blocks,
// and so for any kernel of another stream that holds SMs, such as a collective that waits for us.
Schedule current_schedule();

}  // namespace lowrank::op
