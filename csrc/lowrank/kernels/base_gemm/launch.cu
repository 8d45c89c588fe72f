#include <cudaTypedefs.h>

#include "lowrank/kernels/base_gemm/pack.cuh"
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "lowrank/kernels/base_gemm/mainloop.cuh"
#endif

namespace lowrank::base_gemm {
namespace {

template <class T, bool kColumnMajor>
__global__ __launch_bounds__(kThreads, 1) void gemm_kernel(const __grid_constant__ Params params) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  run_gemm<T, kColumnMajor>(params);
#else
  __trap();
#endif
}

// The one table of kernels: by x's type, and by W's layout.
const Kernel& kernel_for(DType type, bool column_major) {
  static const Kernel table[2][2] = {{{ptx::handle_of<gemm_kernel<BFloat16, false>>()},
                                      {ptx::handle_of<gemm_kernel<BFloat16, true>>()}},
                                     {{ptx::handle_of<gemm_kernel<Float16, false>>()},
                                      {ptx::handle_of<gemm_kernel<Float16, true>>()}}};
  return table[type == DType::kFloat16][column_major];
}

// For copies of box_rows x kStepCols half-precision elements. The driver is not linked, so that the
// library loads without one.
CUtensorMap tensor_map(void* data, int64_t rows, int64_t cols, int64_t row_stride, int box_rows) {
  static const auto encode = [] {
    void* function = nullptr;
    check_cuda(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                                cudaEnableDefault));
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(cols), static_cast<cuuint64_t>(rows)};
  const auto row_bytes = static_cast<cuuint64_t>(row_stride * 2);
  const cuuint32_t box[] = {kStepCols, static_cast<cuuint32_t>(box_rows)};
  const cuuint32_t steps[] = {1, 1};
  CUtensorMap map;
  const CUresult result =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, data, sizes, &row_bytes, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) throw CudaError(cudaErrorInvalidValue);
  return map;
}

}  // namespace

void launch(const Problem& problem, const Plan& plan, const Context& context) {
  static const Kernel pack{ptx::handle_of<pack_kernel>()};
  const int cols = plan.packed_cols;
  const int row_chunks = cols / kRankMultiple;
  const dim3 pack_grid(ceil_div<int64_t>(plan.workspace_bytes / kChunkBytes, kPackThreads));
  // It comes first, since it also gives a new thread the context that tensor_map() needs.
  launch_kernel(pack, {.grid = pack_grid, .block = dim3(kPackThreads), .dependent = true}, context,
                {&problem, &row_chunks, &context.workspace});

  const Matrix& w = problem.weight;
  const bool column_major = w.col_stride != 1;
  auto* packed = static_cast<BFloat16*>(context.workspace);
  const Params params{
      .x = tensor_map(problem.x.data, problem.rows, problem.m, problem.x.row_stride, kBlockRows),
      .weight = column_major ? tensor_map(w.data, problem.m, problem.n, w.col_stride, kStepCols)
                             : tensor_map(w.data, problem.n, problem.m, w.row_stride, kBlockRows),
      .packed_t = tensor_map(packed, problem.rows, cols, cols, kBlockRows),
      .packed_a = tensor_map(packed + problem.rows * cols, problem.n, cols, cols, kBlockRows),
      .y = tensor_map(problem.y, problem.rows, problem.n, problem.n, kWarpRows),
      .row_tiles = ceil_div<int>(problem.rows, kTileSize),
      .col_tiles = ceil_div<int>(problem.n, kTileSize),
      .steps = ceil_div<int>(problem.m, kStepCols),
      .packed_steps = cols / kStepCols};
  launch_kernel(kernel_for(problem.x.type, column_major),
                {.grid = dim3(2 * plan.clusters),
                 .block = dim3(kThreads),
                 .shared_bytes = kSharedBytes,
                 .cluster = 2,
                 .dependent = true},
                context, {&params});
}

}  // namespace lowrank::base_gemm
