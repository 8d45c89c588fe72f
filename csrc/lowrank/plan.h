// How to compute a problem: a pure function of its shape and of facts about the device.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "lowrank/shape.h"

namespace lowrank {

inline constexpr int kLineBytes = 128;
inline constexpr int kWarpSize = 32;
// A team of this many threads does a task. A block is one team, or two in a standalone plan.
inline constexpr int kThreadsLog2 = 8;
inline constexpr int kThreads = 1 << kThreadsLog2;
// Two blocks fit an SM, so that a chained second kernel loads A while the first reads B.
inline constexpr int kBlocksPerSm = 2;
inline constexpr int kWarps = kThreads / kWarpSize;
// The vectors that a task can multiply at once. A kernel is compiled for one of these, or for 1.
inline constexpr int kFewVectors = 4;
inline constexpr int kManyVectors = 8;
inline constexpr int kTensorVectors = 16;
// Past this many vectors in all, cuBLAS is faster on all but the smallest factors.
inline constexpr int kMostVectors = 1024;
// A team searches this many entries of an index.
inline constexpr int kIndexWindow = kThreads;
// Shared memory begins with a mailbox for each phase, and then what each team found in the index.
inline constexpr int kMailboxesBytes = 128;
inline constexpr int kGroupListBytes = kIndexWindow + 64;
inline constexpr int kHeaderBytes = kMailboxesBytes + 2 * kGroupListBytes;
inline constexpr int kMaxClusterLog2 = 4;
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

constexpr uint8_t floor_log2(int64_t value) {
  return static_cast<uint8_t>(std::bit_width(static_cast<uint64_t>(value)) - 1);
}

constexpr uint8_t ceil_log2(int64_t value) {
  return value <= 1 ? 0 : static_cast<uint8_t>(floor_log2(value - 1) + 1);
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
  bool cooperative = false;
  // How many clusters of 1, 2, 4... blocks fit at one block an SM. None before sm_90.
  std::array<int, kMaxClusterLog2 + 1> clusters{};

  bool operator==(const Device&) const = default;

  bool has_tensor_cores() const { return target >= 80; }
  bool has_clusters() const { return target >= 90; }
  bool has_dependent_launch() const { return target >= 90; }
};

enum class Family : uint8_t {
  kLibrary,       // No kernel of ours: the caller uses its BLAS.
  kShuffle,       // One vector a task.
  kRegisterTile,  // Several, on the ordinary cores.
  kTensorCore,    // Several, in half precision.
  kSmallBatch,    // Many whole problems a block.
  kGeneric,       // Indexed problems that no other family takes. It is slow.
};

// How the threads of a block cover a tile. All but kColumns are for a row-major factor.
enum class Walk : uint8_t { kOneRow, kFewRows, kManyRows, kColumns };

// What a thread holds at once. On the tensor cores a row here is two rows of a 16-row slab.
struct WalkShape {
  int rows;
  int words;
};

// Half of the registers hold the factor, or a quarter where the sums of a register tile or the
// turns of an indexed group need the room.
constexpr int words_in_flight(Family family, bool indexed) {
  return family == Family::kRegisterTile || (indexed && family != Family::kShuffle) ? 8 : 16;
}

constexpr WalkShape walk_shape(Walk walk, bool tensor, int words) {
  switch (walk) {
    case Walk::kOneRow:
      return {1, tensor ? words / 2 : 4};
    case Walk::kFewRows:
      return tensor ? WalkShape{words / 4, 2} : WalkShape{4, words / 4};
    case Walk::kManyRows:
      return {words, 1};
    default:
      return {1, words};
  }
}

// The shortest walk has no loop, and so takes only tiles that one round of loads covers.
constexpr bool is_one_round(Walk walk, bool one_vector) {
  return one_vector && walk == Walk::kOneRow;
}

// The loads of B X that a thread has in flight: of several words, each in several splits.
struct GatherShape {
  int words;
  int layers;
};

constexpr GatherShape gather_shape(bool one_vector) {
  return one_vector ? GatherShape{2, 4} : GatherShape{4, 2};
}

// One phase, cut into tasks of tile_rows x segment. A team does one task.
struct Tiling {
  int16_t tile_rows = 0;
  int16_t sums_pitch = 0;
  int row_tiles = 0;
  int segment = 0;
  // Shared memory holds the task's part of the vectors, and then its sums. In bytes.
  int vectors_offset = 0;
  int vector_pitch = 0;
  int sums_offset = 0;
  uint8_t splits_log2 = 0;
  // The blocks of a cluster that add up their splits. Each then finishes a share of the rows.
  uint8_t peers_log2 = 0;
  uint8_t share_log2 = 0;
  // Rows that are not whole words apart repeat their place within a word with this period. A tile
  // takes rows a period apart, so all of its rows are read by aligned words and one shift.
  uint8_t period_log2 = 0;
  uint8_t lanes_log2 = 0;  // Threads along a line, on the ordinary cores.
  uint8_t parts_log2 = 0;  // Warps that share a row, each leaving a sum.
  Walk walk = Walk::kOneRow;
  bool ragged = false;  // The factor's lines or the vectors do not begin and end on words.

