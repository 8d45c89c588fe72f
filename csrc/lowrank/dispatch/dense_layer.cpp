#include "lowrank/dispatch/dense_layer.h"

#include "lowrank/blocks/library_cost.h"

namespace lowrank {
namespace {

// In microseconds, unless they are shares or say otherwise.
struct Costs {
  // No launch of the adapter's overlaps cuBLAS. That adds this, and takes this share of its time.
  double second_launch;
  double second_call;
  double cublas_down;  // B X alone: its launch, and the share of the time to move its bytes.
  double cublas_down_bytes;
  double beside;  // What B X adds to a GEMM that runs beside it, and for each round of its loads.
  double round_beside;
  double round;              // How long a round of those loads takes.
  double pass_over_y;        // As a share of the time that its bytes take.
  double few_vectors_layer;  // The share of its time that counts, since such launches overlap in a
                             // model.
};

constexpr Tuning<Costs> kTunings[] = {{90,
                                       "H200",
                                       {.second_launch = 2,
                                        .second_call = 1.15,
                                        .cublas_down = 3.6,
                                        .cublas_down_bytes = 1.6,
                                        .beside = 2.5,
                                        .round_beside = 0.42,
                                        .round = 0.8,
                                        .pass_over_y = 1.5,
                                        .few_vectors_layer = 0.93}}};

double real(int64_t value) { return static_cast<double>(value); }

// Whichever of the two products runs second adds to the first one's result. The adapter's alone
// could overflow float16, so it goes first only if it must, or to save time in bfloat16.
Base place_of_cublas(const Shape& shape, const Device& device) {
  const bool is_large =
      real(shape.vectors) * real(shape.n) >= tuned_for(device, kLibraryTunings).large_result;
  const bool gains = is_large && shape.vector_type == DType::kBFloat16 && !shape.is_callers_y;
  return shape.has_add || gains ? Base::kCublasLast : Base::kCublasFirst;
}

DenseLayer by_two_calls(const Shape& whole, const Device& device) {
  const Costs& costs = tuned_for(device, kTunings);
  DenseLayer steps{.base = place_of_cublas(whole, device), .rest = without_weight(whole)};
  steps.rest.has_add |= steps.base == Base::kCublasFirst;
  steps.adapter = make_plan(steps.rest, device);
  const double library = is_half(whole.factor_type)
                             ? large_rank_library_microseconds(steps.rest, device)
                             : library_microseconds(steps.rest, device);
  // Here cuBLAS adds in place, which the families could not count on.
  const bool adds_in_place = steps.base == Base::kCublasFirst && !whole.is_callers_y &&
                             whole.factor_type == DType::kBFloat16 && steps.rest.is_one_product() &&
                             !whole.indexed;
  const bool is_aligned = whole.aligned_result && whole.x.aligned && whole.factor[kDown].aligned;
  if (adds_in_place && is_aligned &&
      costs.second_call * library < expected_microseconds(steps.adapter))
    steps.adapter = HandOver{"cuBLAS is faster for this many vectors"};
  const double adapter =
      is_handed_over(steps.adapter) ? library : expected_microseconds(steps.adapter);
  steps.microseconds =
      cublas_base_microseconds(whole, device) + costs.second_launch + costs.second_call * adapter;
  return steps;
}

std::optional<DenseLayer> by_gemm_after(const Shape& whole, const Device& device) {
  const Costs& costs = tuned_for(device, kTunings);
  DenseLayer steps{Base::kGemm, base_gemm::quickest_plan(whole, device), down_projection_of(whole)};
  if (!steps.gemm) return std::nullopt;
  steps.adapter = make_plan(steps.rest, device);
  const bool by_cublas = is_handed_over(steps.adapter);
  if (by_cublas && whole.slices > 0) return std::nullopt;
  steps.microseconds = steps.gemm->microseconds +
                       (by_cublas ? costs.cublas_down + costs.cublas_down_bytes *
                                                            floor_microseconds(steps.rest, device)
                                  : expected_microseconds(steps.adapter));
  return steps;
}

// The layer family's first launch computes B X while the GEMM runs.
std::optional<DenseLayer> by_gemm_beside(const Shape& whole, const Device& device) {
  const Costs& costs = tuned_for(device, kTunings);
  if (!whole.has_tidy_ranks || !base_gemm::quickest_plan(whole, device)) return std::nullopt;
  const Shape rest = down_projection_of(whole);
  const std::optional<layer::Plan> down =
      layer::plan_of_down(rest, device, layer::down_config(rest, device, true));
  const auto gemm =
      down ? base_gemm::quickest_plan(whole, device, down->down.shared_bytes) : std::nullopt;
  if (!down || !gemm) return std::nullopt;
  const auto [rounds, busy_share] = layer::work_of_down(rest, device, *down);
  const double waiting =
      slowest_of({gemm->base_microseconds, costs.round * rounds}) - gemm->base_microseconds;
  return DenseLayer{
      Base::kGemm, gemm, rest, PlanOf<layer::Family>{*down},
      gemm->microseconds + waiting + costs.beside + costs.round_beside * rounds * busy_share};
}

}  // namespace

DenseLayer quickest_dense_layer(const Shape& whole, const AnyPlan& in_kernel,
                                const Device& device) {
  DenseLayer best;
  if (const auto* own = std::get_if<PlanOf<layer::Family>>(&in_kernel)) {
    best = {Base::kInKernel, std::nullopt, whole, in_kernel};
    // It is direct for a small weight and few vectors, and on the cards that have no GEMM of ours.
    if (!own->plan.is_staged()) return best;
    best.microseconds =
        layer::kernel_microseconds(whole, device, own->plan) *
        (whole.vectors <= layer::kTileVectors / 2 ? tuned_for(device, kTunings).few_vectors_layer
                                                  : 1);
  }
  for (const std::optional<DenseLayer>& steps :
       {std::optional(by_two_calls(whole, device)), by_gemm_after(whole, device),
        by_gemm_beside(whole, device)}) {
    if (steps && (best.base == Base::kNone || steps->microseconds < best.microseconds))
      best = *steps;
  }
  return best;
}

std::optional<base_gemm::Plan> gemm_for_dx(const Shape& layer, const Device& device) {
  const std::optional<base_gemm::Plan> gemm = base_gemm::quickest_plan(layer, device);
  const double pass = tuned_for(device, kTunings).pass_over_y *
                      device.microseconds_to_move(4 * real(layer.vectors) * real(layer.n));
  return gemm && gemm->microseconds < cublas_base_microseconds(layer, device) + pass ? gemm
                                                                                     : std::nullopt;
}

}  // namespace lowrank
