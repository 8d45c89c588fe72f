#include "lowrank/tiling.h"

#include <algorithm>
#include <limits>

namespace lowrank {
namespace {

constexpr int kWarpLog2 = 5;
constexpr int kWarpsLog2 = kThreadsLog2 - kWarpLog2;
constexpr int kMaxSums = 2048;  // That a row walk leaves for one vector.
// A quad of lanes reads a word each, and a warp 8 quads.
constexpr int kQuad = 4;
constexpr int kSlabRows = 16;

int per_word(const Shape& shape) { return kWordBytes / size_of(shape.factor_type); }

// After how many lines a line begins at the same place within a word.
uint8_t period_log2(const Shape& shape, Phase phase) {
  const auto bytes =
      static_cast<uint64_t>(shape.factor[phase].line_stride * size_of(shape.factor_type));
  return static_cast<uint8_t>(floor_log2(kWordBytes) - std::countr_zero(bytes | kWordBytes));
}

bool is_ragged(const Shape& shape, Phase phase) {
  const Layout& factor = shape.factor[phase];
  const bool whole_words = shape.depth(phase) % per_word(shape) == 0;
  if (!factor.depth_major && !(factor.aligned && whole_words)) return true;
  const Layout& x = shape.x;
  return phase == kDown && !(x.contiguous && x.aligned && !x.depth_major && whole_words &&
                             shape.vector_type == shape.factor_type);
}

int row_words(const Shape& shape, const Tiling& tiling, Phase phase) {
  const int lead = shape.factor[phase].aligned ? 0 : per_word(shape) - 1;
  return std::max(1, ceil_div(tiling.segment + lead, per_word(shape)));
}

// The walk, and the threads along a row, that take a thread the fewest cycles.
void choose_row_walk(const Shape& shape, const Plan& plan, Phase phase, Tiling& tiling) {
  const bool tensor = plan.family == Family::kTensorCore;
  const int words = row_words(shape, tiling, phase);
  // On the ordinary cores a team reads at least a cache line of a row, or the whole row.
  const int widest = tensor ? kWarpsLog2 : std::min<int>(kThreadsLog2, ceil_log2(words));
  const int in_flight = words_in_flight(plan.family, shape.indexed);
  Tiling best = tiling;
  int64_t least = std::numeric_limits<int64_t>::max();
  for (int width = tensor ? 0 : std::min(widest, 3); width <= widest; ++width) {
    tiling.lanes_log2 = static_cast<uint8_t>(width);
    tiling.parts_log2 = static_cast<uint8_t>(tensor ? width : std::max(0, width - kWarpLog2));
    const int most_sums = plan.family == Family::kShuffle ? kMaxSums : kMaxSums / 4;
    if (tiling.parts_log2 > 0 && tiling.tile_rows << tiling.parts_log2 > most_sums) break;
    for (const Walk walk : {Walk::kOneRow, Walk::kFewRows, Walk::kManyRows}) {
      if (walk == Walk::kManyRows && plan.family != Family::kShuffle) break;
      if (tensor && walk == Walk::kFewRows &&
          words > walk_shape(walk, true, in_flight).words * kQuad << width)
        break;
      tiling.walk = walk;
      const WalkWork work = walk_work(shape, plan, phase, tiling);
      if (work.rounds > 1 && is_one_round(walk, plan.family == Family::kShuffle)) continue;
      // Cycles for a round of loads, for a word's instructions, and for a step of the sums.
      const int64_t cycles = work.rounds * 700 + work.words * 50 + work.steps * 30;
      if (cycles < least) {
        least = cycles;
        best = tiling;
      }
    }
  }
  tiling = best;
}

// A column that is not aligned spills into one more word.
void choose_column_walk(const Shape& shape, const Plan& plan, Phase phase, Tiling& tiling) {
  const int words = tiling.tile_rows / per_word(shape) + (shape.factor[phase].aligned ? 0 : 1);
  const int warp_words_log2 = plan.family == Family::kTensorCore ? 3 : kWarpLog2;
  tiling.walk = Walk::kColumns;
  tiling.lanes_log2 = ceil_log2(words);
  tiling.parts_log2 =
      static_cast<uint8_t>(kWarpsLog2 - std::max(0, tiling.lanes_log2 - warp_words_log2));
}

// The least pitch of at least `bytes` that is an odd multiple of `stagger`.
int staggered(int bytes, int stagger) { return round_up(bytes + stagger, 2 * stagger) - stagger; }

}  // namespace

RowLimits row_limits(const Shape& shape, Family family, Phase phase) {
  const Layout& layout = shape.factor[phase];
  const bool tensor = family == Family::kTensorCore;
  if (!layout.depth_major) {
    const int most = family == Family::kShuffle ? kMaxSums : tensor ? kMaxSums / 4 : kMaxSums / 2;
    return {tensor ? 8 : family == Family::kShuffle ? 1 : 4, most, period_log2(shape, phase)};
  }
  // The warps that share the columns must be a period or more, so only the rest share the rows.
  const int words = (tensor ? 8 : kWarpSize) * kWarps >> period_log2(shape, phase);
  if (!layout.aligned) return {per_word(shape), (words - 1) * per_word(shape)};
  // A column's piece is at least a 32-byte sector, or the whole column.
  return {per_word(shape) * (shape.rows(phase) > per_word(shape) ? 2 : 1), words * per_word(shape)};
}

WalkWork walk_work(const Shape& shape, const Plan& plan, Phase phase, const Tiling& tiling) {
  const bool tensor = plan.family == Family::kTensorCore;
  const WalkShape held =
      walk_shape(tiling.walk, tensor, words_in_flight(plan.family, shape.indexed));
  const int vectors = plan.family == Family::kShuffle ? 1 : round_up(plan.group, kFewVectors);
  const int warp_steps = std::min<int>(tiling.lanes_log2, kWarpLog2);
  if (tiling.walk == Walk::kColumns) {
    const int teams = tensor ? kQuad << tiling.parts_log2 : kThreads >> tiling.lanes_log2;
    const int words = ceil_div(tiling.segment, teams);
    return {ceil_div(words, held.words), round_up(words, 4),
            tensor ? 16 : kWarpLog2 - warp_steps + per_word(shape) * vectors};
  }
  const int lanes = tensor ? kQuad << tiling.parts_log2 : 1 << tiling.lanes_log2;
  const int pass_rows = tensor ? kSlabRows * kWarps >> tiling.parts_log2 : kThreads / lanes;
  const int words = ceil_div(row_words(shape, tiling, phase), lanes);
  const int rows = ceil_div<int>(tiling.tile_rows, pass_rows);
  const int64_t passes = ceil_div(rows, held.rows);
  const int64_t rounds = passes * ceil_div(words, held.words);
  if (tensor) return {rounds, int64_t{2} * rows * words, 4 * rows + tiling.parts_log2};
  return {rounds, passes * words * held.rows, passes * (warp_steps + held.rows * vectors - 1)};
}

std::optional<Tiling> tile(const Shape& shape, const Device& device, const Plan& plan, Phase phase,
                           const Cut& cut, int offset) {
  const auto [tile_rows, splits, peers] = cut;
  const int size = size_of(shape.factor_type);
  const int sum_size = sum_size_of(shape.factor_type);
  const int weight_size = phase == kDown ? size : sum_size;
  const int64_t even = ceil_div<int64_t>(shape.depth(phase), splits);
  const int line = kLineBytes / size;
  const int64_t segment =
      splits == 1 ? even
                  : round_up<int64_t>(even, even >= int64_t{4} * line ? line : per_word(shape));
  if (segment * weight_size * plan.group > device.shared_per_block) return std::nullopt;

  Tiling tiling;
  tiling.tile_rows = static_cast<int16_t>(tile_rows);
  tiling.period_log2 = row_limits(shape, plan.family, phase).period_log2;
  const int64_t tiles = ceil_div<int64_t>(shape.rows(phase), tile_rows << tiling.period_log2);
  if ((tiles << tiling.period_log2) * splits > kMaxExtent) return std::nullopt;
  tiling.row_tiles = static_cast<int>(std::max<int64_t>(1, tiles)) << tiling.period_log2;
  tiling.segment = static_cast<int>(segment);
  tiling.splits_log2 = floor_log2(splits);
  tiling.peers_log2 = floor_log2(peers);
  tiling.share_log2 = ceil_log2(std::max(4, ceil_div(tile_rows, peers)));
  tiling.ragged = is_ragged(shape, phase);
  if (shape.factor[phase].depth_major) {
    choose_column_walk(shape, plan, phase, tiling);
  } else {
    choose_row_walk(shape, plan, phase, tiling);
  }

  // A shift and the zeros after the end take up to a word of the factor each. The staggers keep the
  // vectors that a warp reads or writes together in different banks.
  const bool by_quads =
      plan.family == Family::kTensorCore && phase == kDown && tiling.walk != Walk::kColumns;
  const int vector_bytes =
      (tiling.segment + (tiling.ragged ? 2 * per_word(shape) : 0)) * weight_size;
  tiling.vector_pitch = staggered(vector_bytes, by_quads ? kQuad * kWordBytes : kWordBytes);
  tiling.sums_pitch = static_cast<int16_t>(staggered(tile_rows, 4));
  tiling.vectors_offset = offset;
  tiling.sums_offset = offset + plan.group * tiling.vector_pitch;
  return tiling;
}

int shared_end(const Shape& shape, const Plan& plan, const Tiling& tiling) {
  // The last part holds what the epilogue combines with the total.
  const int own = tiling.sums_pitch << tiling.parts_log2;
  const int rest = tiling.peers_log2 == 0 ? tiling.sums_pitch
                                          : ((1 << tiling.peers_log2) + 1) * tiling.shares_pitch();
  return tiling.sums_offset + plan.group * (own + rest) * sum_size_of(shape.factor_type);
}

}  // namespace lowrank
