// From tensors to the core's Problem.
#pragma once

#include "lowrank/problem.h"
#include "torch/call.h"

namespace lowrank::op {

struct BoundProblem {
  Problem problem;
  std::vector<Pair> list;  // What problem.list points to.
};

// False if the batch dimensions are too many to walk by two strides. With an index, x, add and the
// result are matrices, and the index is a vector.
bool bind(const Call& call, const Result& result, BoundProblem& bound);

}  // namespace lowrank::op
