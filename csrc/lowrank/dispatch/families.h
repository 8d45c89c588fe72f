// The kernel families. Of those that offer a plan for a problem, the one that expects the least
// time runs it.
#pragma once

#include <concepts>

#include "lowrank/kernels/gemv/family.h"
#include "lowrank/kernels/generic/family.h"
#include "lowrank/kernels/layer/family.h"
#include "lowrank/kernels/many_rows/family.h"
#include "lowrank/kernels/quantized_gemv/family.h"
#include "lowrank/kernels/small_batch/family.h"
#include "lowrank/kernels/thin/family.h"
#include "lowrank/kernels/thin/few_rows/family.h"
#include "lowrank/kernels/wide/family.h"

namespace lowrank {

template <class F>
concept KernelFamily =
    requires(Problem problem, Shape shape, Context context, typename F::Plan plan) {
      // Empty unless the family can compute the shape, and expects to beat cuBLAS.
      { F::plan(shape, context.device) } -> std::same_as<std::optional<typename F::Plan>>;
      { plan.workspace_bytes } -> std::convertible_to<int64_t>;
      // What it expects to take, cold. With 0, the families after it are not asked.
      { plan.microseconds } -> std::convertible_to<double>;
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
    quantized_gemv::Family,   //
    small_batch::Family,      //
    gemv::Family,             //
    few_rows::Family,         //
    thin::Family,             //
    wide::Family,             //
    many_rows::Family,        //
    generic::Family>;

// Those that also compute B X alone, for a shape without rows of A.
using DownFamilies = FamilyList<thin::Family, wide::Family, many_rows::Family, generic::Family>;
// Those that can apply a nonlinearity to B X.
using NonlinearFamilies = FamilyList<gemv::Family, few_rows::Family, wide::Family>;

}  // namespace lowrank
