// Mainloops on the tensor cores, for half-precision factors. The factor is mma's 16-row operand and
// the vectors are its 8 columns. The order of rows and of columns within an instruction is free, so
// the chunks go in as they were loaded. B X goes in as TF32, which holds both half types exactly
// and has float32's range.
#pragma once

#include "lowrank/kernels/gemv/mainloop.cuh"

namespace lowrank::gemv {

// The sums of 16 rows, for kOctets times 8 vectors.
template <int kOctets>
class MmaSums {
 public:
  // xs(octet) gives the two registers of those vectors.
  template <class Type, class Xs>
  LOWRANK_DEVICE void add(uint4 factor, Xs xs) {
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      ptx::mma<Type>(sum_[octet], factor, xs(octet).x, xs(octet).y);
    }
  }

  LOWRANK_DEVICE void operator+=(const MmaSums& other) {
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

LOWRANK_DEVICE uint32_t part_of_chunk(uint4 chunk, int i) {
  return i == 0 ? chunk.x : i == 1 ? chunk.y : i == 2 ? chunk.z : chunk.w;
}

// A band is the 16 rows of one mma.
// Row-major: a step is four chunks of each of a band's 16 rows, and a quad has two neighbours. The
// warps that share a band take neighbouring runs of steps. With several bands a thread, each is
// done in one round.
template <class T, int kOctets, int kHeld, Mainloop kMainloop, bool kUnaligned>
class MmaRowMainloop : public RowTile<T, kUnaligned> {
 public:
  LOWRANK_DEVICE MmaRowMainloop(const FactorView& factor, const Tile& tile, const Tiling& tiling)
      : RowTile<T, kUnaligned>(factor, tile),
        part_(warp_id() & ((1 << tiling.warp_split_log2) - 1)),
        top_((warp_id() >> tiling.warp_split_log2) * 16),
        band_step_((kWarps >> tiling.warp_split_log2) * 16) {
    const int span =
        (this->chunks + (4 << tiling.warp_split_log2) - 1) >> (2 + tiling.warp_split_log2) << 2;
    first_ = part_ * span;
    last_ = min(this->chunks, first_ + span);
  }

  LOWRANK_DEVICE void load() { load(top_, first_); }

  template <class X>
  LOWRANK_DEVICE void run(const SharedVectors<X>& x, const TileSums<float>& sums) {
#pragma unroll 1
    for (int top = top_; top < this->rows;) {
#pragma unroll
      for (int s = 0; s < kBands; ++s, top += band_step_) {
        if (s > 0 && top >= this->rows) return;
        MmaSums<kOctets> band[kChains];
        int position = first_;
#pragma unroll 1
        while (true) {
          multiply(held_[s], x, position, band);
          position += 4 * kSteps;
          if (kBands > 1 || !LOWRANK_RARELY(position < last_)) break;
          load(top, position);
        }
        if (s == kBands - 1 && LOWRANK_RARELY(top + band_step_ < this->rows)) {
          load(top + band_step_, first_);
        }
        if constexpr (kChains > 1) band[0] += band[1];
        band[0].for_each([&](int slot, float upper, float lower) {
          sums.put(part_, slot, top + 2 * quad_id(), Fragment<float, 2>{upper, lower});
        });
      }
    }
  }

 private:
  static constexpr int kChains = 2 / kOctets;  // An mma waits for the last one into its sums.
  static constexpr int kBands = register_shape(kMainloop, true, kHeld).rows;
  static constexpr int kSteps = register_shape(kMainloop, true, kHeld).chunks;

  // Long rows go on in pairs of steps, so that the instructions of the two can overlap.
  LOWRANK_DEVICE bool ends_before(int step, int start) const {
    return step > 0 && (step % 2 == 0 || kBands > 1) && start + 4 * step >= last_;
  }

  LOWRANK_DEVICE void load(int top, int start) {
    const int position = ptx::opaque(start + lane_in_quad());
    const int left = last_ - position;
    const char* upper = this->unwrapped(top + 2 * quad_id(), position);
#pragma unroll
    for (int s = 0; s < kBands;
         ++s, top += band_step_, upper += times(band_step_, this->line_bytes)) {
      if (s > 0 && top >= this->rows) break;
      const int rows = this->rows - top - 2 * quad_id();
      const char* lower = ptx::opaque(upper + this->line_bytes);
#pragma unroll
      for (int j = 0; j < kSteps; ++j) {
        if (kBands == 1 && ends_before(j, start)) break;
        const unsigned at = (j == 0 ? this->wrap(position) : 4 * j) * kChunkBytes;
        held_[s][j][0] =
            4 * j < left && rows > 0 ? ptx::ld_streaming(upper + at, this->stays_in_l2) : uint4{};
        held_[s][j][1] =
            4 * j < left && rows > 1 ? ptx::ld_streaming(lower + at, this->stays_in_l2) : uint4{};
      }
    }
  }

  template <class X>
  LOWRANK_DEVICE void multiply(uint4 (&held)[kSteps][2], const SharedVectors<X>& x, int start,
                               MmaSums<kOctets>* band) const {
    constexpr int kChunks = sizeof(X) / sizeof(T);  // X has so many for one of the factor.
    const uint4* vector[] = {reinterpret_cast<const uint4*>(x[quad_id()]),
                             reinterpret_cast<const uint4*>(x[quad_id() + 8])};
    const int position = start + lane_in_quad();
    const int left = last_ - position;
#pragma unroll
    for (int j = 0; j < kSteps; ++j) {
      if (ends_before(j, start)) break;
      const int chunk = position - this->rotation + (j == 0 ? this->wrap(position) : 4 * j);
      if (j == 0) this->template trim<2>(chunk, held[j]);
      uint4 xs[2][kChunks] = {};
#pragma unroll
      for (int i = 0; i < kChunks; ++i) {
        if (4 * j < left) xs[0][i] = vector[0][chunk * kChunks + i];
        if (4 * j < left && kOctets > 1) xs[1][i] = vector[1][chunk * kChunks + i];
      }
      const auto [upper, lower] = held[j];
#pragma unroll
      for (int i = 0; i < 2 * kChunks; ++i) {
        const auto pair = [&](int octet) {
          const uint4 four = xs[octet][i / 2];
          return i % 2 == 0 ? uint2{four.x, four.y} : uint2{four.z, four.w};
        };
        if constexpr (kChunks == 1) {
          band[i % kChains].template add<T>(
              {part_of_chunk(upper, 2 * i), part_of_chunk(lower, 2 * i),
               part_of_chunk(upper, 2 * i + 1), part_of_chunk(lower, 2 * i + 1)},
              pair);
        } else {
          const float2 high = widen_pair<T>(part_of_chunk(upper, i));
          const float2 low = widen_pair<T>(part_of_chunk(lower, i));
          const float values[] = {high.x, low.x, high.y, low.y};
          band[i % kChains].template add<ptx::Tf32>(pack(values), pair);
        }
      }
    }
  }

  int part_;
  int top_;
  int band_step_;
  int first_;
  int last_;
  uint4 held_[kBands][kSteps][2];
};

// Column-major: a warp owns 8 chunks of each column, and a step is 8 columns. Each register of a
// chunk is two rows of a band of its own.
template <class T, int kOctets, int kHeld>
class MmaColumnMainloop : public ColumnTile<T> {
 public:
  LOWRANK_DEVICE MmaColumnMainloop(const FactorView& factor, const Tile& tile, const Tiling& tiling)
      : ColumnTile<T>(factor, tile, (warp_id() >> tiling.warp_split_log2) * 8 + quad_id(),
                      part_of(tiling) + (lane_in_quad() << tiling.warp_split_log2),
                      4 << tiling.warp_split_log2),
        part_(part_of(tiling)),
        limit_(tile.cols) {}

  LOWRANK_DEVICE void load(int done = 0) { this->load_columns(held_, done, limit_); }

  template <class X>
  LOWRANK_DEVICE void run(const SharedVectors<X>& x, const TileSums<float>& sums) {
    MmaSums<kOctets> band[4];
    const X* vector[] = {x[quad_id()], x[quad_id() + 8]};
    int done = 0;
#pragma unroll 1
    while (true) {
#pragma unroll
      for (int j = 0; j < kHeld; j += 2) {
        if (j % 4 == 0 && done + j * this->step >= limit_) break;
        const auto element = [&](int octet, int next) {
          const int at = this->column + done + (j + next) * this->step;
          const bool wanted = at < limit_ && octet < kOctets;
          return __float_as_uint(wanted ? static_cast<float>(vector[octet][at]) : 0);
        };
        const uint2 xs[] = {{element(0, 0), element(0, 1)}, {element(1, 0), element(1, 1)}};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float2 near = widen_pair<T>(part_of_chunk(held_[j], i));
          const float2 far = widen_pair<T>(part_of_chunk(held_[j + 1], i));
          const float values[] = {near.x, near.y, far.x, far.y};
          band[i].template add<ptx::Tf32>(pack(values), [&](int octet) { return xs[octet]; });
        }
      }
      done += kHeld * this->step;
      if (!LOWRANK_RARELY(done < limit_)) break;
      load(done);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      band[i].for_each([&](int slot, float upper, float lower) {
        sums.put(part_, slot, this->row + 2 * i, upper);
        sums.put(part_, slot, this->row + 2 * i + 1, lower);
      });
    }
  }

 private:
  static LOWRANK_DEVICE int part_of(const Tiling& tiling) {
    return warp_id() & ((1 << tiling.warp_split_log2) - 1);
  }

  int part_;
  int limit_;
  uint4 held_[kHeld];
};

// With kLean, and for two octets, the mainloops that would spill hold less. That never changes the
// order of a sum.
template <class T, int kOctets, bool kLean>
struct MmaMainloops {
  static constexpr int kHeld = chunks_in_flight(Method::kTensorCore) - (ptx::kIsBlackwell ? 4 : 0);
  static constexpr int kLess = kLean || kOctets > 1 ? kHeld - 4 : kHeld;
  using Element = T;
  static constexpr int kVectors = 8 * kOctets;
  static constexpr bool kRoundsToTf32 = true;
  template <Mainloop kMainloop, bool kUnaligned>
  using Rows = MmaRowMainloop<
      T, kOctets,
      (kMainloop == Mainloop::kFewRows ? kUnaligned || kLean : kUnaligned && kLean) ? kLess : kHeld,
      kMainloop, kUnaligned>;
  using Columns = MmaColumnMainloop<T, kOctets, kLess>;
};

}  // namespace lowrank::gemv
