// How B X gets from the blocks that compute it to the blocks that need it.
#pragma once

#include "lowrank/kernels/task.cuh"

namespace lowrank {

// The waits of a kernel. Between arrive() and wait() a block issues its loads of A.
class Handoff {
 public:
  LOWRANK_DEVICE explicit Handoff(const Launch& launch) : launch_(launch) {}

  // Comes before the first access to global memory. The kernel that runs the down phase releases
  // its successor only once its own predecessor is done, so the successor may read all but B X at
  // once.
  LOWRANK_DEVICE void begin() const {
    if (launch_.first == kDown) ptx::await_previous_kernel();
    ptx::release_next_kernel();
  }

  LOWRANK_DEVICE void arrive() {
    if (launch_.barrier == Barrier::kGrid) token_ = ptx::grid_arrive();
    if (launch_.barrier == Barrier::kCluster) ptx::cluster_arrive();
  }

  LOWRANK_DEVICE void wait() {
    if (waited_) return;
    waited_ = true;
    if (launch_.barrier == Barrier::kKernel) {
      ptx::await_previous_kernel();
    } else if (launch_.barrier == Barrier::kCluster) {
      ptx::cluster_wait();
    } else if (launch_.barrier == Barrier::kGrid) {
      ptx::grid_wait(token_);
    } else {
      __syncthreads();
    }
  }

  // This block has read all that it needs of B X.
  LOWRANK_DEVICE void leave() const {
    if (launch_.barrier == Barrier::kCluster) ptx::cluster_arrive_relaxed();
  }

  // A block's shared memory must outlive its cluster's reads of it.
  LOWRANK_DEVICE void end() {
    if (launch_.barrier == Barrier::kCluster) ptx::cluster_wait();
    waited_ = false;
  }

 private:
  const Launch& launch_;
  ptx::GridToken token_{};
  bool waited_ = false;
};

// The splits' partial sums of B X: [problem][split][vector][rank] in scratch memory, or
// [vector][rank] in the shared memory of each block of a cluster.
template <class Value>
class Partials {
 public:
  LOWRANK_DEVICE Partials(const Args& args, int64_t problem, const Vectors& vectors)
      : plan_(args.plan), vectors_(vectors) {
    split_stride_ = args.problem.vectors * plan_.rank_pitch;
    scratch_ = static_cast<Value*>(args.scratch) + problem * splits() * split_stride_;
  }

  LOWRANK_DEVICE int splits() const { return plan_.tiling[kDown].splits.value; }

  LOWRANK_DEVICE Value* own(int split, int vector) const {
    if (plan_.cluster > 0) return shared_at<Value>(kGroupListBytes) + vector * plan_.rank_pitch;
    return scratch_ + split * split_stride_ + int64_t{vectors_[vector]} * plan_.rank_pitch;
  }

  LOWRANK_DEVICE const Value* any(int split, int vector) const {
    const Value* place = own(split, vector);
    if (plan_.cluster <= 1) return place;
    return reinterpret_cast<const Value*>(
        ptx::in_block(reinterpret_cast<const char*>(place), split));
  }

  // Sums the splits and calls store(vector, word, bits) for `words`
  // words of each vector, which are zero past the depth. A thread has kLoads loads in flight.
  template <int kLoads, class Store>
  LOWRANK_DEVICE void gather(int depth, int words, Store store) const {
    const int words_log2 = 32 - __clz(words - 1);
    if ((vectors_.count << words_log2 << plan_.gather_log2) <= kThreads) {
      gather_by<1, kLoads>(depth, words, words_log2, store);
    } else {
      gather_by<kLoads / 2, 2>(depth, words, words_log2, store);
    }
  }

 private:
  template <int kWords, int kSplits, class Store>
  LOWRANK_DEVICE void gather_by(int depth, int words, int words_log2,
                                Store store) const {
    constexpr int kValues = kPerWord<Value>;
    const int sharers = 1 << plan_.gather_log2;
    const int per_warp = kWarpSize >> plan_.gather_log2;
    const int per_block = kThreads >> plan_.gather_log2;
    const int sharer = lane_id() >> (5 - plan_.gather_log2);
    const int items = vectors_.count << words_log2;
    const int word_mask = (1 << words_log2) - 1;
#pragma unroll 1
    for (int base = warp_id() * per_warp; base < items; base += kWords * per_block) {
      const int first = base + (lane_id() & (per_warp - 1));
      Value sum[kWords][kValues] = {};
#pragma unroll 1
      for (int split = sharer; split < splits(); split += kSplits * sharers) {
        uint4 loaded[kWords][kSplits] = {};
#pragma unroll
        for (int i = 0; i < kWords; ++i) {
          const int item = first + i * per_block;
          const int at = (item & word_mask) * kValues;
#pragma unroll
          for (int j = 0; j < kSplits; ++j) {
            if (item < items && at < depth && split + j * sharers < splits()) {
              loaded[i][j] =
                  ptx::load_fresh(any(split + j * sharers, item >> words_log2) + at);
            }
          }
        }
#pragma unroll
        for (int i = 0; i < kWords * kSplits; ++i) {
          Value values[kValues];
          unpack<Value>(loaded[i / kSplits][i % kSplits], values);
#pragma unroll
          for (int e = 0; e < kValues; ++e) sum[i / kSplits][e] += values[e];
        }
      }
#pragma unroll 1
      for (int bit = per_warp; bit < kWarpSize; bit *= 2) {
#pragma unroll
        for (int i = 0; i < kWords * kValues; ++i) {
          Value& value = sum[i / kValues][i % kValues];
          value += __shfl_xor_sync(kWholeWarp, value, bit);
        }
      }
#pragma unroll
      for (int i = 0; i < kWords; ++i) {
        const int item = first + i * per_block;
        const int word = item & word_mask;
#pragma unroll
        for (int e = 0; e < kValues; ++e) sum[i][e] = word * kValues + e < depth ? sum[i][e] : 0;
        if (sharer == 0 && item < items && word < words) {
          store(item >> words_log2, word, pack(sum[i]));
        }
      }
    }
  }

  const Plan& plan_;
  Vectors vectors_;
  Value* scratch_;
  int64_t split_stride_;
};

}  // namespace lowrank
