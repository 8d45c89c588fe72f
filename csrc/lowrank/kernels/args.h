// The parameters of every kernel.
#pragma once

#include <array>
#include <cstdint>

#include "lowrank/plan.h"
#include "lowrank/problem.h"
#include "lowrank/schedule.h"

namespace lowrank {

struct Args {
  Launch launch;
  bool batched = false;
  bool has_terms = false;  // The epilogue has more to do than to scale by a number.
  void* scratch = nullptr;
  int64_t first_z = 0;  // A grid is cut into slices along z, which holds only 65535.
  Problem problem;
  Plan plan;
};

// The part of a list that one launch serves. A stack has count 0.
struct PairTable {
  int64_t first = 0;
  int count = 0;
  std::array<Pair, kPairsPerLaunch> pair{};
};

inline Args make_args(const Problem& problem, const Plan& plan, void* scratch) {
  const bool has_terms = problem.bias.data != nullptr || problem.add.data != nullptr ||
                         problem.diagonal.data != nullptr || problem.scales.data != nullptr ||
                         problem.shift != 0;
  return {{}, problem.batch[0] * problem.batch[1] > 1, has_terms, scratch, 0, problem, plan};
}

}  // namespace lowrank
