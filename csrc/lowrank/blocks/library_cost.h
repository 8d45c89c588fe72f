// What the planners compare their own times with: the memory's peak, and cuBLAS.
#pragma once

#include <algorithm>
#include <cmath>

#include "lowrank/blocks/tuning.h"
#include "lowrank/core/shape.h"

namespace lowrank {

// For the bytes of one problem, at the memory's peak.
inline double floor_microseconds(const Shape& shape, const Device& device) {
  const int64_t factors = shape.groups() * expected_rank(shape) *
                          (shape.n + shape.m * std::max<int64_t>(1, shape.slices));
  const int64_t vectors = shape.vectors * (shape.m + shape.n * (shape.has_add ? 2 : 1));
  return device.microseconds_to_move(static_cast<double>(factors) * size_of(shape.factor_type) +
                                     static_cast<double>(vectors) * size_of(shape.vector_type));
}

// Of parts that run side by side. It is a little more than the longest, since they also get in each
// other's way.
inline double slowest_of(std::initializer_list<double> times) {
  constexpr double kPower = 6;
  double sum = 0;
  for (const double time : times) sum += std::pow(time, kPower);
  return std::pow(sum, 1 / kPower);
}

// In microseconds, unless they are shares or say otherwise.
struct LibraryCosts {
  double launches;   // What the launches of two calls cost.
  double split_sum;  // What a long B's split sum adds to those.
  double bandwidth;  // The share of the peak.
  double float32_bandwidth;
  double float32_flops;  // What an SM does in a microsecond.
  double float32_slack;
  double casts;      // Half-precision vectors are cast at each end.
  double unaligned;  // How many times slower.
  double unaligned_batch;
  double float16_guard;
  double host;  // What it is worth that one call of ours costs the host less than its two.
  double large_rank_launches;  // The shares of `launches`, and of the floor.
  double large_rank_floor;
  double large_rank_flops;
  double large_rank_guard;
  double large_rank_guarded;
  double padding;           // Beyond its bytes.
  double unpadded_vectors;  // With no more, and with factors of this many bytes or more,
  double unpadded_bytes;    // padding takes longer than it saves.
  double large_result;      // Elements. Past L2, cuBLAS adds to a result more cheaply than we do.
  double base_launch;       // For a dense base layer.
  double base_step;         // For each 4096 columns of W.
  double base_bytes;        // The share of the time to move them.
  double base_flops;
};

inline constexpr Tuning<LibraryCosts> kLibraryTunings[] = {{90,
                                                            "H100",
                                                            {.launches = 4.5,
                                                             .split_sum = 2.5,
                                                             .bandwidth = 0.865,
                                                             .float32_bandwidth = 0.6,
                                                             .float32_flops = 380e3,
                                                             .float32_slack = 1.2,
                                                             .casts = 4,
                                                             .unaligned = 1.7,
                                                             .unaligned_batch = 1.3,
                                                             .float16_guard = 3.5,
                                                             .host = 2,
                                                             .large_rank_launches = 1.3,
                                                             .large_rank_floor = 0.86,
                                                             .large_rank_flops = 6.5e6,
                                                             .large_rank_guard = 3.5,
                                                             .large_rank_guarded = 1.05,
                                                             .padding = 2,
                                                             .unpadded_vectors = 128,
                                                             .unpadded_bytes = 24e6,
                                                             .large_result = 32 << 20,
                                                             .base_launch = 2.8,
                                                             .base_step = 1.9,
                                                             .base_bytes = 1.1,
                                                             .base_flops = 5.6e6}}};

// For a half-precision product of a small rank. In microseconds, or as shares of the time to move
// an operand.
struct SmallRankLibraryCosts {
  double launches;
  double split_sum;
  double inputs;
  double y;
  double float16_guard;
  double unaligned;  // For any operand. The next three are for B or x, and then for y.
  double unaligned_sum;
  double unaligned_x;
  double unaligned_y;
};

inline constexpr Tuning<SmallRankLibraryCosts> kSmallRankLibraryTunings[] = {
    {90,
     "H200",
     {.launches = 5.4,
      .split_sum = 3.5,
      .inputs = 1.1,
      .y = 1.86,
      .float16_guard = 2.7,
      .unaligned = 2.1,
      .unaligned_sum = 1.4,
      .unaligned_x = 3,
      .unaligned_y = 0.5}}};

// For W X with a dense half-precision W.
inline double cublas_base_microseconds(const Shape& shape, const Device& device) {
  const auto real = [](int64_t value) { return static_cast<double>(value); };
  const LibraryCosts& costs = tuned_for(device, kLibraryTunings);
  const double elements = real(shape.n) * real(shape.m);
  const double bytes = 2 * (elements + real(shape.vectors) * real(shape.n + shape.m));
  return costs.base_launch + costs.base_step * real(shape.m) / 4096 +
         slowest_of({costs.base_bytes * device.microseconds_to_move(bytes),
                     2 * elements * real(shape.vectors) / (costs.base_flops * device.sms)});
}

// As cuBLAS would write it: in rows if x is in rows, and otherwise in columns.
inline bool has_aligned_lines_of_y(const Shape& shape) {
  return (shape.x.has_rows() ? shape.n : shape.vectors) % kRankMultiple == 0;
}

// Whether cuBLAS is quicker on copies of half-precision factors that pad an odd rank.
inline bool padding_pays(const Shape& shape, const Device& device) {
  const LibraryCosts& costs = tuned_for(device, kLibraryTunings);
  return static_cast<double>(shape.vectors * shape.batch) > costs.unpadded_vectors ||
         static_cast<double>(shape.factor_bytes(kDown) + shape.factor_bytes(kUp)) <
             costs.unpadded_bytes;
}

inline double library_launch_microseconds(const Shape& shape, const LibraryCosts& costs) {
  return costs.launches + costs.split_sum * std::min(1.0, static_cast<double>(shape.m) / 4096);
}

// For two cuBLAS calls: near the least that they take, since their time varies widely by shape.
inline double library_microseconds(const Shape& shape, const Device& device) {
  const auto real = [](int64_t value) { return static_cast<double>(value); };
  const LibraryCosts& costs = tuned_for(device, kLibraryTunings);
  const int size = size_of(shape.factor_type);
  const double elements = real(shape.batch) * real(shape.n + shape.m);
  const double at_peak =
      device.microseconds_to_move(elements * real(shape.k + shape.vectors) * size);
  const double launches = library_launch_microseconds(shape, costs);
  if (size == 4) {  // No tensor cores, and a cast at each end for half-precision vectors.
    const double flops = 2 * elements * real(shape.k * shape.vectors);
    return costs.float32_slack * (launches + at_peak / costs.float32_bandwidth +
                                  flops / (costs.float32_flops * device.sms)) +
           (shape.vector_type == shape.factor_type ? 0 : costs.casts);
  }
  const bool aligned = size == 8 || (shape.factor[kDown].aligned && shape.factor[kUp].aligned);
  const double fixup = shape.factor_type != DType::kFloat16
                           ? 0
                           : costs.float16_guard + (shape.batch > 1 ? at_peak / 4 : 0);
  return (launches + at_peak / costs.bandwidth) * (aligned            ? 1
                                                   : shape.batch == 1 ? costs.unaligned
                                                                      : costs.unaligned_batch) +
         fixup;
}

// What they usually take for one half-precision product of a large rank on sm_90, with the copies
// that pad an odd rank and the guard for float16's range.
inline double large_rank_library_microseconds(const Shape& shape, const Device& device) {
  const LibraryCosts& costs = tuned_for(device, kLibraryTunings);
  const int64_t factor_bytes = shape.factor_bytes(kDown) + shape.factor_bytes(kUp);
  const double flops = static_cast<double>(factor_bytes) * static_cast<double>(shape.vectors);
  const double floor = floor_microseconds(shape, device);
  double time =
      costs.large_rank_launches * library_launch_microseconds(shape, costs) +
      std::max(costs.large_rank_floor * floor, floor / costs.bandwidth - costs.launches / 2) +
      flops / (costs.large_rank_flops * device.sms);
  if (shape.factor_type == DType::kFloat16)
    time = costs.large_rank_guarded * time + costs.large_rank_guard;
  if (shape.factor[kUp].aligned) return time;
  return padding_pays(shape, device)
             ? time + costs.padding +
                   2 * device.microseconds_to_move(static_cast<double>(factor_bytes))
             : costs.unaligned * time;
}

// cuBLAS takes a launch and three more passes over y to add to another array.
inline double library_add_microseconds(const Shape& shape, const Device& device) {
  if (!shape.has_add) return 0;
  const auto y_bytes = static_cast<double>(shape.vectors * shape.n * size_of(shape.vector_type));
  return tuned_for(device, kLibraryTunings).launches / 3 + device.microseconds_to_move(3 * y_bytes);
}

// What they usually take for one half-precision product of a small rank. Four in five take from
// 0.9 to 1.2 times this.
inline double small_rank_library_microseconds(const Shape& shape, const Device& device) {
  const SmallRankLibraryCosts& costs = tuned_for(device, kSmallRankLibraryTunings);
  const auto moving = [&](int64_t rows, int64_t cols) {
    return device.microseconds_to_move(2 * static_cast<double>(rows * cols));
  };
  const auto up_to = [&](double cols) {
    return std::min(1.0, static_cast<double>(shape.m) / cols);
  };
  const double x = moving(shape.m, shape.vectors);
  const double y = moving(shape.n, shape.vectors);
  double time = costs.launches + costs.split_sum * up_to(4096) +
                costs.inputs * (x + moving(shape.k, shape.n + shape.m)) + costs.y * y;
  if (shape.factor_type == DType::kFloat16) time += costs.float16_guard;
  if (shape.k == 1) return time;  // Its kernels for one vector take any alignment.
  const bool has_aligned_sum = shape.x.aligned && shape.factor[kDown].aligned;
  if (!has_aligned_sum || !shape.factor[kUp].aligned) time += costs.unaligned;
  if (!has_aligned_sum) time += costs.unaligned_sum * up_to(1024) + costs.unaligned_x * x;
  return time + (has_aligned_lines_of_y(shape) ? 0 : costs.unaligned_y * y);
}

// Whether cuBLAS can do a half-precision product of many vectors, and usually in less than that
// time. For a large rank, each family compares for itself.
inline bool is_quicker_by_cublas(const Shape& shape, const Device& device, double ours) {
  return shape.suits_gemm(device) && shape.is_one_product() && !shape.indexed &&
         !shape.is_nonlinear && shape.factor_type == shape.vector_type &&
         shape.k <= kMaxSmallRank && shape.vectors > 16 &&
         small_rank_library_microseconds(shape, device) + library_add_microseconds(shape, device) <
             ours;
}

// Whether x and y are worth streaming past the factors.
inline bool suits_streaming(const Shape& shape, const Device& device) {
  if (!shape.suits_gemm(device)) return false;
  if (shape.indexed || shape.slices > 0) return true;
  // At the largest small ranks, cuBLAS's wgmma wins where it has nothing else to do.
  const bool is_plain = is_half(shape.factor_type) && !shape.has_add && !shape.drops &&
                        shape.factor[kDown].aligned && shape.factor[kUp].aligned && shape.x.aligned;
  const int64_t most = shape.factor_type == DType::kFloat16 ? 2048 : 256;  // It needs a guard.
  if (is_plain && shape.k > kMaxSmallRank / 2 && shape.vectors > most) return false;
  return shape.k <= kMaxSmallRank;
}

}  // namespace lowrank
