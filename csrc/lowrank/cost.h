// What a plan is expected to cost: a weighted sum of counts, fitted to timings on Hopper by
// benchmarks/fit_costs.py. Run that again after changing a kernel or a count.
#pragma once

#include <array>

#include "lowrank/plan.h"

namespace lowrank {

inline constexpr size_t kPhaseTerms = 30;
using CostTerms = std::array<double, 2 * kPhaseTerms + 14>;

// For the tiled kernel. Each of its families has three sets of weights: for standalone plans, and
// for the others with small and with large factors.
int cost_model(const Shape& shape, const Plan& plan);
CostTerms cost_terms(const Shape& shape, const Device& device, const Plan& plan);
double kernel_microseconds(const Shape& shape, const Device& device, const Plan& plan);

// For two cuBLAS calls: near the least that they take, since their time varies widely by shape.
double library_microseconds(const Shape& shape);

}  // namespace lowrank
