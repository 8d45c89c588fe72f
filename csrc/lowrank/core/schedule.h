#pragma once

#include <cstdint>

namespace lowrank {

// How the two phases are launched, where a family has the choice. It never changes the arithmetic.
enum class Schedule : uint8_t {
  kCooperative,  // One launch, with a grid barrier between the phases. Users call it "fused".
  kPdl,          // A launch for each, the second starting early. Users call it "chained".
};

// Whether a product of one launch is launched as a dependent. Among eager calls that hides the gap
// between launches. In a graph, after a plain kernel, it costs a single launch 0.2 us, though it
// gains as much for the first of two.
constexpr bool starts_early_alone(Schedule schedule) { return schedule == Schedule::kCooperative; }

}  // namespace lowrank
