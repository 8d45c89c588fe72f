// Walks on the tensor cores, for half-precision factors. The factor is mma's 16-row operand and
// the vectors are its 8 columns. The order of rows and of depths within an instruction is free, so
// the words go in as they were loaded. B X goes in as TF32, which holds both half types exactly
// and has float32's range.
#pragma once

#include "lowrank/kernels/walk.cuh"

namespace lowrank {

// In mma's layout a quad of lanes shares a row of the factor and a vector.
LOWRANK_DEVICE int quad_id() { return lane_id() / 4; }
LOWRANK_DEVICE int lane_in_quad() { return lane_id() % 4; }

// The sums of 16 rows, for kOctets times 8 vectors.
template <int kOctets>
class SlabSums {
 public:
  // weights(octet) gives the two registers of those vectors.
  template <class Type, class Weights>
  LOWRANK_DEVICE void add(uint4 factor, Weights weights) {
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      ptx::mma<Type>(sum_[octet], factor, weights(octet).x, weights(octet).y);
    }
  }

  LOWRANK_DEVICE void operator+=(const SlabSums& other) {
#pragma unroll
    for (int i = 0; i < 4 * kOctets; ++i) sum_[i / 4][i % 4] += other.sum_[i / 4][i % 4];
  }

  // Calls emit(slot, upper, lower) with the sums of the two rows that this quad supplied.
  template <class Emit>
  LOWRANK_DEVICE void for_each(Emit emit) const {
#pragma unroll
    for (int i = 0; i < 2 * kOctets; ++i) {
      emit(i / 2 * 8 + lane_in_quad() * 2 + i % 2, sum_[i / 2][i % 2], sum_[i / 2][i % 2 + 2]);
    }
  }

 private:
  float sum_[kOctets][4] = {};
};

LOWRANK_DEVICE uint32_t part_of_word(uint4 word, int i) {
  return i == 0 ? word.x : i == 1 ? word.y : i == 2 ? word.z : word.w;
}

// Row-major: a step is four words of each of a slab's 16 rows, and a quad has two neighbours. The
// warps that share a slab take neighbouring runs of steps. With several slabs a thread, each is
// done in one round.
template <class T, int kOctets, int kHeld, Walk kWalk, bool kRagged>
class TensorRowWalk : public RowTile<T, kRagged> {
 public:
  LOWRANK_DEVICE TensorRowWalk(const Source& source, const Task& task, const Tiling& tiling)
      : RowTile<T, kRagged>(source, task),
        part_(warp_id() & ((1 << tiling.parts_log2) - 1)),
        top_((warp_id() >> tiling.parts_log2) * 16),
        slab_step_((kWarps >> tiling.parts_log2) * 16) {
    const int span = (this->words + (4 << tiling.parts_log2) - 1) >> (2 + tiling.parts_log2) << 2;
    first_ = part_ * span;
    last_ = min(this->words, first_ + span);
  }

  LOWRANK_DEVICE void load() { load(top_, first_); }

  template <class Weight>
  LOWRANK_DEVICE void run(const SharedVectors<Weight>& x, const TileSums<float>& sums) {
#pragma unroll 1
    for (int top = top_; top < this->rows;) {
#pragma unroll
      for (int s = 0; s < kSlabs; ++s, top += slab_step_) {
        if (s > 0 && top >= this->rows) return;
        SlabSums<kOctets> slab[kChains];
        int position = first_;
#pragma unroll 1
        while (true) {
          multiply(held_[s], x, position, slab);
          position += 4 * kSteps;
          if (kSlabs > 1 || !LOWRANK_RARELY(position < last_)) break;
          load(top, position);
        }
        if (s == kSlabs - 1 && LOWRANK_RARELY(top + slab_step_ < this->rows)) {
          load(top + slab_step_, first_);
        }
        if constexpr (kChains > 1) slab[0] += slab[1];
        slab[0].for_each([&](int slot, float upper, float lower) {
          sums.put(part_, slot, top + 2 * quad_id(), Run<float, 2>{upper, lower});
        });
      }
    }
  }

 private:
  static constexpr int kChains = 2 / kOctets;  // An mma waits for the last one into its sums.
  static constexpr int kSlabs = walk_shape(kWalk, true, kHeld).rows;
  static constexpr int kSteps = walk_shape(kWalk, true, kHeld).words;

  // Long rows go on in pairs of steps, so that the instructions of the two can overlap.
  LOWRANK_DEVICE bool ends_before(int step, int start) const {
    return step > 0 && (step % 2 == 0 || kSlabs > 1) && start + 4 * step >= last_;
  }

  LOWRANK_DEVICE void load(int top, int start) {
    const int position = ptx::opaque(start + lane_in_quad());
    const int left = last_ - position;
    const char* upper = this->unwrapped(top + 2 * quad_id(), position);
#pragma unroll
    for (int s = 0; s < kSlabs;
         ++s, top += slab_step_, upper += times(slab_step_, this->line_bytes)) {
      if (s > 0 && top >= this->rows) break;
      const int rows = this->rows - top - 2 * quad_id();
      const char* lower = ptx::opaque(upper + this->line_bytes);
#pragma unroll
      for (int j = 0; j < kSteps; ++j) {
        if (kSlabs == 1 && ends_before(j, start)) break;
        const unsigned at = (j == 0 ? this->wrap(position) : 4 * j) * kWordBytes;
        held_[s][j][0] = 4 * j < left && rows > 0 ? ptx::load_once(upper + at) : uint4{};
        held_[s][j][1] = 4 * j < left && rows > 1 ? ptx::load_once(lower + at) : uint4{};
      }
    }
  }

