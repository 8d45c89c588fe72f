#pragma once

#include "tune/stopwatch.h"

namespace lowrank::tune {

// Times a family's configs for a problem, from the planner's own on, and prints a line for each.
void search(Stopwatch& stopwatch, const Spec& spec, const std::string& family);

}  // namespace lowrank::tune
