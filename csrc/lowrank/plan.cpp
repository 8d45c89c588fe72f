#include "lowrank/plan.h"

#include <algorithm>

#include "lowrank/choice.h"
#include "lowrank/cost.h"
#include "lowrank/tiling.h"

namespace lowrank {
namespace {

Plan library(const char* reason) {
  Plan plan;
  plan.reason = reason;
  return plan;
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
  if (const std::optional<Packing> packing = pack_small_batch(shape, device)) {
    Plan plan;
    plan.family = Family::kSmallBatch;
    plan.packing = *packing;
    return plan;
  }
  if (!shape.indexed && shape.vectors > 256) return library("it is faster for this many vectors");
  const std::optional<Choice> choice = best_choice(shape, device);
  if (const auto plan = choice ? plan_of(shape, device, *choice) : std::nullopt) return *plan;
  if (shape.indexed) return generic_plan(shape);
  const bool strided = !shape.factor[kDown].contiguous || !shape.factor[kUp].contiguous;
  return library(strided ? "a factor is neither row- nor column-major"
                         : "the vectors do not fit in shared memory");
}

}  // namespace lowrank