  template <class Weight>
  LOWRANK_DEVICE void multiply(uint4 (&held)[kSteps][2], const SharedVectors<Weight>& x, int start,
                               SlabSums<kOctets>* slab) const {
    constexpr int kWords = sizeof(Weight) / sizeof(T);  // Of a vector, for one of the factor.
    const uint4* vector[] = {reinterpret_cast<const uint4*>(x[quad_id()]),
                             reinterpret_cast<const uint4*>(x[quad_id() + 8])};
    const int position = start + lane_in_quad();
    const int left = last_ - position;
#pragma unroll
    for (int j = 0; j < kSteps; ++j) {
      if (ends_before(j, start)) break;
      const int word = position - this->rotation + (j == 0 ? this->wrap(position) : 4 * j);
      if (j == 0) this->template trim<2>(word, held[j]);
      uint4 weights[2][kWords] = {};
#pragma unroll
      for (int i = 0; i < kWords; ++i) {
        if (4 * j < left) weights[0][i] = vector[0][word * kWords + i];
        if (4 * j < left && kOctets > 1) weights[1][i] = vector[1][word * kWords + i];
      }
      const auto [upper, lower] = held[j];
#pragma unroll
      for (int i = 0; i < 2 * kWords; ++i) {
        const auto pair = [&](int octet) {
          const uint4 four = weights[octet][i / 2];
          return i % 2 == 0 ? uint2{four.x, four.y} : uint2{four.z, four.w};
        };
        if constexpr (kWords == 1) {
          slab[i % kChains].template add<T>(
              {part_of_word(upper, 2 * i), part_of_word(lower, 2 * i),
               part_of_word(upper, 2 * i + 1), part_of_word(lower, 2 * i + 1)},
              pair);
        } else {
          const float2 high = widen_pair<T>(part_of_word(upper, i));
          const float2 low = widen_pair<T>(part_of_word(lower, i));
          const float values[] = {high.x, low.x, high.y, low.y};
          slab[i % kChains].template add<ptx::Tf32>(pack(values), pair);
        }
      }
    }
  }

  int part_;
  int top_;
  int slab_step_;
  int first_;
  int last_;
  uint4 held_[kSlabs][kSteps][2];
};

// Column-major: a warp owns 8 words of each column, and a step is 8 columns. Each register of a
// word is two rows of a slab of its own.
template <class T, int kOctets, int kHeld>
class TensorColumnWalk : public ColumnTile<T> {
 public:
  LOWRANK_DEVICE TensorColumnWalk(const Source& source, const Task& task, const Tiling& tiling)
      : ColumnTile<T>(source, task, (warp_id() >> tiling.parts_log2) * 8 + quad_id(),
                      part_of(tiling) + (lane_in_quad() << tiling.parts_log2),
                      4 << tiling.parts_log2),
        part_(part_of(tiling)),
        limit_(task.depth) {}

  LOWRANK_DEVICE void load(int done = 0) { this->load_columns(held_, done, limit_); }

  template <class Weight>
  LOWRANK_DEVICE void run(const SharedVectors<Weight>& x, const TileSums<float>& sums) {
    SlabSums<kOctets> slab[4];
    const Weight* vector[] = {x[quad_id()], x[quad_id() + 8]};
    int done = 0;
#pragma unroll 1
    while (true) {
#pragma unroll
      for (int j = 0; j < kHeld; j += 2) {
        if (j % 4 == 0 && done + j * this->step >= limit_) break;
        const auto weight = [&](int octet, int next) {
          const int at = this->column + done + (j + next) * this->step;
          const bool wanted = at < limit_ && octet < kOctets;
          return __float_as_uint(wanted ? static_cast<float>(vector[octet][at]) : 0);
        };
        const uint2 weights[] = {{weight(0, 0), weight(0, 1)}, {weight(1, 0), weight(1, 1)}};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float2 near = widen_pair<T>(part_of_word(held_[j], i));
          const float2 far = widen_pair<T>(part_of_word(held_[j + 1], i));
          const float values[] = {near.x, near.y, far.x, far.y};
          slab[i].template add<ptx::Tf32>(pack(values), [&](int octet) { return weights[octet]; });
        }
      }
      done += kHeld * this->step;
      if (!LOWRANK_RARELY(done < limit_)) break;
      load(done);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      slab[i].for_each([&](int slot, float upper, float lower) {
        sums.put(part_, slot, this->row + 2 * i, upper);
        sums.put(part_, slot, this->row + 2 * i + 1, lower);
      });
    }
  }

 private:
  static LOWRANK_DEVICE int part_of(const Tiling& tiling) {
    return warp_id() & ((1 << tiling.parts_log2) - 1);
  }

  int part_;
  int limit_;
  uint4 held_[kHeld];
};

template <class T, int kOctets, bool kIndexed>
struct TensorWalks {
  static constexpr int kHeld = words_in_flight(Family::kTensorCore, kIndexed);
  using Element = T;
  static constexpr int kVectors = 8 * kOctets;
  static constexpr bool kRoundsToTf32 = true;
  static constexpr bool kHasManyRows = false;
  template <Walk kWalk, bool kRagged>
  using Rows = TensorRowWalk<T, kOctets, kHeld, kWalk, kRagged>;
  using Columns = TensorColumnWalk<T, kOctets, kHeld>;
};

}  // namespace lowrank
