// The process-wide choice of schedule.
#pragma once

#include <string>

#include "lowrank/core/schedule.h"

namespace lowrank::op {

// "auto", "fused" or "chained".
void set_schedule(const std::string& name);
std::string get_schedule();

// Whether this process has a process group. A launcher's WORLD_SIZE counts even before it has.
void set_distributed(bool distributed);

Schedule choose_schedule(bool capturing);

}  // namespace lowrank::op
