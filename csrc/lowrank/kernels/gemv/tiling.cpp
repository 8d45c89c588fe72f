#include "lowrank/kernels/gemv/tiling.h"

#include <algorithm>
#include <limits>

namespace lowrank::gemv {
namespace {

constexpr int kWarpLog2 = 5;
constexpr int kWarpsLog2 = kThreadsLog2 - kWarpLog2;
constexpr int kMaxSums = 2048;  // A row mainloop leaves at most so many for one vector.
// A quad of lanes reads a chunk each, and a warp 8 quads.
constexpr int kQuad = 4;
constexpr int kMmaRows = 16;

int per_chunk(const Shape& shape) { return kChunkBytes / size_of(shape.factor_type); }

// After how many lines a line begins at the same place within a chunk.
uint8_t period_log2(const Shape& shape, Phase phase) {
  const auto bytes =
      static_cast<uint64_t>(shape.factor[phase].line_stride * size_of(shape.factor_type));
  return static_cast<uint8_t>(floor_log2(kChunkBytes) - std::countr_zero(bytes | kChunkBytes));
}

int row_chunks(const Shape& shape, const Tiling& tiling, Phase phase) {
  const int lead = shape.factor[phase].aligned ? 0 : per_chunk(shape) - 1;
  return std::max(1, ceil_div(tiling.split_cols + lead, per_chunk(shape)));
}

// The mainloop, and the threads along a row, that take a thread the fewest cycles.
void choose_row_mainloop(const Shape& shape, const Plan& plan, Phase phase, Tiling& tiling) {
  const bool tensor = plan.method == Method::kTensorCore;
  const int chunks = row_chunks(shape, tiling, phase);
  // On the CUDA cores a row group reads at least a cache line of a row, or the whole row.
  const int widest = tensor ? kWarpsLog2 : std::min<int>(kThreadsLog2, ceil_log2(chunks));
  const int in_flight = chunks_in_flight(plan.method);
  Tiling best = tiling;
  int64_t least = std::numeric_limits<int64_t>::max();
  for (int width = tensor ? 0 : std::min(widest, 3); width <= widest; ++width) {
    tiling.lanes_log2 = static_cast<uint8_t>(width);
    tiling.warp_split_log2 = static_cast<uint8_t>(tensor ? width : std::max(0, width - kWarpLog2));
    const int most_sums = plan.method == Method::kOneVector ? kMaxSums : kMaxSums / 4;
    if (tiling.warp_split_log2 > 0 && tiling.tile_rows << tiling.warp_split_log2 > most_sums) break;
    for (const Mainloop mainloop : {Mainloop::kOneRow, Mainloop::kFewRows, Mainloop::kManyRows}) {
      if (mainloop == Mainloop::kManyRows && plan.method != Method::kOneVector) break;
      if (tensor && mainloop == Mainloop::kFewRows &&
          chunks > register_shape(mainloop, true, in_flight).chunks * kQuad << width)
        break;
      tiling.mainloop = mainloop;
      const MainloopWork work = mainloop_work(shape, plan, phase, tiling);
      if (work.rounds > 1 && is_one_round(mainloop, plan.method == Method::kOneVector)) continue;
      // Cycles for a round of loads, for a chunk's instructions, and for a step of the sums.
      const int64_t cycles = work.rounds * 700 + work.chunks * 50 + work.steps * 30;
      if (cycles < least) {
        least = cycles;
        best = tiling;
      }
    }
  }
  tiling = best;
}

// A column that is not aligned spills into one more chunk.
void choose_column_mainloop(const Shape& shape, const Plan& plan, Phase phase, Tiling& tiling) {
  const int chunks = tiling.tile_rows / per_chunk(shape) + (shape.factor[phase].aligned ? 0 : 1);
  const int warp_chunks_log2 = plan.method == Method::kTensorCore ? 3 : kWarpLog2;
  tiling.mainloop = Mainloop::kColumns;
  tiling.lanes_log2 = ceil_log2(chunks);
  tiling.warp_split_log2 =
      static_cast<uint8_t>(kWarpsLog2 - std::max(0, tiling.lanes_log2 - warp_chunks_log2));
}

// The least pitch of at least `bytes` that is an odd multiple of `stagger`.
int staggered(int bytes, int stagger) { return round_up(bytes + stagger, 2 * stagger) - stagger; }

}  // namespace

bool is_unaligned(const Shape& shape, Phase phase) {
  const Layout& factor = shape.factor[phase];
  const bool whole_chunks = shape.cols(phase) % per_chunk(shape) == 0;
  if (!factor.column_major && !(factor.aligned && whole_chunks)) return true;
  const Layout& x = shape.x;
  return phase == kDown && !(x.contiguous && x.aligned && !x.column_major && whole_chunks &&
                             shape.vector_type == shape.factor_type);
}

RowLimits row_limits(const Shape& shape, Method method, Phase phase) {
  const Layout& layout = shape.factor[phase];
  const bool tensor = method == Method::kTensorCore;
  if (!layout.column_major) {
    const int most = method == Method::kOneVector ? kMaxSums : tensor ? kMaxSums / 4 : kMaxSums / 2;
    return {tensor ? 8 : method == Method::kOneVector ? 1 : 4, most, period_log2(shape, phase)};
  }
  // The warps that share the columns must be a period or more, so only the rest share the rows.
  const int chunks = (tensor ? 8 : kWarpSize) * kWarps >> period_log2(shape, phase);
  if (!layout.aligned) return {per_chunk(shape), (chunks - 1) * per_chunk(shape)};
  // A column's piece is at least a 32-byte sector, or the whole column.
  return {per_chunk(shape) * (shape.rows(phase) > per_chunk(shape) ? 2 : 1),
          chunks * per_chunk(shape)};
}

MainloopWork mainloop_work(const Shape& shape, const Plan& plan, Phase phase,
                           const Tiling& tiling) {
  const bool tensor = plan.method == Method::kTensorCore;
  const RegisterShape held = register_shape(tiling.mainloop, tensor, chunks_in_flight(plan.method));
  const int vectors =
      plan.method == Method::kOneVector ? 1 : round_up(plan.tile_vectors, kFewVectors);
  const int warp_steps = std::min<int>(tiling.lanes_log2, kWarpLog2);
  if (tiling.mainloop == Mainloop::kColumns) {
    const int groups = tensor ? kQuad << tiling.warp_split_log2 : kThreads >> tiling.lanes_log2;
    const int chunks = ceil_div(tiling.split_cols, groups);
    return {ceil_div(chunks, held.chunks), round_up(chunks, 4),
            tensor ? 16 : kWarpLog2 - warp_steps + per_chunk(shape) * vectors};
  }
  const int lanes = tensor ? kQuad << tiling.warp_split_log2 : 1 << tiling.lanes_log2;
  const int pass_rows = tensor ? kMmaRows * kWarps >> tiling.warp_split_log2 : kThreads / lanes;
  const int chunks = ceil_div(row_chunks(shape, tiling, phase), lanes);
  const int rows = ceil_div<int>(tiling.tile_rows, pass_rows);
  const int64_t passes = ceil_div(rows, held.rows);
  const int64_t rounds = passes * ceil_div(chunks, held.chunks);
  if (tensor) return {rounds, int64_t{2} * rows * chunks, 4 * rows + tiling.warp_split_log2};
  return {rounds, passes * chunks * held.rows, passes * (warp_steps + held.rows * vectors - 1)};
}

std::optional<Tiling> make_tiling(const Shape& shape, const Device& device, const Plan& plan,
                                  Phase phase, const TileConfig& tile, int offset) {
  const auto [tile_rows, splits, cluster_split] = tile;
  const int size = size_of(shape.factor_type);
  const int acc_size = acc_size_of(shape.factor_type);
  const int x_size = phase == kDown ? size : acc_size;
  const int64_t even = ceil_div<int64_t>(shape.cols(phase), splits);
  const int line = kCacheLineBytes / size;
  const int64_t split_cols =
      splits == 1 ? even
                  : round_up<int64_t>(even, even >= int64_t{4} * line ? line : per_chunk(shape));
  if (split_cols * x_size * plan.tile_vectors > device.shared_per_block) return std::nullopt;

  Tiling tiling;
  tiling.tile_rows = static_cast<int16_t>(tile_rows);
  tiling.period_log2 = row_limits(shape, plan.method, phase).period_log2;
  const int64_t tiles = ceil_div<int64_t>(shape.rows(phase), tile_rows << tiling.period_log2);
  if ((tiles << tiling.period_log2) * splits > kMaxExtent) return std::nullopt;
  tiling.row_tiles = static_cast<int>(std::max<int64_t>(1, tiles)) << tiling.period_log2;
  tiling.split_cols = static_cast<int>(split_cols);
  tiling.split_k_log2 = floor_log2(splits);
  tiling.cluster_split_log2 = floor_log2(cluster_split);
  tiling.share_log2 = ceil_log2(std::max(4, ceil_div(tile_rows, cluster_split)));
  tiling.unaligned = is_unaligned(shape, phase);
  if (shape.factor[phase].column_major) {
    choose_column_mainloop(shape, plan, phase, tiling);
  } else {
    choose_row_mainloop(shape, plan, phase, tiling);
  }

  // A shift and the zeros after the end take up to a chunk of the factor each. The staggers keep
  // the vectors that a warp reads or writes together in different banks.
  const bool by_quads =
      plan.method == Method::kTensorCore && phase == kDown && tiling.mainloop != Mainloop::kColumns;
  const int vector_bytes =
      (tiling.split_cols + (tiling.unaligned ? 2 * per_chunk(shape) : 0)) * x_size;
  tiling.vector_pitch = staggered(vector_bytes, by_quads ? kQuad * kChunkBytes : kChunkBytes);
  tiling.sums_pitch = static_cast<int16_t>(staggered(tile_rows, 4));
  tiling.vectors_offset = offset;
  tiling.sums_offset = offset + plan.tile_vectors * tiling.vector_pitch;
  return tiling;
}

int shared_end(const Shape& shape, const Plan& plan, const Tiling& tiling) {
  // The last part holds what the epilogue combines with the total.
  const int own = tiling.sums_pitch << tiling.warp_split_log2;
  const int rest = tiling.cluster_split_log2 == 0
                       ? tiling.sums_pitch
                       : ((1 << tiling.cluster_split_log2) + 1) * tiling.shares_pitch();
  return tiling.sums_offset + plan.tile_vectors * (own + rest) * acc_size_of(shape.factor_type);
}

}  // namespace lowrank::gemv
