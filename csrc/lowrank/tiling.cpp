#include "lowrank/tiling.h"

#include <algorithm>
#include <limits>

namespace lowrank {
namespace {

constexpr int kWarps = kThreads / kWarpSize;
constexpr int kLineBytes = 128;
constexpr int kMaxSums = 2048;  // That a task of the shuffle kernel leaves in shared memory.

Tiling cut(const Shape& shape, Phase phase, int tile_rows, int splits) {
  const int64_t depth = std::max<int64_t>(1, shape.depth(phase));
  const int line = kLineBytes / size_of(shape.factor_type);
  const int64_t even = ceil_div<int64_t>(depth, splits);
  const int64_t multiple = splits > 1 && even >= int64_t{4} * line ? line : kDepthStep;
  Tiling tiling;
  tiling.tile_rows = tile_rows;
  tiling.row_tiles = std::max(1, ceil_div(static_cast<int>(shape.rows(phase)), tile_rows));
  tiling.segment = static_cast<int>(round_up(even, multiple));
  tiling.splits = Divisor(static_cast<int>(ceil_div<int64_t>(depth, tiling.segment)));
  return tiling;
}

// The walk and the width of a team that take a thread the fewest cycles.
void choose_row_walk(Tiling& tiling, DType type) {
  // Cycles for a round of loads from DRAM, for a word's instructions, and for a shuffle.
  constexpr int kRoundCycles = 700;
  constexpr int kShuffleCycles = 25;
  const int word_cycles = (size_of(type) == 2 ? 50 : 30) + (tiling.aligned ? 0 : 40);
  const int widest = std::min<int>(kThreadsLog2, ceil_log2(tiling.chunk * size_of(type) / kWordBytes));
  Tiling best = tiling;
  int64_t least = std::numeric_limits<int64_t>::max();
  // A team reads at least a whole cache line of a row, or the whole row.
  for (int spread = std::min(widest, 3); spread <= widest; ++spread) {
    tiling.spread_log2 = static_cast<uint8_t>(spread);
    tiling.parts = std::max(1, (1 << spread) / kWarpSize);
    if (tiling.parts * tiling.tile_rows > kMaxSums) break;
    for (const Walk walk : {Walk::kOneRow, Walk::kFewRows, Walk::kManyRows}) {
      tiling.walk = walk;
      const WalkWork work = walk_work(tiling, type);
      const int64_t cycles =
          work.rounds * kRoundCycles + work.words * word_cycles + work.shuffles * kShuffleCycles;
      if (cycles < least) {
        least = cycles;
        best = tiling;
      }
    }
  }
  tiling = best;
}

void lay_out_shuffle(const Shape& shape, Phase phase, Tiling& tiling) {
  const Layout& layout = shape.factor[phase];
  const int per_word = kWordBytes / size_of(shape.factor_type);
  const int sum_size = sum_size_of(shape.factor_type);
  tiling.chunk = std::min({tiling.segment, round_up(static_cast<int>(shape.depth(phase)), per_word)});
  tiling.aligned = layout.aligned && (layout.depth_major || shape.depth(phase) % per_word == 0);
  if (layout.depth_major) {
    tiling.walk = Walk::kColumns;
    tiling.spread_log2 = ceil_log2(tiling.tile_rows / per_word);
    tiling.parts = std::min(kWarps, kThreads >> tiling.spread_log2);
  } else {
    choose_row_walk(tiling, shape.factor_type);
  }
  tiling.sums_pitch = tiling.tile_rows;
  tiling.work_offset = tiling.vectors_offset + tiling.chunk * sum_size;
  tiling.shared_bytes = tiling.work_offset + tiling.parts * tiling.sums_pitch * sum_size;
}

// `outer` rows or vectors, of which the arithmetic reads a multiple of `padding`.
Image operand_image(const Layout& layout, int size, int outer, int padding, int chunk,
                    bool may_be_flat, Family family) {
  const int padded = round_up(outer, padding);
  const int lines = layout.depth_major ? chunk : padded;
  const int line_bytes = (layout.depth_major ? outer : chunk) * size;
  // Ordinary cores read 8 neighbouring rows at each of 4 depths.
  const int stagger = family == Family::kRegisterTile && layout.depth_major && outer > 4 ? 32 : 16;
  Image image = image_of(lines, line_bytes, layout.aligned, stagger, kThreads);
  image.depth_major = layout.depth_major;
  const int64_t stride_bytes = layout.line_stride * size;
  if (may_be_flat && layout.contiguous && stride_bytes % kWordBytes != 0 &&
      stride_bytes <= image.pitch) {
    image.flat = true;
    image.pitch = static_cast<int>(stride_bytes);
    image.bytes = round_up(lines * image.pitch + line_bytes + 2 * kWordBytes, kWordBytes);
  }
  if (layout.depth_major) image.bytes += round_up((padded - outer) * size, kWordBytes);
  return image;
}

// Lays out a ring of stages of the given depth.
void lay_out_ring(const Shape& shape, const Plan& plan, Phase phase, int chunk, Tiling& tiling) {
  const bool tensor = plan.family == Family::kTensorCore;
  const int sum_size = sum_size_of(shape.factor_type);
  const int vector_padding = tensor ? 8 : 4;
  tiling.chunk = chunk;
  tiling.factor = operand_image(shape.factor[phase], size_of(shape.factor_type), tiling.tile_rows,
                                tensor ? 8 : 16, chunk, true, plan.family);
  tiling.work_offset = tiling.vectors_offset;
  if (phase == kDown) {
    tiling.vectors = operand_image(shape.x, size_of(shape.vector_type), plan.group, vector_padding,
                                   chunk, !shape.indexed, plan.family);
  } else {
    // Tensor cores read B X two elements a lane.
    tiling.vectors = image_of(round_up(plan.group, vector_padding),
                              (plan.streamed ? chunk : tiling.segment) * sum_size, true,
                              tensor ? 32 : 16, kThreads);
    if (!plan.streamed) tiling.work_offset += tiling.vectors.bytes;
  }
  const bool streams_vectors = phase == kDown || plan.streamed;
  tiling.stage_bytes = tiling.factor.bytes + (streams_vectors ? tiling.vectors.bytes : 0);
  const int stages = std::min(kStages, ceil_div(tiling.segment, chunk));
  tiling.parts = std::min(kWarps >> tiling.spread_log2, 1 << floor_log2(chunk / kDepthStep));
  const int sums_bytes = tiling.parts * plan.group * tiling.sums_pitch * sum_size;
  tiling.shared_bytes = tiling.work_offset + std::max(stages * tiling.stage_bytes, sums_bytes);
}

bool lay_out_staged(const Shape& shape, const Device& device, const Choice& choice, Phase phase,
                    Plan& plan) {
  Tiling& tiling = plan.tiling[phase];
  const int budget = std::min(device.shared_per_block,
                              std::max(48 << 10, device.shared_per_sm / kBlocksPerSm - 1024));
  const int sum_size = sum_size_of(shape.factor_type);
  if (phase == kUp && !plan.streamed && int64_t{tiling.segment} * plan.group * sum_size > budget) {
    return false;
  }
  tiling.spread_log2 = ceil_log2(ceil_div(tiling.tile_rows, kWarpRows));
  tiling.sums_pitch = round_up(tiling.tile_rows, 16) + 4;  // Spreads the vectors over the banks.
  tiling.store_rows_first = phase == kDown || shape.y_rows_adjacent;
  tiling.store_log2 = ceil_log2(tiling.store_rows_first ? tiling.tile_rows : plan.group);

  const int depth_bytes = tiling.tile_rows * size_of(shape.factor_type) +
                          plan.group * (phase == kDown ? size_of(shape.vector_type) : sum_size);
  const int line = kLineBytes / size_of(shape.factor_type);
  int chunk = std::max(line, (choice.chunk_kib << 10) / depth_bytes / line * line);
  for (; chunk >= kDepthStep; chunk -= chunk > line ? line : kDepthStep) {
    const int chunks = ceil_div(tiling.segment, chunk);
    const int even = round_up(ceil_div(tiling.segment, chunks), chunks > 1 ? line : kDepthStep);
    lay_out_ring(shape, plan, phase, std::min(chunk, even), tiling);
    if (tiling.shared_bytes <= budget) return true;
  }
  return false;
}

}  // namespace

RowLimits row_limits(const Shape& shape, Family family, Phase phase) {
  if (family != Family::kShuffle) return {8, kWarps * kWarpRows};
  if (!shape.factor[phase].depth_major) return {1, kMaxSums};
  // A column's piece is at least a 32-byte sector, or the whole column.
  const int per_word = kWordBytes / size_of(shape.factor_type);
  return {shape.rows(phase) > per_word ? 2 * per_word : per_word, kThreads * per_word};
}

WalkWork walk_work(const Tiling& tiling, DType type) {
  const int per_word = kWordBytes / size_of(type);
  const int lanes = 1 << tiling.spread_log2;
  const int teams = kThreads / lanes;
  const WalkShape held = walk_shape(tiling.walk, tiling.aligned);
  const int warp_steps = std::min<int>(tiling.spread_log2, 5);
  if (tiling.walk == Walk::kColumns) {
    const int words = ceil_div(tiling.chunk, teams);
    return {ceil_div(words, held.rows), round_up(words, 4),
            5 - warp_steps + per_word};
  }
  const int words = ceil_div(tiling.chunk / per_word, lanes);
  const int64_t passes = ceil_div(tiling.tile_rows, teams * held.rows);
  return {passes * ceil_div(words, held.words), passes * words * held.rows,
          passes * (warp_steps + held.rows - 1)};
}

Image image_of(int lines, int line_bytes, bool aligned, int stagger, int threads) {
  // A line that is not aligned spills into a word at each end, and its pitch grows by up to one.
  const int room = round_up(line_bytes, kWordBytes) + (aligned ? 0 : 2 * kWordBytes);
  Image image;
  image.pitch = round_up(room + stagger, 2 * stagger) - stagger;
  image.bytes = lines * (image.pitch + (aligned ? 0 : kWordBytes));
  const int words_log2 = ceil_log2(ceil_div(line_bytes, kWordBytes) + (aligned ? 0 : 1));
  const int spare_log2 = floor_log2(threads) - ceil_log2(lines);
  image.lanes_log2 = static_cast<uint8_t>(std::min(words_log2, std::max(5, spare_log2)));
  return image;
}

bool lay_out_tiles(const Shape& shape, const Device& device, const Choice& choice, Plan& plan) {
  plan.tiling = {cut(shape, kDown, choice.down_rows, choice.splits),
                 cut(shape, kUp, choice.up_rows, 1)};
  // Divisor's range, and the grid's.
  const int64_t splits = plan.tiling[kDown].splits.value;
  if (plan.tiling[kDown].row_tiles * splits * splits > INT32_MAX) return false;
  plan.streamed = plan.family != Family::kShuffle && plan.cluster == 0 && splits == 1;
  const int partials_bytes =
      plan.cluster > 0 ? plan.group * plan.rank_pitch * sum_size_of(shape.factor_type) : 0;
  for (const Phase phase : {kDown, kUp}) {
    Tiling& tiling = plan.tiling[phase];
    tiling.vectors_offset = round_up(kGroupListBytes + partials_bytes, kLineBytes);
    if (plan.family == Family::kShuffle) {
      if (tiling.segment > longest_shuffle_segment(shape)) return false;
      lay_out_shuffle(shape, phase, tiling);
      if (tiling.shared_bytes > device.shared_per_block) return false;
    } else if (!lay_out_staged(shape, device, choice, phase, plan)) {
      return false;
    }
  }
  return true;
}

}  // namespace lowrank
