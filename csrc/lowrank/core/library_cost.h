// What the planners compare their own times with: the memory's peak, and cuBLAS.
#pragma once

#include <algorithm>

#include "lowrank/core/shape.h"

namespace lowrank {

// For the bytes of one problem, at the memory's peak.
inline double floor_microseconds(const Shape& shape, const Device& device) {
  const int64_t factors =
      shape.groups() * shape.k * (shape.n + shape.m * std::max<int64_t>(1, shape.slices));
  const int64_t vectors = shape.vectors * (shape.m + shape.n * (shape.has_add ? 2 : 1));
  return device.microseconds_to_move(static_cast<double>(factors) * size_of(shape.factor_type) +
                                     static_cast<double>(vectors) * size_of(shape.vector_type));
}

// Whether cuBLAS is quicker on copies of half-precision factors that pad an odd rank. With few
// vectors and large factors, the copies take longer than they save.
constexpr bool padding_pays(int64_t vectors, int64_t factor_bytes) {
  return vectors > 128 || factor_bytes < 24'000'000;
}

// Of two cuBLAS calls, of which a long B's is split and then summed.
inline double library_launch_microseconds(const Shape& shape) {
  return 4.5 + 2.5 * std::min(1.0, static_cast<double>(shape.m) / 4096);
}

// For two cuBLAS calls: near the least that they take, since their time varies widely by shape.
// The constants are from an H100.
inline double library_microseconds(const Shape& shape, const Device& device) {
  const auto real = [](int64_t value) { return static_cast<double>(value); };
  const int size = size_of(shape.factor_type);
  const double elements = real(shape.batch) * real(shape.n + shape.m);
  const double at_peak =
      device.microseconds_to_move(elements * real(shape.k + shape.vectors) * size);
  const double launches = library_launch_microseconds(shape);
  if (size == 4) {  // No tensor cores, and a cast at each end for half-precision vectors.
    constexpr double kFlopsPerSmMicrosecond = 380e3;
    const double flops = 2 * elements * real(shape.k * shape.vectors);
    return 1.2 * (launches + at_peak / 0.6 + flops / (kFlopsPerSmMicrosecond * device.sms)) +
           (shape.vector_type == shape.factor_type ? 0 : 4);
  }
  const bool aligned = size == 8 || (shape.factor[kDown].aligned && shape.factor[kUp].aligned);
  const double fixup =
      shape.factor_type != DType::kFloat16 ? 0 : 2.7 + (shape.batch > 1 ? at_peak / 4 : 0);
  return (launches + at_peak / 0.865) * (aligned ? 1 : shape.batch == 1 ? 1.7 : 1.3) + fixup;
}

// What they usually take for one half-precision product of a large rank on sm_90, with the copies
// that pad an odd rank and the guard for float16's range.
inline double wide_library_microseconds(const Shape& shape, const Device& device) {
  constexpr double kFlopsPerSmMicrosecond = 6.5e6;
  const int64_t factor_bytes = shape.factor_bytes(kDown) + shape.factor_bytes(kUp);
  const double flops = static_cast<double>(factor_bytes) * static_cast<double>(shape.vectors);
  double time = 1.3 * library_launch_microseconds(shape) +
                0.86 * floor_microseconds(shape, device) +
                flops / (kFlopsPerSmMicrosecond * device.sms);
  if (shape.factor_type == DType::kFloat16) time = 1.09 * time + 3;
  if (shape.factor[kUp].aligned) return time;
  return padding_pays(shape.vectors, factor_bytes)
             ? time + 2 + 2 * device.microseconds_to_move(static_cast<double>(factor_bytes))
             : 1.7 * time;
}

// Whether x and y can stream past the factors faster than by cuBLAS.
// That needs B and x in rows, unless cuBLAS would have to loop over pairs or to convert x.
inline bool suits_streaming(const Shape& shape, const Device& device) {
  if (!shape.suits_gemm(device)) return false;
  if (shape.indexed || shape.slices > 0) return true;
  // At the largest thin ranks, cuBLAS's wgmma wins where it has nothing else to do.
  const bool is_plain = shape.factor_type == DType::kBFloat16 && !shape.has_add && !shape.drops &&
                        shape.factor[kDown].aligned && shape.factor[kUp].aligned && shape.x.aligned;
  if (is_plain && shape.k > kMostThinRank / 2 && shape.vectors > 256) return false;
  const bool in_rows = shape.factor[kDown].has_rows() && shape.x.has_rows();
  return shape.k <= kMostThinRank && (in_rows || shape.factor_type != shape.vector_type);
}

}  // namespace lowrank
