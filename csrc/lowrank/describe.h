// A plan in words.
#pragma once

#include <string>

#include "lowrank/schedule.h"

namespace lowrank {

const char* name_of(Family family);

// One "key: value" line for each decision.
std::string describe(const Shape& shape, const Plan& plan, const Launches& launches);

}  // namespace lowrank
