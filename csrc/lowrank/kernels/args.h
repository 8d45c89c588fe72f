// The parameters of every kernel. A thread waits 85 cycles for each 64-byte line of them that its
// SM has not read yet, so what every call needs comes first, packed and ready to use.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "lowrank/plan.h"
#include "lowrank/problem.h"

namespace lowrank {

// A factor, with strides in bytes.
struct Source {
  const char* data = nullptr;
  int64_t row_bytes = 0;
  int64_t col_bytes = 0;
  int rows = 0;
  int depth = 0;
};

struct PhaseArgs {
  Source source;
  Tiling tiling;
};

// X or Y, with strides in elements.
struct End {
  void* data = nullptr;
  int64_t row_stride = 0;
  int64_t vector_stride = 0;
  uint32_t reciprocal = 0;  // Of row_stride, if interleaved.
  DType type = DType::kFloat32;
  bool interleaved = false;       // Its rows are short runs of adjacent vectors.
  bool vectors_adjacent = false;  // Its vectors lie closer together than its rows.
};

// An index, ready to read without a branch.
struct IndexArgs {
  const char* data = nullptr;
  int64_t stride_bytes = 0;
  uint64_t reciprocal = 0;              // 2^63 / repeat, rounded up.
  std::array<int64_t, 2> pair_bytes{};  // By phase: from one factor of a stack to the next.
  int pairs = 0;
  uint8_t high_offset = 0;  // Of an entry's upper half; 0 if it has 32 bits.
  uint8_t copies_log2 = 0;
};

struct Args {
  void* scratch = nullptr;
  double scale = 1;
  int rank_pitch = 0;
  int vectors = 0;
  int prefetch_bytes = 0;
  int prefetch_share = 0;  // Of each block.
  int partials_offset = 0;
  Phase first = kDown;
  Phase last = kUp;
  uint8_t group = 1;
  uint8_t partials_log2 = 0;
  uint8_t gather_log2 = 0;
  uint8_t standalone_log2 = 0;  // Of such a plan's cluster.
  bool standalone = false;
  bool batched = false;
  bool keeps = false;
  std::array<bool, 2> has_extra{};  // By phase: `middle`; the terms added to the result.
  std::array<PhaseArgs, 2> phase{};
  End x;
  End y;
  IndexArgs index;
  int64_t first_z = 0;  // A grid is cut into slices along z, which holds only 65535.
  // A launch serves this part of a list.
  int first_pair = 0;
  int listed_pairs = 0;

  Problem problem;
  Packing packing;
};

// Parameters start 16 bytes into a line, and 48 precede the phases, so each is one whole line.
static_assert(sizeof(PhaseArgs) == 64 && offsetof(Args, phase) == 48);

// The second parameter of a kernel: the list of an indexed product, or nothing.
using PairTable = std::array<Pair, kPairsPerLaunch>;
struct NoTable {};

inline Args make_args(const Problem& problem, const Shape& shape, const Plan& plan, void* scratch) {
  const auto end_of = [&](const Matrix& matrix, bool interleaved) {
    const uint32_t reciprocal =
        interleaved ? Divisor(static_cast<int>(matrix.row_stride)).magic : 0;
    return End{matrix.data,
               matrix.row_stride,
               matrix.col_stride,
               reciprocal,
               matrix.type,
               interleaved,
               matrix.col_stride < matrix.row_stride};
  };
  Args args{scratch, problem.scale, plan.rank_pitch, static_cast<int>(problem.vectors)};
  args.group = static_cast<uint8_t>(plan.group);
  args.partials_offset = plan.partials_offset;
  args.partials_log2 = plan.partials_log2;
  args.standalone = plan.standalone;
  args.standalone_log2 = plan.standalone ? plan.cluster_log2 : 0;
  args.gather_log2 = plan.gather_log2;
  args.batched = shape.batch > 1;
  args.keeps = problem.kept.data != nullptr;
  args.has_extra = {problem.middle.data != nullptr,
                    problem.bias.data != nullptr || problem.add.data != nullptr ||
                        problem.diagonal.data != nullptr || problem.scales.data != nullptr ||
                        problem.shift != 0};
  for (const Phase phase : {kDown, kUp}) {
    const Matrix& factor = problem.factor[phase];
    const int size = size_of(factor.type);
    args.phase[phase] = {
        {static_cast<const char*>(factor.data), factor.row_stride * size, factor.col_stride * size,
         static_cast<int>(problem.rows(phase)), static_cast<int>(problem.depth(phase))},
        plan.tiling[phase]};
  }
  if (plan.prefetch_bytes > 0) {
    args.prefetch_bytes = plan.prefetch_bytes;
    args.prefetch_share =
        round_up(ceil_div(plan.prefetch_bytes, plan.blocks(kDown) * plan.grid_y), kLineBytes);
  }
  args.x = end_of(problem.x, shape.interleaved);
  args.y = end_of(problem.y, false);
  if (const Index& index = problem.index; index.data != nullptr) {
    const int size = size_of(problem.factor[kDown].type);
    args.index = {
        static_cast<const char*>(index.data),
        index.stride * (index.is_64_bit ? 8 : 4),
        ceil_div<uint64_t>(uint64_t{1} << 63, index.repeat),
        {problem.factor[kDown].batch_stride[1] * size, problem.factor[kUp].batch_stride[1] * size},
        static_cast<int>(index.pairs),
        static_cast<uint8_t>(index.is_64_bit ? 4 : 0),
        plan.copies_log2};
  }
  args.problem = problem;
  args.packing = plan.packing;
  return args;
}

}  // namespace lowrank
