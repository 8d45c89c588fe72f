// The parameters of every kernel. A thread waits 85 cycles for each 64-byte line of them that its
// SM has not read yet, so what every call needs comes first, packed and ready to use.
#pragma once

#include <array>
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

struct PhaseArgs : Source {
  Tiling tiling;
};

// X or Y, with strides in elements.
struct End {
  void* data = nullptr;
  int64_t row_stride = 0;
  int64_t vector_stride = 0;
  DType type = DType::kFloat32;
  bool vectors_adjacent = false;  // Its vectors lie closer together than its rows.
};

struct Args {
  void* scratch = nullptr;
  double scale = 1;
  int rank_pitch = 0;
  int vectors = 0;
  std::array<int, 2> prefetch{};        // By phase, in bytes.
  std::array<int, 2> prefetch_share{};  // Of each block.
  Phase first = kDown;
  Phase last = kUp;
  uint8_t group = 1;
  uint8_t gather_log2 = 0;
  bool batched = false;
  bool keeps = false;
  std::array<bool, 2> has_extra{};  // By phase: `middle`; the terms added to the result.
  std::array<PhaseArgs, 2> phase{};
  End x;
  End y;

  int64_t first_z = 0;  // A grid is cut into slices along z, which holds only 65535.
  uint8_t copies_log2 = 0;
  Problem problem;
  Packing packing;
};

// Parameters start 16 bytes into a line, and 48 precede the phases, so each is one whole line.
static_assert(sizeof(PhaseArgs) == 64);

// The part of a list that one launch serves. A stack has count 0.
struct PairTable {
  int64_t first = 0;
  int count = 0;
  std::array<Pair, kPairsPerLaunch> pair{};
};

inline Args make_args(const Problem& problem, const Shape& shape, const Plan& plan, void* scratch) {
  const auto end_of = [&](const Matrix& matrix) {
    return End{matrix.data, matrix.row_stride, matrix.col_stride, matrix.type,
               matrix.col_stride < matrix.row_stride};
  };
  Args args{scratch, problem.scale, plan.rank_pitch, static_cast<int>(problem.vectors)};
  args.group = static_cast<uint8_t>(plan.group);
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
    args.phase[phase] = {{static_cast<const char*>(factor.data), factor.row_stride * size,
                          factor.col_stride * size, static_cast<int>(problem.rows(phase)),
                          static_cast<int>(problem.depth(phase))},
                         plan.tiling[phase]};
    constexpr int kLineBytes = 128;
    args.prefetch[phase] = plan.prefetch[phase];
    if (plan.prefetch[phase] == 0) continue;
    args.prefetch_share[phase] =
        round_up(ceil_div(plan.prefetch[phase], plan.tiling[kDown].tasks()), kLineBytes);
  }
  args.x = end_of(problem.x);
  args.y = end_of(problem.y);
  args.copies_log2 = plan.copies_log2;
  args.problem = problem;
  args.packing = plan.packing;
  return args;
}

}  // namespace lowrank
