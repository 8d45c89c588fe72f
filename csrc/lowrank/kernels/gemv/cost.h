// What a plan is expected to cost: a weighted sum of counts, fitted to timings on Hopper by
// benchmarks/fit_costs.py. Fragment that again after changing a kernel or a count.
#pragma once

#include <array>

#include "lowrank/kernels/gemv/plan.h"

namespace lowrank::gemv {

inline constexpr size_t kPhaseTerms = 30;
using CostTerms = std::array<double, 2 * kPhaseTerms + 14>;

// For the tiled kernel. Each of its families has three sets of weights: for cluster-fused plans,
// and for the others with small and with large factors.
int cost_model(const Shape& shape, const Plan& plan);
CostTerms cost_terms(const Shape& shape, const Device& device, const Plan& plan);
double kernel_microseconds(const Shape& shape, const Device& device, const Plan& plan);

}  // namespace lowrank::gemv