  constexpr int tasks() const { return row_tiles << splits_log2; }
  // Of the sums that a block gets from its peers. They follow its own.
  constexpr int shares_pitch() const { return (1 << share_log2) + 4; }
};

// How one operand of a block's small problems lies in shared memory.
struct Image {
  int pitch = 0;  // In bytes. The kernel adds the source's stride modulo a word.
  int bytes = 0;
  uint8_t lanes_log2 = 0;  // Threads that copy one problem.
};

// A batch of small problems, cut into blocks.
struct Packing {
  int problems = 0;
  std::array<Image, 3> image{};  // B, A and X.
  int middle_pitch = 0;          // Elements of B X for one problem.
  std::array<Divisor, 2> row_tiles{};
  Divisor vector_tiles;
};

struct Plan {
  Family family = Family::kLibrary;
  // Every cluster computes all of B X for itself, so one plain launch does both phases. Each block
  // has a team for either, and B X goes straight to shared memory, at partials_offset.
  bool standalone = false;
  uint8_t cluster_log2 = 0;   // Of a launch with both phases.
  uint8_t partials_log2 = 0;  // The parts of B X that the down phase leaves.
  uint8_t gather_log2 = 0;    // Lanes that share the summing of one word of those.
  uint8_t copies_log2 = 0;    // Blocks that share the vectors of one pair.
  int group = 1;              // The most vectors that a task multiplies at once.
  int rank_pitch = 0;         // Elements from one vector of B X to the next.
  int prefetch_bytes = 0;     // Of B, which the down phase asks L2 for before all else.
  int partials_offset = 0;
  // Two kernels share an SM only if the driver gives both the same division of L1, so both phases
  // ask for the larger amount.
  int shared_bytes = 0;
  std::array<Tiling, 2> tiling{};
  int grid_y = 1;      // Groups of vectors, or the pairs of an index.
  int64_t grid_z = 1;  // Problems, or the windows of an index.
  int64_t scratch_bytes = 0;
  Packing packing;
  const char* reason = "";  // Why the family is kLibrary.

  constexpr bool has_clusters() const { return cluster_log2 > 0; }

  // Along x, in the chained schedule's launch for a phase, or in a standalone plan's only one.
  constexpr int blocks(Phase phase) const {
    return standalone ? round_up(tiling[kUp].tasks(), 1 << cluster_log2) : tiling[phase].tasks();
  }
};

// An indexed problem always gets a kernel, unless a size is beyond kMaxExtent.
Plan make_plan(const Shape& shape, const Device& device);

// Kernels count rows, depths and vectors in 32 bits. Offsets have 64.
inline constexpr int64_t kMaxExtent = int64_t{1} << 30;

}  // namespace lowrank
