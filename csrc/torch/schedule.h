// The process-wide choice of schedule.
#pragma once

#include <string>

#include "lowrank/schedule.h"

namespace lowrank::op {

// "auto", "fused" or "chained".
void set_schedule(const std::string& name);
std::string get_schedule();

// Whether this process is a rank of a distributed job.
void set_distributed(bool distributed);

Schedule choose_schedule(bool capturing);

}  // namespace lowrank::op
