#include "lowrank/runtime/tensor_map.h"

#include <cudaTypedefs.h>

#include <array>

#include "lowrank/core/math.h"
#include "lowrank/runtime/launch.h"

namespace lowrank {
namespace {

constexpr int kElementBytes = 2;

// The driver is not linked, so that the library loads without one.
PFN_cuTensorMapEncodeTiled_v12000 find_encoder() {
  void* function = nullptr;
  check_cuda(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                              cudaEnableDefault));
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

CUtensorMap make_map(const MappedMatrix& matrix, int box_rows, int box_cols,
                     CUtensorMapSwizzle swizzle) {
  static const auto encoder = find_encoder();
  const std::array sizes{static_cast<cuuint64_t>(matrix.cols),
                         static_cast<cuuint64_t>(matrix.rows)};
  // The stride of a single row may be anything, but the driver checks it.
  const int64_t stride = matrix.rows > 1 ? matrix.row_stride : round_up<int64_t>(matrix.cols, 8);
  const auto row_bytes = static_cast<cuuint64_t>(stride * kElementBytes);
  const std::array box{static_cast<cuuint32_t>(box_cols), static_cast<cuuint32_t>(box_rows)};
  const std::array<cuuint32_t, 2> steps{1, 1};
  CUtensorMap map;
  const auto encode = [&] {
    return encoder(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, matrix.data, sizes.data(), &row_bytes,
                   box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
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
  return make_map(matrix, box_rows, kCacheLineBytes / kElementBytes, CU_TENSOR_MAP_SWIZZLE_128B);
}

CUtensorMap plain_map(const MappedMatrix& matrix, int box_rows, int box_cols) {
  return make_map(matrix, box_rows, box_cols, CU_TENSOR_MAP_SWIZZLE_NONE);
}

}  // namespace lowrank
