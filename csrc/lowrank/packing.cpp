#include "lowrank/packing.h"

#include <algorithm>

namespace lowrank {
namespace {

Image image_of(int problems, int bytes, bool aligned) {
  // A matrix that is not aligned spills into a word at each end, and its pitch grows by up to one.
  const int words = ceil_div(bytes, kWordBytes) + (aligned ? 0 : 2);
  Image image;
  image.pitch = (words | 1) * kWordBytes;  // Odd, to spread the problems over the banks.
  image.bytes = problems * (image.pitch + (aligned ? 0 : kWordBytes));
  const int spare_log2 = floor_log2(kSmallThreads) - ceil_log2(problems);
  image.lanes_log2 = static_cast<uint8_t>(std::min<int>(ceil_log2(words), std::max(3, spare_log2)));
  return image;
}

}  // namespace

std::optional<Plan> small_batch_plan(const Shape& shape, const Device& device) {
  // Beyond this a problem gives a block of the tiled kernels enough to do.
  constexpr int64_t kMostProblemBytes = int64_t{20} << 10;
  // Six or more blocks fit an SM, so some are always loading.
  constexpr int kBlockBytes = 36 << 10;
  constexpr int kBlocksToFillAnSm = 4;
  if (shape.indexed || shape.batch < 2 || shape.batch > kMaxExtent || !shape.flat_batch ||
      shape.factor_type != shape.vector_type) {
    return std::nullopt;
  }
  const int size = size_of(shape.factor_type);
  const int sum_size = sum_size_of(shape.factor_type);
  const std::array<Layout, 3> operands{shape.factor[kDown], shape.factor[kUp], shape.x};
  int64_t bytes = (shape.k * sum_size + shape.n * size) * shape.vectors;
  for (const Layout& operand : operands) bytes += operand.span * size;
  if (bytes > kMostProblemBytes || std::max(shape.n, shape.m) * shape.k > kMostProblemBytes) {
    return std::nullopt;
  }

  Plan plan{Family::kSmallBatch};
  Packing& packing = plan.packing;
  const int width = shape.vectors == 1 ? 1 : kSmallTile;
  packing.vector_tiles = Divisor(ceil_div(static_cast<int>(shape.vectors), width));
  for (const Phase phase : {kDown, kUp}) {
    packing.row_tiles[phase] = Divisor(ceil_div(static_cast<int>(shape.rows(phase)), kSmallTile));
  }
  // An odd number of runs from one problem to the next spreads the problems over the banks.
  packing.middle_pitch = (static_cast<int>(shape.k) * packing.vector_tiles.value | 1) * width;
  const auto lay_out = [&](int problems) {
    packing.problems = problems;
    plan.shared_bytes = problems * packing.middle_pitch * sum_size;
    for (size_t i = 0; i < operands.size(); ++i) {
      packing.image[i] = image_of(problems, static_cast<int>(operands[i].span) * size,
                                  operands[i].problems_aligned);
      plan.shared_bytes += packing.image[i].bytes;
    }
  };
  lay_out(1);
  if (plan.shared_bytes > device.shared_per_block) return std::nullopt;
  const int64_t spread = ceil_div(shape.batch, int64_t{device.sms} * kBlocksToFillAnSm);
  const int64_t problems = std::clamp<int64_t>(kBlockBytes / plan.shared_bytes, 1, spread);
  lay_out(static_cast<int>(std::bit_floor(static_cast<uint64_t>(problems))));
  return plan;
}

}  // namespace lowrank
