#include "lowrank/dispatch/plan.h"

#include <algorithm>
#include <sstream>

#include "lowrank/blocks/library_cost.h"

namespace lowrank {
namespace {

template <class... Function>
struct Overloads : Function... {
  using Function::operator()...;
};

const char* why_no_kernel(const Shape& shape) {
  if (shape.has_weight) {
    return "the layer kernel is for a few half-precision rows without dropout, an aligned "
           "row-major weight and ranks up to 256 that it can hide";
  }
  if (shape.drops) return "the kernels draw a dropout only for contiguous half-precision rows";
  if (shape.slices > 0) return "one launch for all slices needs half-precision rows";
  if (!shape.factor[kDown].contiguous || !shape.factor[kUp].contiguous) {
    return "a factor is neither row- nor column-major";
  }
  return "cuBLAS is faster for this many vectors";
}

template <class... Family>
AnyPlan quickest_of(const Shape& shape, const Device& device, FamilyList<Family...> /*families*/) {
  AnyPlan result = HandOver{why_no_kernel(shape)};
  std::optional<double> least;
  const auto ask = [&]<class F>(F) {
    const auto plan = F::plan(shape, device);
    if (plan && (!least || plan->microseconds < *least)) {
      result = PlanOf<F>{*plan};
      least = plan->microseconds;
    }
    return least == 0;
  };
  (void)(ask(Family{}) || ...);
  const bool loses = least && is_quicker_by_cublas(shape, device, *least);
  return loses ? HandOver{why_no_kernel(shape)} : result;
}

}  // namespace

const char* why_no_plan(const Shape& shape) {
  if (std::max({shape.n, shape.k, shape.m, shape.vectors, shape.batch, shape.pairs}) > kMaxExtent)
    return "a size is beyond 2^27";
  const bool only_product = shape.is_one_product() && !shape.indexed;
  if (std::min(shape.vectors, shape.batch) == 0 || (shape.n == 0 && !shape.saves) ||
      (only_product && std::min(shape.k, shape.m) == 0)) {
    return "a size is 0";
  }
  return shape.is_irregular ? "the batch dimensions do not merge into two" : nullptr;
}

AnyPlan make_plan(const Shape& shape, const Device& device) {
  if (const char* reason = why_no_plan(shape)) return HandOver{reason};
  if (shape.slices > kMaxSlices) return HandOver{"there are too many slices for one launch"};
  if (shape.sums_slices && !shape.has_weight) return HandOver{"only a layer kernel sums slices"};
  return shape.is_down_only() ? quickest_of(shape, device, DownFamilies{})
         : shape.is_nonlinear ? quickest_of(shape, device, NonlinearFamilies{})
                              : quickest_of(shape, device, Families{});
}

int64_t workspace_bytes(const AnyPlan& plan) {
  return std::visit(
      Overloads{[](HandOver) { return int64_t{0}; },
                []<class F>(const PlanOf<F>& own) { return own.plan.workspace_bytes; }},
      plan);
}

double expected_microseconds(const AnyPlan& plan) {
  return std::visit(Overloads{[](HandOver) { return 0.0; },
                              []<class F>(const PlanOf<F>& own) { return own.plan.microseconds; }},
                    plan);
}

void launch(const Problem& problem, const Shape& shape, const AnyPlan& plan,
            const Context& context) {
  std::visit(
      Overloads{
          [](HandOver) { throw std::logic_error("lowrank: a hand-over has no launch"); },
          [&]<class F>(const PlanOf<F>& own) { F::launch(problem, shape, own.plan, context); }},
      plan);
}

std::string describe(const Shape& shape, const std::string& plan) {
  std::ostringstream problem;
  problem << "\nproblem: n=" << shape.n << " k=" << shape.k << " m=" << shape.m
          << " vectors=" << shape.vectors << " batch=" << shape.batch;
  if (shape.indexed) problem << " pairs=" << shape.pairs;
  if (shape.slices > 0) problem << " slices=" << shape.slices;
  return "kernel: " + std::string(plan).insert(plan.find('\n'), problem.str());
}

std::string explain(const Shape& shape, const AnyPlan& plan, const Context& context) {
  const Overloads text{[](HandOver none) { return std::string("aten\nreason: ") + none.reason; },
                       [&]<class F>(const PlanOf<F>& own) {
                         return F::describe(shape, own.plan, context) +
                                "\nworkspace: " + std::to_string(own.plan.workspace_bytes) +
                                " bytes";
                       }};
  return describe(shape, std::visit(text, plan));
}

}  // namespace lowrank
