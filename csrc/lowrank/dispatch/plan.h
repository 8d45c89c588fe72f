// Picks the family for a problem, and runs it.
#pragma once

#include <variant>

#include "lowrank/dispatch/families.h"

namespace lowrank {

// No kernel of ours: the caller uses its BLAS.
struct HandOver {
  const char* reason = "";
};

template <class Family>
struct PlanOf {
  typename Family::Plan plan;
};

template <class... Family>
std::variant<HandOver, PlanOf<Family>...> any_plan_of(FamilyList<Family...>);

using AnyPlan = decltype(any_plan_of(Families{}));

// Null unless no family could compute the shape, nor any part of it.
const char* why_no_plan(const Shape& shape);

// An indexed product always gets a kernel, unless it has millions of vectors.
AnyPlan make_plan(const Shape& shape, const Device& device);

inline bool is_handed_over(const AnyPlan& plan) { return std::holds_alternative<HandOver>(plan); }

// Both are 0 for a HandOver.
int64_t workspace_bytes(const AnyPlan& plan);
double expected_microseconds(const AnyPlan& plan);

// The plan is not a HandOver.
void launch(const Problem& problem, const Shape& shape, const AnyPlan& plan,
            const Context& context);

// A plan's own description, with the key of its first line and a line for the problem.
std::string describe(const Shape& shape, const std::string& plan);

// One "key: value" line for each decision.
std::string explain(const Shape& shape, const AnyPlan& plan, const Context& context);

}  // namespace lowrank
