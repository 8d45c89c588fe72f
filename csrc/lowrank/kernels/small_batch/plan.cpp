#include <algorithm>

#include "lowrank/blocks/tuning.h"
#include "lowrank/kernels/small_batch/family.h"

namespace lowrank::small_batch {
namespace {

// In microseconds, unless they are shares or say otherwise.
struct Costs {
  double addend;          // The time for one addend of a thread's sum.
  double other_launches;  // What the other families' launches cost.
  double other_block;
};

constexpr Tuning<Costs> kTunings[] = {
    {90, "H100", {.addend = 0.05, .other_launches = 5, .other_block = 0.5}}};

SharedLayout shared_layout(int problems, int bytes, bool aligned) {
  // A matrix that is not aligned spills into a chunk at each end, and its pitch grows by up to one.
  const int chunks = ceil_div(bytes, kChunkBytes) + (aligned ? 0 : 2);
  SharedLayout layout;
  layout.pitch = (chunks | 1) * kChunkBytes;  // Odd, to spread the problems over the banks.
  layout.bytes = problems * (layout.pitch + (aligned ? 0 : kChunkBytes));
  const int spare_log2 = floor_log2(kThreads) - ceil_log2(problems);
  layout.lanes_log2 =
      static_cast<uint8_t>(std::min<int>(ceil_log2(chunks), std::max(3, spare_log2)));
  return layout;
}

// One thread adds up a whole row, which loses where rows are long and few. The other ways take a
// block or two for each problem.
bool has_too_long_sums(const Shape& shape, const Device& device, const Plan& plan) {
  const Costs& costs = tuned_for(device, kTunings);
  const int64_t resident =
      int64_t{plan.problems} * device.sms * device.blocks_per_sm(plan.shared_bytes);
  const auto addends = static_cast<double>(ceil_div(shape.batch, resident) * (shape.m + shape.k));
  return addends * costs.addend >
         costs.other_launches + costs.other_block * static_cast<double>(shape.batch) / device.sms;
}

}  // namespace

std::optional<Plan> Family::plan(const Shape& shape, const Device& device) {
  // Beyond this a problem gives a block of the gemv kernels enough to do.
  constexpr int64_t kMaxProblemBytes = int64_t{20} << 10;
  // Six or more blocks fit an SM, so some are always loading.
  constexpr int kBlockBytes = 36 << 10;
  constexpr int kBlocksToFillAnSm = 4;
  if (shape.indexed || !shape.is_one_product() || shape.batch < 2 || !shape.flat_batch ||
      shape.factor_type != shape.vector_type) {
    return std::nullopt;
  }
  const int size = size_of(shape.factor_type);
  const int acc_size = acc_size_of(shape.factor_type);
  const std::array<Layout, 3> operands{shape.factor[kDown], shape.factor[kUp], shape.x};
  int64_t bytes = (shape.k * acc_size + shape.n * size) * shape.vectors;
  for (const Layout& operand : operands) bytes += operand.span * size;
  if (bytes > kMaxProblemBytes || std::max(shape.n, shape.m) * shape.k > kMaxProblemBytes) {
    return std::nullopt;
  }

  Plan plan;
  const int width = shape.vectors == 1 ? 1 : kTile;
  plan.instance = static_cast<int>(std::ranges::find_if(kInstances,
                                                        [&](const Instance& one) {
                                                          return one.type == shape.factor_type &&
                                                                 one.vectors == width;
                                                        }) -
                                   kInstances.begin());
  plan.vector_tiles = Divisor(ceil_div(static_cast<int>(shape.vectors), width));
  for (const Phase phase : {kDown, kUp}) {
    plan.row_tiles[phase] = Divisor(ceil_div(static_cast<int>(shape.rows(phase)), kTile));
  }
  // An odd number of fragments from one problem to the next spreads the problems over the banks.
  plan.t_pitch = (static_cast<int>(shape.k) * plan.vector_tiles.value | 1) * width;
  const auto lay_out = [&](int problems) {
    plan.problems = problems;
    plan.shared_bytes = problems * plan.t_pitch * acc_size;
    for (size_t i = 0; i < operands.size(); ++i) {
      plan.layout[i] = shared_layout(problems, static_cast<int>(operands[i].span) * size,
                                     operands[i].problems_aligned);
      plan.shared_bytes += plan.layout[i].bytes;
    }
  };
  lay_out(1);
  if (plan.shared_bytes > device.shared_per_block) return std::nullopt;
  const int64_t even = ceil_div(shape.batch, int64_t{device.sms} * kBlocksToFillAnSm);
  const int64_t problems = std::clamp<int64_t>(kBlockBytes / plan.shared_bytes, 1, even);
  lay_out(static_cast<int>(std::bit_floor(static_cast<uint64_t>(problems))));
  return has_too_long_sums(shape, device, plan) ? std::nullopt : std::optional(plan);
}

}  // namespace lowrank::small_batch
