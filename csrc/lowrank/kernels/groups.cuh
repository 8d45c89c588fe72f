// Which factors and which vectors a block works on. A group has:
//   source(phase)      its factor
//   for_each_turn(f)   calls f(vectors) for each set of vectors that a task multiplies at once
//   scale(vector)      what multiplies the product
#pragma once

#include "lowrank/kernels/task.cuh"
#include "lowrank/kernels/terms.cuh"

namespace lowrank {

// blockIdx.z is the problem, and blockIdx.y a run of its vectors.
template <class T, int kVectors>
class PlainGroup {
 public:
  Place place;
  int64_t first_partial = 0;
  int64_t x_offset = 0;
  int64_t y_offset = 0;

  LOWRANK_DEVICE explicit PlainGroup(const Args& args) : args_(args) {
    if (LOWRANK_RARELY(args.batched)) {
      const int64_t number = args.first_z + blockIdx.z;
      place = place_of(args, number);
      first_partial = number * args.vectors;
      x_offset = place.offset(args.problem.x, 0);
      y_offset = place.offset(args.problem.y, 0);
    }
  }

  LOWRANK_DEVICE Source source(Phase phase) const {
    if (LOWRANK_RARELY(args_.batched)) return source_at<T>(args_, phase, place);
    return args_.phase[phase];
  }

  template <class Visit>
  LOWRANK_DEVICE void for_each_turn(Visit visit) const {
    if constexpr (kVectors == 1) return visit(Vectors{});
    const int first = static_cast<int>(blockIdx.y) * args_.group;
    visit(Vectors{first, min(int{args_.group}, args_.vectors - first)});
  }

  LOWRANK_DEVICE Sum<T> scale(int /*vector*/) const {
    if (LOWRANK_RARELY(args_.has_extra[kUp])) return scale_of<T>(args_.problem, 0);
    return static_cast<Sum<T>>(args_.scale);
  }

 private:
  const Args& args_;
};

// Each warp finds the block's vectors in the index for itself, so that nothing is sorted and the
// host never reads the index. blockIdx.z names a window of the index, and blockIdx.y a slot in it.
// With fewer pairs than vectors a slot is a pair, and the last is for the vectors without one.
// Otherwise a slot is a vector, and it serves that vector's pair unless an earlier one has the same.
template <class T>
class IndexedGroup {
 public:
  const Place place{};
  static constexpr int64_t first_partial = 0;
  static constexpr int64_t x_offset = 0;
  static constexpr int64_t y_offset = 0;

  LOWRANK_DEVICE IndexedGroup(const Args& args, const PairTable& table)
      : args_(args), first_(static_cast<int>(args.first_z + blockIdx.z) * kIndexWindow) {
    const int slot = static_cast<int>(blockIdx.y >> args.copies_log2);
    const int slots = static_cast<int>(gridDim.y >> args.copies_log2);
    const bool by_vector = slots == min(args.vectors, kIndexWindow);
    const int size = min(kIndexWindow, args.vectors - first_);
    const int pairs = static_cast<int>(args.problem.index.pairs);
    const auto valid = [&](int64_t value) {
      return static_cast<uint64_t>(value) < static_cast<uint64_t>(pairs) ? static_cast<int>(value) : kNoPair;
    };
    // A lane reads a run of entries, as few as cover the window.
    run_ = ceil_div(size, kWarpSize);
    int64_t entries[kLongestRun];
    const int64_t leader = by_vector ? entry(first_ + min(slot, size - 1)) : 0;
#pragma unroll
    for (int i = 0; i < kLongestRun; ++i) {
      if (i >= run_) break;
      entries[i] = entry(first_ + min(lane_id() * run_ + i, size - 1));
    }
    const int first_pair = static_cast<int>(table.first);
    pair_ = by_vector ? valid(leader) : slot == slots - 1 ? kNoPair : first_pair + slot;
    bool repeats = false;
#pragma unroll
    for (int i = 0; i < kLongestRun; ++i) {
      if (i >= run_) break;
      const int vector = lane_id() * run_ + i;
      const bool match = vector < size && valid(entries[i]) == pair_;
      const unsigned matches = __ballot_sync(kWholeWarp, match);
      matches_ |= unsigned{match} << i;
      position_ += __popc(matches & ((1U << lane_id()) - 1));
      count_ += __popc(matches);
      repeats |= match && vector < slot;
    }
    bool serves = !by_vector || (slot < size && __ballot_sync(kWholeWarp, repeats) == 0);
    if (pair_ == kNoPair) {
      serves &= first_pair == 0;
    } else if (table.count > 0) {
      serves &= pair_ >= first_pair && pair_ < first_pair + table.count;
      if (serves) listed_ = &table.pair[pair_ - first_pair];
    }
    if (!serves) count_ = 0;
  }

  LOWRANK_DEVICE Source source(Phase phase) const {
    Source source = source_at<T>(args_, phase, {0, max(pair_, 0)});
    int& rank = phase == kDown ? source.rows : source.depth;
    if (listed_) {
      const Pair::Factor& factor = listed_->factor[phase];
      source.data = static_cast<const char*>(factor.data);
      source.row_bytes = factor.row_stride * int64_t{sizeof(T)};
      source.col_bytes = factor.col_stride * int64_t{sizeof(T)};
      rank = static_cast<int>(listed_->rank);
    }
    if (pair_ == kNoPair) rank = 0;
    return source;
  }

  template <class Visit>
  LOWRANK_DEVICE void for_each_turn(Visit visit) const {
    const int size = args_.group;
    const int copies = 1 << args_.copies_log2;
    uint8_t* list = shared_at<uint8_t>(warp_id() * kTensorVectors);
#pragma unroll 1
    for (int start = (static_cast<int>(blockIdx.y) & (copies - 1)) * size; start < count_;
         start += copies * size) {
      int position = position_ - start;
#pragma unroll
      for (int i = 0; i < kLongestRun; ++i) {
        const bool match = (matches_ >> i & 1) != 0;
        if (match && position >= 0 && position < size) {
          list[position] = static_cast<uint8_t>(lane_id() * run_ + i);
        }
        position += match;
      }
      __syncwarp();
      visit(Vectors{first_, min(size, count_ - start), list});
      __syncthreads();
    }
  }

  // An index out of range cannot raise without stalling the stream, so its result is NaN.
  LOWRANK_DEVICE Sum<T> scale(int vector) const {
    if (pair_ == kNoPair) return entry(vector) == -1 ? 0 : static_cast<Sum<T>>(NAN);
    if (listed_ && listed_->rank == 0) return 0;
    return scale_of<T>(args_.problem, pair_) * static_cast<Sum<T>>(listed_ ? listed_->scale : 1);
  }

 private:
  static constexpr int kNoPair = -1;
  static constexpr int kLongestRun = kIndexWindow / kWarpSize;

  LOWRANK_DEVICE int64_t entry(int vector) const {
    const Index& index = args_.problem.index;
    if (LOWRANK_RARELY(index.repeat > 1)) vector /= static_cast<int>(index.repeat);
    if (index.is_64_bit) return static_cast<const int64_t*>(index.data)[vector * index.stride];
    return static_cast<const int32_t*>(index.data)[vector * index.stride];
  }

  const Args& args_;
  int first_;
  int run_;
  int pair_;
  int count_ = 0;
  int position_ = 0;      // Of this lane's first match, among all.
  unsigned matches_ = 0;  // A bit for each entry of this lane's run.
  const Pair* listed_ = nullptr;
};

}  // namespace lowrank
