#include "lowrank/dispatch/route.h"

#include <tuple>

#include "lowrank/blocks/library_cost.h"
#include "lowrank/dispatch/dense_layer.h"

namespace lowrank {
namespace {

// For a product that no family takes.
Adapter library_for(const Shape& shape) {
  const bool is_empty = std::min({shape.k, shape.m, shape.vectors, shape.batch}) == 0 ||
                        (shape.n == 0 && !shape.saves);
  const bool is_huge =
      std::max({shape.n, shape.k, shape.m, shape.vectors, shape.batch}) > kMaxExtent;
  if (shape.slices > 0 && !is_empty) return Adapter::kSlices;
  if (is_empty || is_huge || shape.indexed || shape.factor_type != shape.vector_type)
    return Adapter::kAten;
  if (shape.is_nonlinear &&
      (shape.vector_type == DType::kFloat64 || shape.is_irregular || shape.batch > 1)) {
    return Adapter::kAten;
  }
  if (shape.vector_type != DType::kFloat16) return Adapter::kCublas;
  // The guard's kernels add no diagonal, and walk a batch only of their own arrays.
  const bool has_guard = !shape.has_diagonal && !shape.is_irregular &&
                         (shape.batch > 1 ? !shape.is_callers_y : shape.vectors > 1);
  return has_guard ? Adapter::kGuardedCublas : Adapter::kAten;
}

// cuBLAS is 3 to 5 times slower for half-precision rows that are not whole chunks. It is so
// anyway if neither those of x nor those of y are.
bool wants_padding(const Shape& shape, const Device& device) {
  const bool is_slow_anyway = !shape.x.aligned && !has_aligned_lines_of_y(shape);
  return !is_slow_anyway && is_half(shape.factor_type) && shape.k % kRankMultiple != 0 &&
         !shape.has_middle && !shape.is_nonlinear && !shape.has_batched_factors &&
         !shape.is_down_only() && !shape.factor[kUp].column_major && padding_pays(shape, device);
}

// With many ranks and many vectors the arithmetic counts, and one launch that rounds float32
// factors saves most of it. It rounds every pair, so a large stack needs more vectors to repay it.
// The thresholds were measured on an H100.
bool rounding_pays(const Shape& shape, const Device& device) {
  const bool is_thin = shape.indexed && shape.k <= kMaxSmallRank;
  const bool has_much_arithmetic =
      shape.k > kMaxSmallRank / 2 &&
      (is_thin ? shape.vectors >= 2048 : shape.vectors > many_rows::kMaxLargeRankVectors);
  return shape.factor_type == DType::kFloat32 && shape.vector_type == DType::kBFloat16 &&
         shape.suits_gemm(device) && why_no_plan(shape) == nullptr && has_much_arithmetic &&
         (shape.indexed ? shape.pairs * shape.k <= 2 * shape.vectors : !shape.has_batched_factors);
}

// In a stack of experts' adapters, the expert may be the fastest index of a factor. Each element
// then costs a sector, so a copy is quicker once a third of the stack is in use. The backward pass
// has transposed stacks, whose copies are small beside many vectors.
bool gathering_pays(const Shape& shape, const Device& device) {
  const bool has_many_vectors = shape.vectors >= 4 * shape.pairs * shape.k;
  const bool is_slow = std::ranges::any_of(shape.factor, [&](const Layout& factor) {
    return !factor.contiguous ||
           (factor.column_major && has_many_vectors && shape.k > kMaxSmallRank / 2);
  });
  return is_slow && shape.indexed && !shape.is_list && 3 * shape.groups() >= shape.pairs &&
         (shape.factor_type == shape.vector_type || shape.vector_type == DType::kBFloat16) &&
         shape.suits_gemm(device) && why_no_plan(shape) == nullptr;
}

// dx is a layer too: of dy, with the transposes of the weight and of B, and with u for its B x.
Shape layer_of_dx(const BackwardShape& shape) {
  return {.n = shape.m,
          .k = shape.k,
          .m = shape.n,
          .vectors = shape.vectors,
          .x = shape.dy,
          .weight = shape.transposed_weight,
          .factor_type = shape.factor_type,
          .vector_type = shape.vector_type,
          .indexed = shape.indexed,
          .has_weight = true,
          .aligned_result = shape.m % kRankMultiple == 0};
}

}  // namespace

// The families are asked for the whole call. Each time that none takes it, a step takes a part
// away, and they are asked for the rest.
Route make_route(const Shape& shape, const Device& device) {
  const auto plans = std::make_shared<Plans>(Plans{.whole = shape, .rest = shape});
  auto& [whole, reason, gemm, base_layer, rest, adapter] = *plans;
  Route route{.plans = plans};
  if (!device.has_kernels()) {
    adapter = HandOver{"the kernels need compute capability 7.5 or later"};
    return route;
  }
  if (!whole.sums_slices && (rounding_pays(whole, device) || gathering_pays(whole, device))) {
    route.adapter = Adapter::kRounded;
    return route;
  }
  adapter = make_plan(whole, device);
  reason = is_handed_over(adapter) ? std::get<HandOver>(adapter).reason : "two calls are quicker";

  if (whole.has_weight && !whole.is_quantized() && !whole.sums_slices) {
    const DenseLayer steps = quickest_dense_layer(whole, adapter, device);
    std::tie(route.base, gemm, rest, adapter) =
        std::tie(steps.base, steps.gemm, steps.rest, steps.adapter);
    route.base_workspace_bytes = gemm ? gemm->workspace_bytes : 0;
  } else if (whole.has_weight && !is_handed_over(adapter)) {
    route.base = Base::kInKernel;
  } else if (whole.sums_slices) {
    route.adapter = Adapter::kJoined;
    return route;
  } else if (whole.is_quantized()) {
    base_layer = make_plan(base_layer_of(whole), device);
    route.base = is_handed_over(base_layer) ? Base::kDequantized : Base::kKernelFirst;
    if (route.base == Base::kDequantized) return route;
    route.base_workspace_bytes = workspace_bytes(base_layer);
    rest = without_weight(whole);
    rest.has_add = true;
    rest.has_bias = false;
    adapter = make_plan(rest, device);
  }

  if (rest.drops && is_handed_over(adapter)) {
    route.masks_x = true;
    rest = with_new_x(rest);
    rest.drops = false;
    adapter = make_plan(rest, device);
  }

  route.adapter = is_handed_over(adapter) ? library_for(rest) : Adapter::kKernel;
  const bool by_cublas =
      route.adapter == Adapter::kCublas || route.adapter == Adapter::kGuardedCublas;
  route.pads_rank = by_cublas && wants_padding(rest, device);
  route.adapter_workspace_bytes = workspace_bytes(adapter);
  return route;
}

BackwardRoute make_route(const BackwardShape& given, const Device& device) {
  // A gradient may well be expanded or transposed.
  BackwardRoute route{.copies_dy = !given.dy.has_aligned_rows(),
                      .copies_x = !given.x.has_aligned_rows()};
  BackwardShape shape = given;
  if (route.copies_dy) shape.dy = {.line_stride = shape.n};
  if (route.copies_x) shape.x = {.line_stride = shape.m};
  const std::optional<backward::Plan> passes = backward::plan(shape, device);
  if (!passes || !backward::beats_cublas(shape, device)) return {};

  BackwardPlans plans{.passes = *passes,
                      .gemm_offset = round_up<int64_t>(passes->workspace_bytes, kCacheLineBytes)};
  if (shape.wants_dx && shape.has_weight) {
    // It reads the u that the pass over x is given, and knows no mask.
    if (shape.wants_gradient[kDown] && !shape.drops)
      plans.gemm = gemm_for_dx(layer_of_dx(shape), device);
    route.base = plans.gemm ? Base::kGemm : Base::kCublasLast;
  }
  route.by_kernels = true;
  route.workspace_bytes = plans.gemm_offset + (plans.gemm ? plans.gemm->workspace_bytes : 0);
  route.plans = std::make_shared<BackwardPlans>(plans);
  return route;
}

}  // namespace lowrank
