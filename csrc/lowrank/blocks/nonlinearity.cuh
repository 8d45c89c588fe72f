// What `bottleneck` does between the factors. It needs the whole sums of B X, and works in float32.
#pragma once

#include "lowrank/blocks/epilogue.cuh"
#include "lowrank/blocks/nonlinearity_layout.h"
#include "lowrank/blocks/thread_sums.cuh"

namespace lowrank {

// With one branch for all values, their instructions overlap.
template <int kCount>
LOWRANK_DEVICE void activate(Activation activation, float (&values)[kCount]) {
  const auto apply = [&](auto function) {
#pragma unroll
    for (float& value : values) value = function(value);
  };
  if (activation <= Activation::kRelu) {
    apply([&](float value) { return activation == Activation::kRelu && value < 0 ? 0 : value; });
  } else if (activation == Activation::kGelu) {
    apply([](float value) { return 0.5F * value * (1 + erff(value * 0.70710678F)); });
  } else if (activation == Activation::kTanh) {
    apply([](float value) { return tanhf(value); });
  } else {
    apply([&](float value) {
      return __fdividef(activation == Activation::kSilu ? value : 1, 1 + expf(-value));
    });
  }
}

// What a rank's sum needs: its element of the bias, and of the norm's weight.
struct alignas(8) RankOperands {
  float bias = 0;
  float weight = 1;

  // Each operand's loads are in flight together, since they wait behind a factor's.
  template <int kCount>
  static LOWRANK_DEVICE void load(const Nonlinearity& function, const int (&ranks)[kCount],
                                  RankOperands (&all)[kCount]) {
    const auto weights = read_rows<float>(function.norm_weight, {}, ranks);
    const auto biases = read_rows<float>(function.bias, {}, ranks);
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      all[i] = {biases.values[i], function.norm_weight.data != nullptr ? weights.values[i] : 1};
  }

  // Asks L2 for that rank's.
  static LOWRANK_DEVICE void prefetch(const Nonlinearity& function, int rank) {
    for (const Matrix* operand : {&function.bias, &function.norm_weight}) {
      if (operand->data == nullptr) continue;
      ptx::prefetch_l2(static_cast<const char*>(operand->data) +
                       times(rank, operand->row_stride * size_of(operand->type)));
    }
  }

  LOWRANK_DEVICE float before_norm(const Nonlinearity& function, float sum) const {
    return function.scale * sum + bias;
  }

  // `factor` is that of the vector's norm.
  LOWRANK_DEVICE float before_activation(const Nonlinearity& function, float sum,
                                         float factor = 1) const {
    return before_norm(function, sum) * factor * weight;
  }
};

LOWRANK_DEVICE bool has_norm(const Nonlinearity& function) {
  return function.norm_weight.data != nullptr;
}

LOWRANK_DEVICE float norm_factor(const Nonlinearity& function, float squares, int ranks) {
  return rsqrtf(squares / static_cast<float>(ranks) + function.eps);
}

// For a block of kThreads threads that has the sums in shared memory. A norm needs all ranks. A
// thread reads kAtOnce elements before it writes the first, which the compiler would not dare.
template <int kThreads, int kAtOnce>
class BlockNonlinearity {
 public:
  // It takes nonlinearity_bytes() of shared memory from that offset on.
  LOWRANK_DEVICE BlockNonlinearity(const Nonlinearity& function, int offset, int ranks)
      : function_(function),
        operands_(shared_at<RankOperands>(offset + kWarpSquaresBytes)),
        ranks_(ranks) {
    static_assert(kThreads / kWarpSize * sizeof(float) <= kWarpSquaresBytes);
  }

  // A barrier must follow.
  LOWRANK_DEVICE void load_operands(int first_rank) const {
    const int thread = fresh_thread_id();
    constexpr int kRanksPerSector = 8;
    // Before Hopper, some kernels have no register for this.
    if (const int rank = 2 * kThreads + kRanksPerSector * thread;
        ptx::kHasClusters && rank < ranks_)
      RankOperands::prefetch(function_, first_rank + rank);
#pragma unroll 1
    for (int rank = thread; rank < ranks_; rank += 2 * kThreads) {
      RankOperands two[2];
      RankOperands::load(function_,
                         {first_rank + rank, first_rank + min(rank + kThreads, ranks_ - 1)}, two);
      operands_[rank] = two[0];
      if (rank + kThreads < ranks_) operands_[rank + kThreads] = two[1];
    }
  }

