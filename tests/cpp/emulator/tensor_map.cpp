// TMA's view of a stack of matrices, and the driver's function that encodes it.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstring>

#include "emulator.h"

namespace emulator {
namespace {

struct Map {
  char* data;
  int element_bytes;
  int swizzle;                     // The bits of an offset that it may flip.
  std::array<int64_t, 3> sizes;    // Columns, rows and matrices.
  std::array<int64_t, 2> strides;  // In bytes.
  int box_cols;
  int box_rows;
};

CUresult encode(CUtensorMap* to, CUtensorMapDataType type, cuuint32_t dimensions, void* data,
                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                const cuuint32_t* /*steps*/, CUtensorMapInterleave /*interleave*/,
                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion /*promotion*/,
                CUtensorMapFloatOOBfill /*fill*/) {
  Map map{.data = static_cast<char*>(data),
          .element_bytes = type == CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 ? 4 : 2,
          .swizzle = ((1 << swizzle) - 1) << 4,
          .sizes = {1, 1, 1},
          .box_cols = static_cast<int>(box[0]),
          .box_rows = static_cast<int>(box[1])};
  std::copy_n(sizes, dimensions, map.sizes.begin());
  std::copy_n(strides, dimensions - 1, map.strides.begin());
  const auto bits = reinterpret_cast<intptr_t>(data) | map.strides[0] | map.strides[1] |
                    map.box_cols * map.element_bytes;
  if (bits % 16 != 0 || std::ranges::min(map.sizes) == 0 || box[0] > 256 || box[1] > 256)
    return CUDA_ERROR_INVALID_VALUE;
  std::memcpy(to, &map, sizeof map);
  return CUDA_SUCCESS;
}

// Calls visit(offset in shared memory, address or null if it is outside, bytes) for each element of
// a box, and returns the box's bytes.
uint32_t for_each_element(const void* shared, const void* encoded, std::array<int, 3> corner,
                          auto visit) {
  Map map;
  std::memcpy(&map, encoded, sizeof map);
  const auto [top, left, matrix] = corner;
  const ptrdiff_t first = static_cast<const char*>(shared) - shared_memory();
  if (first % 128 != 0 || left * map.element_bytes % 16 != 0) fail("a box is misaligned");
  ptrdiff_t offset = first;
  for (int64_t row = top; row < top + map.box_rows; ++row) {
    for (int64_t col = left; col < left + map.box_cols; ++col, offset += map.element_bytes) {
      const bool is_inside = std::min(row, col) >= 0 && col < map.sizes[0] && row < map.sizes[1] &&
                             matrix < map.sizes[2];
      const int64_t at = matrix * map.strides[1] + row * map.strides[0] + col * map.element_bytes;
      visit(offset ^ (offset >> 3 & map.swizzle), is_inside ? map.data + at : nullptr,
            map.element_bytes);
    }
  }
  return offset - first;
}

}  // namespace

char* swizzled(ptrdiff_t offset) { return shared_memory() + (offset ^ (offset >> 3 & 0x70)); }

uint32_t load_box(uint32_t block, void* to, const void* encoded, std::array<int, 3> corner) {
  char* const shared = shared_memory_of(block);
  return for_each_element(to, encoded, corner, [&](ptrdiff_t offset, const char* from, int bytes) {
    uint32_t bits = 0;
    if (from != nullptr) std::memcpy(&bits, from, bytes);
    const bool is_finite = (~bits & 0x7f800000) != 0;
    if (bytes == 4 && is_finite) bits = (bits + 0x1000) & 0xffffe000;
    std::memcpy(shared + offset, &bits, bytes);
  });
}

void store_box(const void* from, const void* encoded, std::array<int, 3> corner) {
  for_each_element(from, encoded, corner, [](ptrdiff_t offset, char* to, int bytes) {
    if (to != nullptr) std::memcpy(to, shared_memory() + offset, bytes);
  });
}

}  // namespace emulator

cudaError_t cudaGetDriverEntryPointByVersion(const char* /*symbol*/, void** function,
                                             unsigned /*version*/, unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* /*status*/) {
  *function = reinterpret_cast<void*>(emulator::encode);
  return cudaSuccess;
}
