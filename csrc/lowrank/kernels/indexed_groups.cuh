// The groups of an indexed product, as groups.cuh describes them. The host never reads the index.
#pragma once

#include "lowrank/kernels/groups.cuh"

namespace lowrank {

// The pair that a block serves, of a stack or of a list.
template <class T>
class IndexedPair {
 public:
  const Place place{};
  static constexpr int64_t first_partial = 0;
  static constexpr int64_t x_offset = 0;
  static constexpr int64_t y_offset = 0;

  LOWRANK_DEVICE Source source(const Args& args, Phase phase) const {
    Source source = args.phase[phase].source;
    int& rank = phase == kDown ? source.rows : source.depth;
    if (pair_ == kNoPair) {
      rank = 0;
    } else if (LOWRANK_RARELY(args.listed_pairs > 0)) {
      const Pair& pair = table_[pair_ - args.first_pair];
      source.data = static_cast<const char*>(pair.factor[phase].data);
      source.row_bytes = pair.factor[phase].row_stride * int64_t{sizeof(T)};
      source.col_bytes = pair.factor[phase].col_stride * int64_t{sizeof(T)};
      rank = static_cast<int>(pair.rank);
    } else {
      source.data += times(pair_, args.index.pair_bytes[phase]);
    }
    return source;
  }

  // An index out of range cannot raise without stalling the stream, so its result is NaN.
  LOWRANK_DEVICE Sum<T> scale(int vector) const {
    if (LOWRANK_RARELY(pair_ == kNoPair))
      return pair_of(load(vector)) == kNoPair ? 0 : static_cast<Sum<T>>(NAN);
    auto scale = static_cast<Sum<T>>(args_.scale);
    if (LOWRANK_RARELY(args_.has_extra[kUp])) scale = scale_of<T>(args_.problem, pair_);
    if (!LOWRANK_RARELY(args_.listed_pairs > 0)) return scale;
    const Pair& pair = table_[pair_ - args_.first_pair];
    return pair.rank == 0 ? 0 : scale * static_cast<Sum<T>>(pair.scale);
  }

 protected:
  static constexpr int kNoPair = -1;
  static constexpr int kOutOfRange = -2;

  LOWRANK_DEVICE IndexedPair(const Args& args, const PairTable& table)
      : args_(args), table_(table) {}

  // The two halves of a vector's entry.
  LOWRANK_DEVICE int2 load(int vector) const {
    const IndexArgs& index = args_.index;
    const uint64_t number = __umul64hi(static_cast<uint32_t>(2 * vector), index.reciprocal);
    const char* address = index.data + times(static_cast<int>(number), index.stride_bytes);
    return {*reinterpret_cast<const int*>(address),
            *reinterpret_cast<const int*>(address + index.high_offset)};
  }

  LOWRANK_DEVICE int pair_of(int2 entry) const {
    const auto [low, high] = entry;
    const bool fits = args_.index.high_offset == 0 || high == low >> 31;
    return fits && low >= kNoPair && low < args_.index.pairs ? low : kOutOfRange;
  }

  // A long list takes several launches, and the first also serves the vectors without a pair.
  LOWRANK_DEVICE bool is_in_this_launch() const {
    if (pair_ == kNoPair) return args_.first_pair == 0;
    return args_.listed_pairs == 0 || static_cast<unsigned>(pair_ - args_.first_pair) <
                                          static_cast<unsigned>(args_.listed_pairs);
  }

  const Args& args_;
  const PairTable& table_;
  int pair_ = kNoPair;
};

// blockIdx.y is a vector. Those that share a pair share its factors through L2.
template <class T>
class IndexedVector : public IndexedPair<T> {
 public:
  LOWRANK_DEVICE IndexedVector(const Args& args, const PairTable& table, const Team& team)
      : IndexedPair<T>(args, table) {
    const int2 entry = this->load(static_cast<int>(blockIdx.y));
    // Only now, or the index would wait behind B.
    if (team.first() == kDown) prefetch_b(args);
    this->pair_ = max(this->pair_of(entry), IndexedPair<T>::kNoPair);
  }

