#include "lowrank/runtime/tensor_map.h"

#include <cudaTypedefs.h>

#include <array>

#include "lowrank/core/math.h"
#include "lowrank/runtime/launch.h"

namespace lowrank {
namespace {

// The driver is not linked, so that the library loads without one.
PFN_cuTensorMapEncodeTiled_v12000 find_encoder() {
  void* function = nullptr;
  check_cuda(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                              cudaEnableDefault));
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

CUtensorMap make_map(const MappedStack& stack, int dimensions, int box_rows, int box_cols,
                     CUtensorMapSwizzle swizzle) {
  static const auto encoder = find_encoder();
  const MappedMatrix& matrix = stack.matrix;
  const std::array sizes{static_cast<cuuint64_t>(matrix.cols), static_cast<cuuint64_t>(matrix.rows),
                         static_cast<cuuint64_t>(stack.matrices)};
  // The stride of a single row or matrix may be anything, but the driver checks it.
  const int64_t stride = matrix.rows > 1 ? matrix.row_stride : round_up<int64_t>(matrix.cols, 8);
  const std::array strides{
      static_cast<cuuint64_t>(stride * stack.element_bytes),
      static_cast<cuuint64_t>((stack.matrices > 1 ? stack.matrix_stride : matrix.rows * stride) *
                              stack.element_bytes)};
  const std::array<cuuint32_t, 3> box{static_cast<cuuint32_t>(box_cols),
                                      static_cast<cuuint32_t>(box_rows), 1};
  const std::array<cuuint32_t, 3> steps{1, 1, 1};
  const CUtensorMapDataType type =
      stack.element_bytes == 4 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
  CUtensorMap map;
  const auto encode = [&] {
    return encoder(&map, type, dimensions, matrix.data, sizes.data(), strides.data(), box.data(),
                   steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                   CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult result = encode();
  if (result == CUDA_ERROR_INVALID_CONTEXT) {  // A new thread has none until it sets its device.
    int ordinal = 0;
    check_cuda(cudaGetDevice(&ordinal));
    check_cuda(cudaSetDevice(ordinal));
    result = encode();
  }
  if (result != CUDA_SUCCESS) throw CudaError(cudaErrorInvalidValue);
  return map;
}

}  // namespace

CUtensorMap swizzled_map(const MappedMatrix& matrix, int box_rows) {
  return make_map({matrix}, 2, box_rows, kCacheLineBytes / 2, CU_TENSOR_MAP_SWIZZLE_128B);
}

CUtensorMap plain_map(const MappedMatrix& matrix, int box_rows, int box_cols) {
  return make_map({matrix}, 2, box_rows, box_cols, CU_TENSOR_MAP_SWIZZLE_NONE);
}

CUtensorMap stack_map(const MappedStack& stack, int box_rows, int line_bytes) {
  return make_map(
      stack, 3, box_rows, line_bytes / stack.element_bytes,
      line_bytes == kCacheLineBytes ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B);
}

}  // namespace lowrank
