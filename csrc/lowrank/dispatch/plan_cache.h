#pragma once

#include "lowrank/dispatch/plan.h"

namespace lowrank {

// make_plan(), remembered by each thread: a search takes longer than a launch. The result is valid
// until this thread's next call.
const AnyPlan& cached_plan(const Shape& shape, const Device& device);

}  // namespace lowrank
