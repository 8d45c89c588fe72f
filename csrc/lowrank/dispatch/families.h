// The kernel families, in the order in which they are asked to plan a problem.
#pragma once

#include <concepts>

#include "lowrank/kernels/gemv/family.h"
#include "lowrank/kernels/generic/family.h"
#include "lowrank/kernels/layer/family.h"
#include "lowrank/kernels/many_rows/family.h"
#include "lowrank/kernels/small_batch/family.h"

namespace lowrank {

template <class F>
concept KernelFamily =
    requires(Problem problem, Shape shape, Context context, typename F::Plan plan) {
      // Empty unless the family can compute the shape, and expects to be the fastest way.
      { F::plan(shape, context.device) } -> std::same_as<std::optional<typename F::Plan>>;
      { plan.workspace_bytes } -> std::convertible_to<int64_t>;
      F::launch(problem, shape, plan, context);
      // The kernel's name, and then a "key: value" line for each decision.
      { F::describe(shape, plan, context) } -> std::same_as<std::string>;
      // One for each row of its table of instances.
      { F::kernels() } -> std::same_as<std::span<const Kernel>>;
    };

template <KernelFamily... F>
struct FamilyList {};

using Families = FamilyList<  //
    layer::Family,            //
    small_batch::Family,      //
    gemv::Family,             //
    many_rows::Family,        //
    generic::Family>;

}  // namespace lowrank
