// Launches and describes the steps of a route. Nothing here decides anything.
#include "lowrank/dispatch/route.h"

namespace lowrank {

void launch_adapter(const Problem& problem, const Route& route, const Context& context) {
  launch(problem, route.plans->rest, route.plans->adapter, context);
}

void launch_base_gemm(const Problem& problem, const Route& route, const Context& context) {
  const std::optional<base_gemm::Plan>& gemm = route.plans->gemm;
  if (!gemm) throw std::logic_error("lowrank: this route has no base GEMM");
  base_gemm::launch(problem, *gemm, route.adapter == Adapter::kKernel && !route.masks_x, context);
}

void launch_base_layer(const Problem& problem, const Route& route, const Context& context) {
  const Matrix no_factor{.type = problem.factor[kDown].type};
  const Problem base{.n = problem.n,
                     .m = problem.m,
                     .vectors = problem.vectors,
                     .factor = {no_factor, no_factor},
                     .x = problem.x,
                     .y = problem.y,
                     .bias = problem.bias,
                     .add = problem.add,
                     .weight = problem.weight,
                     .quantization = problem.quantization};
  launch(base, base_layer_of(route.plans->whole), route.plans->base_layer, context);
}

void launch_backward(const BackwardProblem& problem, const BackwardRoute& route,
                     const Context& context) {
  const auto& [passes, gemm, gemm_offset] = *route.plans;
  if (!gemm) return backward::launch(problem, passes, context);
  BackwardProblem without_dx = problem;
  without_dx.dx = nullptr;
  backward::launch(without_dx, passes, context);
  Context own = context;
  own.workspace = static_cast<char*>(context.workspace) + gemm_offset;
  base_gemm::launch({.n = problem.m,
                     .k = problem.k,
                     .m = problem.n,
                     .vectors = problem.vectors,
                     .factor = {Matrix{}, transposed(problem.factor[kDown])},
                     .x = problem.dy,
                     .y = {problem.dx, 1, problem.m, {}, problem.dy.type},
                     .scale = problem.scale,
                     .scales = problem.scales,
                     .weight = transposed(problem.weight),
                     .saved = backward::u_in(problem, context)},
                    *gemm, true, own);
}

std::string describe(const Route& route, const Context& context) {
  constexpr std::array kAdapters{"our kernel",
                                 "cuBLAS",
                                 "cuBLAS with float16's guard",
                                 "with rounded factors",
                                 "with joined factors",
                                 "slice by slice",
                                 "ATen"};
  const Plans& plans = *route.plans;
  std::string text = explain(plans.rest, plans.adapter, context);
  if (route.is_one_step()) return text;

  std::string steps = "\nsteps: ";
  if (route.base == Base::kCublasFirst) steps += "the base layer by cuBLAS, then ";
  if (route.base == Base::kKernelFirst) steps += "the base layer by our kernel, then ";
  if (route.masks_x) steps += "a masked copy of x, then ";
  if (route.pads_rank) steps += "padded copies of the factors, then ";
  steps += std::string(plans.rest.is_down_only() ? "B v: " : "the product: ") +
           kAdapters.at(static_cast<size_t>(route.adapter));
  if (route.base == Base::kCublasLast) steps += ", then the base layer by cuBLAS";
  if (route.base == Base::kGemm) steps += ", then the base layer with the up projection";
  if (plans.rest == plans.whole) return text + steps;
  const std::string base = plans.gemm ? describe(plans.whole, base_gemm::describe(*plans.gemm))
                           : route.base == Base::kKernelFirst
                               ? explain(base_layer_of(plans.whole), plans.base_layer, context)
                               : explain(plans.whole, HandOver{plans.reason}, context);
  return base + steps + "\nadapter " + text;
}

}  // namespace lowrank