  template <class Visit>
  LOWRANK_DEVICE void for_each_turn(const Team& /*team*/, Phase /*phase*/, Visit visit) const {
    if (this->is_in_this_launch()) visit(Vectors{static_cast<int>(blockIdx.y)});
  }
};

// Each team finds its own vectors in the index, so that nothing is sorted. blockIdx.z names a
// window of the index, and blockIdx.y a slot in it. With fewer pairs than vectors a slot is a pair,
// and the last is for the vectors without one. Otherwise a slot is a vector, and it serves that
// vector's pair unless an earlier one has the same.
template <class T>
class IndexedGroup : public IndexedPair<T> {
  using Base = IndexedPair<T>;
  using Base::args_, Base::kNoPair, Base::load, Base::pair_, Base::pair_of;

 public:
  LOWRANK_DEVICE IndexedGroup(const Args& args, const PairTable& table, const Team& team)
      : Base(args, table),
        list_(shared_at<uint8_t>(kMailboxesBytes + team.first() * kGroupListBytes)) {
    const int slot = static_cast<int>(blockIdx.y >> args.index.copies_log2);
    const int slots = static_cast<int>(gridDim.y >> args.index.copies_log2);
    const bool by_vector = slots == min(args.vectors, kIndexWindow);
    const int last = min(kIndexWindow, args.vectors - first()) - 1;
    const int2 entries[] = {load(first() + min(thread_id(), last)),
                            load(first() + min(slot, last))};
    if (team.first() == kDown) prefetch_b(args);
    const int mine = pair_of(entries[0]);
    const int leader = pair_of(entries[1]);
    pair_ = by_vector ? max(leader, kNoPair) : slot == slots - 1 ? kNoPair : args.first_pair + slot;

    const bool match = thread_id() <= last && max(mine, kNoPair) == pair_;
    const unsigned matches = __ballot_sync(kWholeWarp, match);
    uint8_t* found = list_ + kIndexWindow;
    if (lane_id() == 0) found[warp_id()] = static_cast<uint8_t>(__popc(matches));
    team.sync(team.first());
    const uint64_t counts = *reinterpret_cast<uint64_t*>(found);
    const int before = sum_of_bytes(counts & ((uint64_t{1} << 8 * warp_id()) - 1));
    if (match)
      list_[before + __popc(matches & ((1U << lane_id()) - 1))] = static_cast<uint8_t>(thread_id());
    team.sync(team.first());

    const bool serves = this->is_in_this_launch() && (!by_vector || list_[0] == slot);
    count_ = serves ? sum_of_bytes(counts) : 0;
  }

  template <class Visit>
  LOWRANK_DEVICE void for_each_turn(const Team& team, Phase phase, Visit visit) const {
    const int size = args_.group;
    const int copies = 1 << args_.index.copies_log2;
    int start = (static_cast<int>(blockIdx.y) & (copies - 1)) * size;
    if (start >= count_) return;
#pragma unroll 1
    for (int turn = 0;; ++turn) {
      visit(Vectors{first(), min(size, count_ - start), list_ + start, turn});
      start += copies * size;
      if (!LOWRANK_RARELY(start < count_)) break;
      team.end_turn(phase);
    }
  }

 private:
  // Each byte is at most 32.
  static LOWRANK_DEVICE int sum_of_bytes(uint64_t bytes) {
    constexpr uint32_t kOnes = 0x01010101U;
    return static_cast<int>((static_cast<uint32_t>(bytes) * kOnes >> 24) +
                            (static_cast<uint32_t>(bytes >> 32) * kOnes >> 24));
  }

  LOWRANK_DEVICE int first() const {
    return static_cast<int>(args_.first_z + blockIdx.z) * kIndexWindow;
  }

  uint8_t* list_;
  int count_;
};

}  // namespace lowrank
