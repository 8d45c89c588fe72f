// Which factors and which vectors a block of a staged kernel works on. With an index, each block
// finds its own vectors, so that nothing is sorted and the host never reads the index.
#pragma once

#include "lowrank/kernels/epilogue.cuh"

namespace lowrank {

struct Group {
  Place place;
  int64_t problem = 0;
  int pair = 0;        // kNoPair gathers the vectors that have no product.
  int rank = 0;
  int first = 0;       // The vector from which `listed` counts.
  int count = 0;
  int first_turn = 0;  // A turn is plan.group vectors.
  int turn_step = 1;
  const uint8_t* listed = nullptr;
  const Pair* entry = nullptr;  // Of a list.

  static constexpr int kNoPair = -1;

  LOWRANK_DEVICE Vectors vectors(int turn, int group) const {
    const int start = turn * group;
    const int size = min(group, count - start);
    return listed ? Vectors{first, size, listed + start} : Vectors{start, size};
  }

  template <class T>
  LOWRANK_DEVICE Pair::Factor factor(const Args& args, Phase phase) const {
    if (entry) return entry->factor[phase];
    return factor_at<T>(args.problem.factor[phase], listed ? Place{0, pair} : place);
  }
};

LOWRANK_DEVICE int64_t index_of(const Index& index, int vector) {
  const int entry = index.repeat == 1 ? vector : vector / static_cast<int>(index.repeat);
  if (index.is_64_bit) return static_cast<const int64_t*>(index.data)[entry * index.stride];
  return static_cast<const int32_t*>(index.data)[entry * index.stride];
}

LOWRANK_DEVICE int pair_of(const Index& index, int vector) {
  const int64_t value = index_of(index, vector);
  return value >= 0 && value < index.pairs ? static_cast<int>(value) : Group::kNoPair;
}

LOWRANK_DEVICE Group plain_group(const Args& args) {
  Group group;
  group.problem = args.first_z + blockIdx.z;
  group.place = place_of(args, group.problem);
  group.rank = static_cast<int>(args.problem.k);
  group.count = static_cast<int>(args.problem.vectors);
  group.first_turn = static_cast<int>(blockIdx.y);
  group.turn_step = static_cast<int>(gridDim.y);
  return group;
}

// blockIdx.z names a window of the index, and blockIdx.y a slot in it. With fewer pairs than
// vectors a slot is a pair, and the last is for vectors without one. Otherwise a slot is a vector,
// and it serves that vector's pair unless an earlier vector has the same.
LOWRANK_DEVICE Group indexed_group(const Args& args, const PairTable& table) {
  const Index& index = args.problem.index;
  const int copies = 1 << args.plan.copies_log2;
  const int slot = static_cast<int>(blockIdx.y) >> args.plan.copies_log2;
  const int slots = static_cast<int>(gridDim.y) >> args.plan.copies_log2;
  const bool by_vector = slots == min(static_cast<int>(args.problem.vectors), kIndexWindow);
  Group group;
  group.first = static_cast<int>(args.first_z + blockIdx.z) * kIndexWindow;
  group.first_turn = static_cast<int>(blockIdx.y) & (copies - 1);
  group.turn_step = copies;
  const int size = min(kIndexWindow, static_cast<int>(args.problem.vectors) - group.first);
  const int mine = pair_of(index, group.first + min(thread_id(), size - 1));
  if (by_vector) {
    group.pair = pair_of(index, group.first + min(slot, size - 1));
  } else {
    group.pair = slot == slots - 1 ? Group::kNoPair : static_cast<int>(table.first) + slot;
  }

  uint8_t* listed = shared_at<uint8_t>(0);
  int* found = shared_at<int>(kIndexWindow);
  const bool match = thread_id() < size && mine == group.pair;
  const unsigned matches = __ballot_sync(kWholeWarp, match);
  if (lane_id() == 0) found[warp_id()] = __popc(matches);
  __syncthreads();
  int position = __popc(matches & ((1U << lane_id()) - 1));
#pragma unroll
  for (int warp = 0; warp < kThreads / kWarpSize; ++warp) {
    position += warp < warp_id() ? found[warp] : 0;
    group.count += found[warp];
  }
  if (match) listed[position] = static_cast<uint8_t>(thread_id());
  __syncthreads();
  group.listed = listed;

  bool serves = !by_vector || listed[0] == slot;
  if (group.pair == Group::kNoPair) {
    serves &= table.first == 0;
  } else if (table.count == 0) {
    serves &= group.pair < index.pairs;
    group.rank = static_cast<int>(args.problem.k);
  } else if (group.pair >= table.first && group.pair < table.first + table.count) {
    group.entry = &table.pair[group.pair - table.first];
    group.rank = static_cast<int>(group.entry->rank);
  } else {
    serves = false;
  }
  if (!serves) group.count = 0;
  return group;
}

}  // namespace lowrank
