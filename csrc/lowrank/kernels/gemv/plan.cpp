// Whether this family offers its best plan. The margins were measured on an H100.
#include "lowrank/blocks/library_cost.h"
#include "lowrank/kernels/gemv/candidates.h"
#include "lowrank/kernels/gemv/cost.h"
#include "lowrank/kernels/gemv/family.h"

namespace lowrank::gemv {
namespace {

bool beats_cublas(const Shape& shape, const Device& device, double ours) {
  if (shape.indexed || shape.slices > 0 || (shape.vectors == 1 && shape.batch == 1)) return true;
  // Without tensor cores, cuBLAS is far from the floor on small-rank products.
  const bool is_small =
      shape.vectors <= kFewVectors || (shape.vectors <= kTensorVectors && shape.k <= 64);
  if (shape.factor_type == DType::kFloat32 && shape.batch == 1 && is_small) return true;
  // A few vectors of a short product are limited by the host, where one launch saves 20 us.
  const bool host_bound = shape.batch == 1 && shape.vectors <= kTensorVectors &&
                          shape.factor_type != DType::kFloat64 && ours < 20;
  // At a large rank cuBLAS's time is well known, and this model's is a quarter too short.
  if (shape.vectors > kTensorVectors && shape.suits_gemm(device) &&
      shape.factor_type == shape.vector_type && shape.x.aligned && shape.factor[kDown].aligned &&
      shape.k > kMaxSmallRank) {
    const double step = shape.is_nonlinear ? 2 : 0;
    return 1.25 * ours <= large_rank_library_microseconds(shape, device) +
                              library_add_microseconds(shape, device) + step;
  }
  // For many vectors the model's cheapest plan takes about a tenth longer than it expects. For a
  // few in half precision it is cuBLAS that does.
  const double margin = shape.vectors > kTensorVectors                   ? 1.1
                        : is_half(shape.factor_type) && shape.batch == 1 ? 0.9
                                                                         : 1;
  return ours * margin <= library_microseconds(shape, device) +
                              (host_bound ? tuned_for(device, kLibraryTunings).host : 0);
}

// The model ranks this family's tiles. Beside other families it expects too little where a block
// takes its pair's vectors in several turns, or many vectors are moved element by element.
double optimism(const Shape& shape, const Plan& plan) {
  if (plan.grouped) {
    const int64_t group = ceil_div(shape.vectors, std::max<int64_t>(1, shape.groups()));
    const int64_t turns =
        plan.groups.grouping == Grouping::kSearch ? ceil_div<int64_t>(group, plan.tile_vectors) : 1;
    return 0.55 + 0.5 * static_cast<double>(turns);
  }
  const bool is_unaligned = plan.is_unaligned();
  if (shape.vectors > kTensorVectors)
    return (is_unaligned ? 1.35 : 1.1) * (shape.has_add ? 1.15 : 1);
  // With aligned rows it is left a small edge, since one launch costs the host less than two.
  const bool has_large_rank =
      shape.k > kMaxSmallRank && is_half(shape.factor_type) && shape.vectors > 1;
  return has_large_rank && is_unaligned ? 1.3 : 1;
}

constexpr int kMaxNonlinearVectors = 64;

double nonlinearity_microseconds(const Shape& shape, const Plan& plan) {
  const double per_element = shape.has_norm ? 4e-4 : 2e-4;  // Measured on an H200.
  return shape.is_nonlinear ? per_element * plan.tile_vectors * plan.tiling[kUp].split_cols : 0;
}

}  // namespace

std::optional<Plan> Family::plan(const Shape& shape, const Device& device) {
  // For rows, a search past this would only find that streaming is quicker.
  const bool streams =
      suits_streaming(shape, device) &&
      (shape.indexed || shape.slices > 0 || shape.factor_type != shape.vector_type ||
       (shape.x.has_rows() && shape.factor[kDown].has_rows() && shape.factor[kUp].has_rows()));
  const int64_t most = is_last_resort(shape, device) ? kMaxGridYZ
                       : streams                     ? kSearchWindow
                                                     : kMaxVectors;
  if (shape.has_weight || shape.drops || shape.vectors > most) return std::nullopt;
  if (shape.is_nonlinear && (shape.vectors > kMaxNonlinearVectors || shape.batch > 1 ||
                             shape.factor_type == DType::kFloat64)) {
    return std::nullopt;
  }
  const std::optional<Config> config = best_config(shape, device);
  std::optional<Plan> plan = config ? plan_of(shape, device, *config) : std::nullopt;
  if (!plan) return std::nullopt;
  const double ours =
      kernel_microseconds(shape, device, *plan) + nonlinearity_microseconds(shape, *plan);
  plan->microseconds = ours * optimism(shape, *plan);
  return streams || beats_cublas(shape, device, ours) ? plan : std::nullopt;
}

}  // namespace lowrank::gemv
