#include "lowrank/kernels/base_gemm/kernel.cuh"
#include "lowrank/kernels/base_gemm/pack.cuh"
#include "lowrank/runtime/tensor_map.h"

namespace lowrank::base_gemm {
namespace {

template <size_t kRow>
struct Instantiate {
  static const void* handle() { return ptx::handle_of<gemm_kernel<kRow>>(); }
};

// Returns the problem with its packed T and A.
Problem pack_operands(Problem problem, const Plan& plan, const Context& context) {
  static const Kernel kernels[] = {{ptx::handle_of<pack_kernel<BFloat16>>()},
                                   {ptx::handle_of<pack_kernel<float>>()}};
  const DType type = packed_type(problem.factor[kUp].type);
  const PackParams params{transposed(problem.saved),
                          problem.factor[kUp],
                          problem.vectors,
                          problem.vectors + problem.n,
                          static_cast<int>(problem.k),
                          static_cast<int>(plan.packed_rank / kRankMultiple),
                          context.workspace};
  const int64_t threads = round_up<int64_t>(params.rows, kPackRows) * params.row_fragments;
  launch_kernel(kernels[type == DType::kFloat32],
                {.grid = dim3(ceil_div<int64_t>(threads, kPackThreads)),
                 .block = dim3(kPackThreads),
                 .dependent = true,
                 .shared_percent = 100},
                context, {&params});
  char* const a =
      static_cast<char*>(context.workspace) + problem.vectors * plan.packed_rank * size_of(type);
  problem.k = plan.packed_rank;
  problem.saved = {context.workspace, 1, problem.k, {}, type};
  problem.factor[kUp] = {a, problem.k, 1, {}, type};
  return problem;
}

// The rows of a box of the vectors, and of W or A: half of the block's, for the one that is shared.
int vector_box_rows(const Tiling& tiling) { return tiling.block_rows / (tiling.shares_x ? 2 : 1); }
int matrix_box_rows(const Plan& plan) {
  return kInstances[plan.instance].cols / (plan.tiling.shares_x ? 1 : 2);
}

// Each slice has a map for its part of T, so that the ranks before its first are zeros.
void describe_adapters(const Problem& problem, const Plan& plan, Params& params) {
  const FactorTable& table = factor_table(problem);
  const Matrix& t = problem.saved;
  const DType type = problem.factor[kUp].type;
  params.slices = table.slices;
  params.is_list = !problem.list.empty();
  params.has_float32_factors = type == DType::kFloat32;
  params.index = table.index;
  const std::span<const Pair> pairs =
      params.is_list ? problem.list : std::span(table.pairs).first(table.slices);
  params.map_count = table.slices + static_cast<int>(pairs.size());
  // A slice or a pair of rank 0 has no steps, and any map will do for it.
  std::fill_n(params.maps.begin(), params.map_count, params.x);
  for (int slice = 0; slice < table.slices; ++slice) {
    const FactorTable::Span& span = table.span[slice];
    if (span.padded_rank == 0) continue;
    char* const first = static_cast<char*>(t.data) + int64_t{span.first_rank} * size_of(t.type);
    params.maps[slice] =
        stack_map({{first, problem.vectors, span.padded_rank, t.col_stride}, size_of(t.type)},
                  vector_box_rows(plan.tiling));
  }
  for (size_t i = 0; i < pairs.size(); ++i) {
    const FactorTable::Span& span = table.span[params.is_list ? 0 : i];
    const auto& [factor, scale, rank] = pairs[i];
    params.factors[i] = {static_cast<int>(rank), static_cast<float>(scale), span.first_row,
                         span.rows};
    if (rank == 0 || span.rows == 0) continue;
    params.maps[table.slices + i] =
        stack_map({{const_cast<void*>(factor[kUp].data), span.rows, rank, factor[kUp].row_stride},
                   size_of(type),
                   params.is_list ? 1 : std::max<int64_t>(1, problem.index.pairs),
                   span.pair_stride[kUp]},
                  matrix_box_rows(plan));
  }
}

}  // namespace

std::span<const Kernel> kernels() { return kernel_table<Instantiate, kInstances.size()>(); }

void launch(const Problem& problem, const Plan& plan, bool starts_early, const Context& context) {
  const Instance& instance = kInstances[plan.instance];
  const auto rows_of = [&](const Matrix& vectors, int64_t length) {
    return MappedStack{{vectors.data, problem.vectors, length, vectors.col_stride}};
  };
  const Matrix& w = problem.weight;
  Params params{.x = stack_map(rows_of(problem.x, problem.m), vector_box_rows(plan.tiling)),
                .weight = instance.column_major
                              ? stack_map({{w.data, problem.m, problem.n, w.col_stride}}, kStepCols)
                              : stack_map({{w.data, problem.n, problem.m, w.row_stride}},
                                          matrix_box_rows(plan)),
                .y = stack_map(rows_of(problem.y, problem.n), kBand, 2 * box_cols(instance.cols)),
                .tiling = plan.tiling,
                .starts_early = starts_early || plan.packed_rank > 0,
                .ranks = problem.ranks,
                .epilogue = epilogue_params(problem)};
  describe_adapters(plan.packed_rank > 0 ? pack_operands(problem, plan, context) : problem, plan,
                    params);
  launch_kernel(kernels()[plan.instance],
                {.grid = dim3(2 * plan.clusters),
                 .block = dim3(kThreads),
                 .shared_bytes = plan.shared_bytes,
                 .cluster = 2,
                 .dependent = true,
                 .shared_percent = 100},
                context, {&params});
}

}  // namespace lowrank::base_gemm
