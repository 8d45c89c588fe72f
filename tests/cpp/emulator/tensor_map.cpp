// TMA's view of a matrix of half-precision elements, and the driver's function that encodes it.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstring>

#include "emulator.h"

namespace emulator {
namespace {

struct Map {
  const uint16_t* data;
  int64_t rows;
  int64_t cols;
  int64_t row_stride;
  int box_rows;
  int box_cols;
  bool swizzled;
};

CUresult encode(CUtensorMap* to, CUtensorMapDataType /*type*/, cuuint32_t /*rank*/, void* data,
                const cuuint64_t* sizes, const cuuint64_t* row_bytes, const cuuint32_t* box,
                const cuuint32_t* /*steps*/, CUtensorMapInterleave /*interleave*/,
                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion /*promotion*/,
                CUtensorMapFloatOOBfill /*fill*/) {
  const bool is_aligned = (reinterpret_cast<uintptr_t>(data) | *row_bytes | box[0] * 2) % 16 == 0;
  if (!is_aligned || sizes[0] == 0 || sizes[1] == 0 || box[0] > 256 || box[1] > 256)
    return CUDA_ERROR_INVALID_VALUE;
  const Map map{static_cast<uint16_t*>(data),
                static_cast<int64_t>(sizes[1]),
                static_cast<int64_t>(sizes[0]),
                static_cast<int64_t>(*row_bytes / 2),
                static_cast<int>(box[1]),
                static_cast<int>(box[0]),
                swizzle == CU_TENSOR_MAP_SWIZZLE_128B};
  std::memcpy(to, &map, sizeof map);
  return CUDA_SUCCESS;
}

}  // namespace

char* swizzled(ptrdiff_t offset) { return shared_memory() + (offset ^ (offset >> 3 & 0x70)); }

uint32_t copy_box(void* to, const void* encoded, int top, int left) {
  Map map;
  std::memcpy(&map, encoded, sizeof map);
  const ptrdiff_t first = static_cast<char*>(to) - shared_memory();
  if (first % 128 != 0 || left % 8 != 0) fail("a box is misaligned");
  ptrdiff_t offset = first;
  for (int64_t row = top; row < top + map.box_rows; ++row) {
    for (int64_t col = left; col < left + map.box_cols; ++col, offset += 2) {
      const uint16_t value =
          row < map.rows && col < map.cols ? map.data[row * map.row_stride + col] : 0;
      std::memcpy(map.swizzled ? swizzled(offset) : shared_memory() + offset, &value, 2);
    }
  }
  return offset - first;
}

}  // namespace emulator

cudaError_t cudaGetDriverEntryPointByVersion(const char* /*symbol*/, void** function,
                                             unsigned /*version*/, unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* /*status*/) {
  *function = reinterpret_cast<void*>(emulator::encode);
  return cudaSuccess;
}
