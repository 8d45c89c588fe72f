// The geometry of the kernels: tiles, threads and shared memory.
#pragma once

#include <bit>
#include <optional>

#include "lowrank/choice.h"

namespace lowrank {

constexpr uint8_t floor_log2(int64_t value) {
  return static_cast<uint8_t>(std::bit_width(static_cast<uint64_t>(value)) - 1);
}

constexpr uint8_t ceil_log2(int64_t value) {
  return value <= 1 ? 0 : static_cast<uint8_t>(floor_log2(value - 1) + 1);
}

// The heights that a tile may have.
struct RowLimits {
  int multiple;
  int most;
};

RowLimits row_limits(const Shape& shape, Family family, Phase phase);

// The shuffle kernel holds a task's part of the vector in shared memory.
inline int longest_shuffle_segment(const Shape& shape) {
  return (48 << 10) / sum_size_of(shape.factor_type);
}

// What one thread of the shuffle kernel does for a task.
struct WalkWork {
  int64_t rounds;  // Of loads, each waiting for the one before.
  int64_t words;
  int64_t shuffles;
};

WalkWork walk_work(const Tiling& tiling, DType type);

// Fills plan.tiling and plan.streamed. False if shared memory is too small.
bool lay_out_tiles(const Shape& shape, const Device& device, const Choice& choice, Plan& plan);

// Empty unless the shape is a batch of small problems that are compact in memory.
std::optional<Packing> pack_small_batch(const Shape& shape, const Device& device);

// The image of `lines` lines of `line_bytes`, copied by `threads` threads. `stagger` is the
// distance in bytes by which neighbouring lines should be offset across the banks.
Image image_of(int lines, int line_bytes, bool aligned, int stagger, int threads);

}  // namespace lowrank
