#pragma once

#include <cstdint>

namespace lowrank {

// How the two phases are launched, where a family has the choice. It never changes the arithmetic.
enum class Schedule : uint8_t {
  kCooperative,  // One launch, with a grid barrier between the phases. Users call it "fused".
  kPdl,          // A launch for each, the second starting early. Users call it "chained".
};

}  // namespace lowrank