  // Calls put(slot, rank, result) for each element of the vectors at sums_of(slot). It may
  // overwrite that element. Several warps share a vector if there are few.
  LOWRANK_DEVICE void apply(int vectors, auto sums_of, auto put, auto barrier) const {
    const int threads_log2 = max(5, floor_log2(kThreads) - (32 - __clz(vectors - 1)));
    const int thread = fresh_thread_id();
    const int own = thread & ((1 << threads_log2) - 1);
#pragma unroll 1
    for (int first = 0; first < vectors; first += kThreads >> threads_log2) {
      const int slot = first + (thread >> threads_log2);
      const float* sums = sums_of(min(slot, vectors - 1));
      const int end = slot < vectors ? ranks_ : 0;
      float factor = 1;
      if (has_norm(function_)) {
        float squares = 0;
#pragma unroll 2
        for (int rank = own; rank < end; rank += 1 << threads_log2) {
          const float value = operands_[rank].before_norm(function_, sums[rank]);
          squares += value * value;
        }
        factor = norm_factor(function_, sum_over_vector(squares, threads_log2, barrier), ranks_);
      }
#pragma unroll 1
      for (int start = own; start < end; start += kAtOnce << threads_log2) {
        const auto rank_of = [&](int i) { return start + (i << threads_log2); };
        float values[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          const int rank = rank_of(i) < end ? rank_of(i) : start;
          values[i] = operands_[rank].before_activation(function_, sums[rank], factor);
        }
        activate(function_.activation, values);
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          if (rank_of(i) < end) put(slot, rank_of(i), values[i]);
        }
      }
    }
  }

 private:
  // A block whose warps share vectors does this only once.
  LOWRANK_DEVICE float sum_over_vector(float value, int threads_log2, auto barrier) const {
    float* by_warp = reinterpret_cast<float*>(operands_) - kWarpSquaresBytes / sizeof(float);
    return sum_over_warps(value, 1 << (threads_log2 - 5), by_warp, barrier);
  }

  const Nonlinearity& function_;
  RankOperands* operands_;
  int ranks_;
};

// A launch that does nothing else: one or more warps take each vector of B X from global memory.
struct NonlinearityParams {
  static constexpr int kThreads = 256;
  static constexpr int kEach = 4;  // A thread holds so many elements.
  static constexpr int kSharedBytes = kWarpSquaresBytes;

  Nonlinearity function;
  const float* sums;  // Contiguous: (vectors, ranks).
  int vectors;
  int ranks;
  int lanes_log2 = floor_log2(power_of_2_within(ranks, kWarpSize, kThreads));  // Of a vector.

  constexpr int blocks() const { return ceil_div(vectors, kThreads >> lanes_log2); }

  // Calls put(vector, rank, result), which may overwrite that sum.
  LOWRANK_DEVICE void run(auto put) const {
    const int vector =
        static_cast<int>(blockIdx.x) * (kThreads >> lanes_log2) + (thread_id() >> lanes_log2);
    const int lane = thread_id() & ((1 << lanes_log2) - 1);
    const int end = vector < vectors ? ranks : 0;
    const int step = kEach << lanes_log2;
    if (lane * kEach < end) RankOperands::prefetch(function, lane * kEach);
    ptx::griddepcontrol_wait();
    float values[kEach];
    RankOperands operands[kEach];
    const auto load = [&](int first) {
      int own[kEach];
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        own[i] = min(first + (i << lanes_log2), ranks - 1);
        values[i] = first + (i << lanes_log2) < end ? sums[times(vector, ranks) + own[i]] : 0;
      }
      RankOperands::load(function, own, operands);
    };
    float factor = 1;
    if (has_norm(function)) {
      float squares = 0;
#pragma unroll 1
      for (int first = lane; first < end; first += step) {
        load(first);
#pragma unroll
        for (int i = 0; i < kEach; ++i) {
          const float value = operands[i].before_norm(function, values[i]);
          if (first + (i << lanes_log2) < end) squares += value * value;
        }
      }
      squares = sum_over_warps(squares, 1 << (lanes_log2 - 5), shared_at<float>(0),
                               [] { __syncthreads(); });
      factor = norm_factor(function, squares, ranks);
    }
#pragma unroll 1
    for (int first = lane; first < end; first += step) {
      if (!has_norm(function) || ranks > step) load(first);
#pragma unroll
      for (int i = 0; i < kEach; ++i)
        values[i] = operands[i].before_activation(function, values[i], factor);
      activate(function.activation, values);
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        if (const int rank = first + (i << lanes_log2); rank < end) put(vector, rank, values[i]);
      }
    }
  }
};

}  // namespace lowrank
