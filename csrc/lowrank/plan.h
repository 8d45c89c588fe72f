// How to compute a problem: a pure function of its shape and of facts about the device.
#pragma once

#include <array>
#include <cstdint>

#include "lowrank/shape.h"

namespace lowrank {

inline constexpr int kWarpSize = 32;
inline constexpr int kThreadsLog2 = 8;
inline constexpr int kThreads = 1 << kThreadsLog2;
// Two blocks fit an SM, so that a chained second kernel loads A while the first reads B.
inline constexpr int kBlocksPerSm = 2;
// The words of a factor that a thread of the shuffle kernel has in flight: half of its registers.
inline constexpr int kWordsInFlight = 16;
// The staged kernels: chunks in flight, the rows of a warp, and the depth of one matrix instruction.
inline constexpr int kStages = 4;
inline constexpr int kWarpRows = 32;
inline constexpr int kDepthStep = 16;
// The vectors that a staged kernel can multiply at once: it is compiled for one of these.
inline constexpr int kFewVectors = 4;
inline constexpr int kManyVectors = 16;
// An index is searched one entry a thread. The vectors found are listed first in shared memory.
inline constexpr int kIndexWindow = kThreads;
inline constexpr int kGroupListBytes = kIndexWindow + 64;
// The small-batch kernel: small blocks keep an SM's loads and arithmetic out of step.
inline constexpr int kSmallThreads = 128;
inline constexpr int kSmallTile = 4;

template <class T>
constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

// Division by a multiplication, exact while dividend * value < 2^32.
struct Divisor {
  int value = 1;
  uint32_t magic = 0;

  constexpr Divisor() = default;
  constexpr explicit Divisor(int divisor)
      : value(divisor), magic(divisor > 1 ? UINT32_MAX / static_cast<uint32_t>(divisor) + 1 : 0) {}
  constexpr int divide(int dividend) const {
    return value == 1 ? dividend
                      : static_cast<int>(uint64_t{static_cast<uint32_t>(dividend)} * magic >> 32);
  }
};

struct Device {
  int sms = 0;
  int shared_per_sm = 0;
  int shared_per_block = 0;
  int target = 0;  // What the kernels were compiled for, such as 90. The GPU may be newer.
  int max_cluster = 1;
  bool cooperative = false;

  bool operator==(const Device&) const = default;

  bool has_tensor_cores() const { return target >= 80; }
  bool has_dependent_launch() const { return target >= 90; }
};

enum class Family : uint8_t {
  kLibrary,       // No kernel of ours: the caller uses its BLAS.
  kShuffle,       // One vector; factors go straight to registers.
  kTensorCore,    // Half-precision factors, staged in shared memory.
  kRegisterTile,  // Staged too, but multiplied on the ordinary cores.
  kSmallBatch,    // Many whole problems a block.
};

// How the threads of the shuffle kernel cover a tile.
enum class Walk : uint8_t { kOneRow, kFewRows, kManyRows, kColumns };

struct WalkShape {
  int rows;
  int words;
};

// What a thread holds at once. A word that is not aligned takes two loads, so half as many fit.
constexpr WalkShape walk_shape(Walk walk, bool aligned) {
  const int capacity = aligned ? kWordsInFlight : kWordsInFlight / 2;
  switch (walk) {
    case Walk::kOneRow:
      return {1, 4};
    case Walk::kFewRows:
      return {4, capacity / 4};
    default:
      return {capacity, 1};
  }
}

// How the lines of an operand lie in shared memory.
struct Image {
  int pitch = 0;  // In bytes. The kernel adds the source's stride modulo a word.
  int bytes = 0;
  uint8_t lanes_log2 = 0;  // Threads that copy one line.
  bool depth_major = false;
  bool flat = false;  // Short lines are copied as one run, at the source's own stride.
};

// One phase, cut into tasks of tile_rows x segment. A block does one task.
struct Tiling {
  int tile_rows = 0;
  int row_tiles = 0;
  int segment = 0;
  Divisor splits;
  int chunk = 0;  // The depth that shared memory holds in one piece.
  int parts = 1;  // Warps that share a row, each leaving a sum in shared memory.
  int sums_pitch = 0;
  int stage_bytes = 0;
  int vectors_offset = 0;  // In shared memory: the vectors, where they stay for a whole task.
  int work_offset = 0;     // In shared memory: the stages, and then the sums.
  int shared_bytes = 0;
  // Shuffle: the threads along a line. Staged: the warps along the rows.
  uint8_t spread_log2 = 0;
  Walk walk = Walk::kOneRow;
  bool aligned = true;
  bool store_rows_first = false;  // Neighbouring threads store neighbouring rows, not vectors.
  uint8_t store_log2 = 0;         // Threads along that dimension.
  Image factor;
  Image vectors;

  constexpr int tasks() const { return row_tiles * splits.value; }
};

// A batch of small problems, cut into blocks.
struct Packing {
  int problems = 0;
  std::array<Image, 3> image{};  // B, A and X, one problem a line.
  int middle_pitch = 0;          // Elements of B X for one problem.
  std::array<Divisor, 2> row_tiles{};
  Divisor vector_tiles;
  int shared_bytes = 0;
};

struct Plan {
  Family family = Family::kLibrary;
  uint8_t gather_log2 = 0;  // Lanes that share the summing of one word of B X over its splits.
  uint8_t copies_log2 = 0;  // Blocks that share the vectors of one pair.
  bool streamed = false;    // B X is too large to stay in shared memory, and is staged as A is.
  // 0: the whole grid shares one B X, through scratch memory. Otherwise each cluster of this many
  // blocks computes all of B X for itself, and no block waits for one outside its cluster.
  int cluster = 0;
  int group = 1;       // The most vectors that a task multiplies at once.
  int rank_pitch = 0;  // Elements from one vector of B X to the next.
  // By phase: bytes of its factor that each block of the down phase asks L2 to fetch early.
  std::array<int, 2> prefetch{};
  std::array<Tiling, 2> tiling{};
  int grid_y = 1;      // Groups of vectors, or the pairs of an index.
  int64_t grid_z = 1;  // Problems, or the windows of an index.
  int64_t scratch_bytes = 0;
  Packing packing;
  const char* reason = "";  // Why the family is kLibrary.
};

// An indexed problem always gets a kernel, unless a size is beyond kMaxExtent.
Plan make_plan(const Shape& shape, const Device& device);

// Kernels count rows, depths and vectors in 32 bits. Offsets have 64.
inline constexpr int64_t kMaxExtent = int64_t{1} << 30;

}  // namespace lowrank
