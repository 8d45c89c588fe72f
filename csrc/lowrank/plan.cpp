#include "lowrank/plan.h"

#include <algorithm>

#include "lowrank/choice.h"
#include "lowrank/cost.h"
#include "lowrank/packing.h"

namespace lowrank {
namespace {

Plan library(const char* reason) {
  Plan plan;
  plan.reason = reason;
  return plan;
}

constexpr const char* kCublasWins = "cuBLAS is faster for this many vectors";

bool is_worthwhile(const Shape& shape, const Device& device, const Plan& plan) {
  if (shape.indexed || (shape.vectors == 1 && shape.batch == 1)) return true;
  // Without tensor cores, cuBLAS is far from the floor on thin products.
  const bool thin =
      shape.vectors <= kFewVectors || (shape.vectors <= kTensorVectors && shape.k <= 64);
  if (shape.factor_type == DType::kFloat32 && shape.batch == 1 && thin) return true;
  // A few vectors of a short product are limited by the host, where one launch saves 20 us.
  const double ours = kernel_microseconds(shape, device, plan);
  const bool host_bound =
      shape.vectors <= kTensorVectors && shape.factor_type != DType::kFloat64 && ours < 20;
  // For many vectors the model's cheapest plan takes about a tenth longer than it expects.
  const double margin = shape.vectors > kTensorVectors ? 1.1 : 1;
  return ours * margin <= library_microseconds(shape) + (host_bound ? 2 : 0);
}

}  // namespace

Plan make_plan(const Shape& shape, const Device& device) {
  if (std::max({shape.n, shape.k, shape.m, shape.vectors, shape.batch}) > kMaxExtent) {
    return library("a size is beyond 2^30");
  }
  if (std::min({shape.n, shape.vectors, shape.batch}) == 0 ||
      (!shape.indexed && std::min(shape.k, shape.m) == 0)) {
    return library("a size is 0");
  }
  if (const std::optional<Plan> plan = small_batch_plan(shape, device)) return *plan;
  if (!shape.indexed && shape.vectors > kMostVectors) return library(kCublasWins);
  const std::optional<Choice> choice = best_choice(shape, device);
  if (const auto plan = choice ? plan_of(shape, device, *choice) : std::nullopt) {
    return is_worthwhile(shape, device, *plan) ? *plan : library(kCublasWins);
  }
  if (shape.indexed) return generic_plan(shape);
  const bool strided = !shape.factor[kDown].contiguous || !shape.factor[kUp].contiguous;
  return library(strided ? "a factor is neither row- nor column-major"
                         : "the vectors do not fit in shared memory");
}

}  // namespace lowrank
