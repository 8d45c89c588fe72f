// Plans that the planner would seldom choose, but that must be as right as its own.
#pragma once

#include "draw.h"
#include "lowrank/dispatch/plan.h"
#include "lowrank/kernels/gemv/candidates.h"

namespace lowrank::testing {

inline GemmConfig random_gemm(Draw& draw) {
  const int split_log2 = draw.one_in(2) ? 0 : draw.between(1, 3);
  return {.tile_rows = 8 * draw.between(1, draw.one_in(2) ? 8 : 32),
          .tile_vectors = 8 << draw.between(0, 4),
          .split_k = 1 << split_log2,
          .cluster = 1 << (draw.one_in(2) ? split_log2 : draw.between(0, split_log2)),
          .warp_rows = 16 << draw.between(0, 1),
          .stages = draw.one_in(2) ? 0 : draw.between(2, 4)};
}

inline TmaConfig random_tma(Draw& draw) {
  return {.rows = 8 * draw.between(1, 16),
          .vectors = 8 * draw.between(1, 16),
          .split_k = 1 << draw.between(0, kMaxClusterLog2),
          .stages = draw.size(kMaxTmaStages)};
}

// A small problem's inbox takes the stages' place only where an SM has little shared memory.
inline Device sometimes_smaller(Draw& draw, Device device) {
  if (draw.one_in(2)) device.shared_per_sm = draw.between(8, 100) << 10;
  return device;
}

inline std::optional<gemv::Plan> random_gemv_plan(Draw& draw, const Shape& shape,
                                                  const Device& device) {
  if (shape.has_weight || shape.drops) return std::nullopt;
  if (shape.is_nonlinear && shape.factor_type == DType::kFloat64) return std::nullopt;
  // A small problem gets tall tiles only from a small device.
  Device fewer = device;
  if (draw.one_in(2)) fewer.sms = std::min(device.sms, 4);
  // Only a card without tensor cores is offered one indexed vector at a time in any layout.
  const bool as_turing = shape.indexed && draw.one_in(2);
  if (as_turing) fewer.arch = 75;
  std::vector<gemv::Candidates> all = gemv::candidates_for(shape, fewer);
  if (as_turing) std::erase_if(all, [](const auto& own) { return own.tile_vectors > 1; });
  if (all.empty()) return std::nullopt;
  const gemv::Candidates& one = draw.one_of(all);
  return gemv::plan_of(shape, device,
                       {one.tile_vectors,
                        one.cluster_fused,
                        {draw.one_of(one.tiles[kDown]), draw.one_of(one.tiles[kUp])}});
}

inline std::optional<layer::Plan> random_layer_plan(Draw& draw, const Shape& shape,
                                                    const Device& device) {
  layer::Config config{random_gemm(draw), random_gemm(draw), random_tma(draw),
                       512 * draw.between(0, 2)};
  config.down.stages = config.direct.stages = 0;
  config.staged.vectors = std::min(config.staged.vectors, layer::kTileVectors);
  if (!draw.one_in(4)) config.staged.stages = 0;
  return layer::plan_of(shape, sometimes_smaller(draw, device), config);
}

inline std::optional<many_rows::Plan> random_many_rows_plan(Draw& draw, const Shape& shape,
                                                            const Device& device) {
  const auto grouping = static_cast<Grouping>(shape.indexed ? draw.between(0, 2) : 0);
  many_rows::Config config{
      grouping, draw.one_in(2) ? 1024 : 4096, {random_gemm(draw), random_gemm(draw)}};
  if (shape.k <= kMaxSmallRank) config.gemm[kUp].tile_rows *= 4;
  return many_rows::plan_of(shape, device, config);
}

inline std::optional<thin::Plan> random_thin_plan(Draw& draw, const Shape& shape,
                                                  const Device& device) {
  return thin::plan_of(shape, device,
                       {.tile_vectors = 8 * draw.size(16),
                        .cluster = 1 << draw.between(0, kMaxClusterLog2),
                        .stages = draw.between(2, thin::kMaxStages)});
}

inline std::optional<few_rows::Plan> random_few_rows_plan(Draw& draw, const Shape& shape,
                                                          const Device& device) {
  return few_rows::plan_of(shape, device,
                           {.tile_vectors = 8 << draw.between(0, 1),
                            .cluster = 1 << draw.between(0, kMaxClusterLog2),
                            .cuts = draw.between(1, 3),
                            .loads_early = draw.one_in(2)});
}

inline std::optional<wide::Plan> random_wide_plan(Draw& draw, const Shape& shape,
                                                  const Device& device) {
  return wide::plan_of(shape, sometimes_smaller(draw, device),
                       {{random_tma(draw), random_tma(draw)}});
}

// Of any family that can compute the shape.
inline AnyPlan random_plan(Draw& draw, const Shape& shape, const Device& device) {
  AnyPlan found = HandOver{};
  const auto take = [&]<class Family>(Family, const auto& plan) {
    if (plan) found = PlanOf<Family>{*plan};
  };
  for (int attempt = 0; attempt < 400 && std::holds_alternative<HandOver>(found); ++attempt) {
    const int lot = draw.between(0, 59);
    const bool is_down_family = (lot >= 26 && lot < 45) || lot == 59;
    const bool is_nonlinear_family = lot < 6 || (lot >= 20 && lot < 26) || (lot >= 39 && lot < 59);
    if ((shape.is_down_only() && !is_down_family) || (shape.is_nonlinear && !is_nonlinear_family))
      continue;
    if (lot < 6) {
      take(gemv::Family{}, random_gemv_plan(draw, shape, device));
    } else if (lot < 20) {
      take(layer::Family{}, random_layer_plan(draw, shape, device));
    } else if (lot < 26) {
      take(few_rows::Family{}, random_few_rows_plan(draw, shape, device));
    } else if (lot < 32) {
      take(thin::Family{}, random_thin_plan(draw, shape, device));
    } else if (lot < 39) {
      take(many_rows::Family{}, random_many_rows_plan(draw, shape, device));
    } else if (lot < 59) {
      take(wide::Family{}, random_wide_plan(draw, shape, device));
    } else {
      take(generic::Family{}, generic::Family::plan(shape, device));
    }
  }
  return std::holds_alternative<HandOver>(found) ? make_plan(shape, device) : found;
}

}  // namespace lowrank::testing
