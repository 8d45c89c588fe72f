// The two halves of a small-rank product, for a factor in shared memory. A warp takes a strip of 32
// columns of B, or of 32 rows of A, for one or two bands of 16 vectors. The vectors are mma's rows.
// The order of everything else within an mma is free, and is chosen so that a lane reads and writes
// 8 neighbouring elements of a vector.
#pragma once

#include "lowrank/blocks/limbs.cuh"
#include "lowrank/blocks/rank_loader.cuh"
#include "lowrank/blocks/row_loader.cuh"
#include "lowrank/kernels/thin/instances.h"

namespace lowrank {

// A chunk, or its first half.
template <int kBytes>
LOWRANK_DEVICE uint4 read_bytes(const char* from) {
  if constexpr (kBytes == kChunkBytes) return *reinterpret_cast<const uint4*>(from);
  const uint2 half = *reinterpret_cast<const uint2*>(from);
  return {half.x, half.y};
}

// The mask that moves a byte within a row of B or a vector in shared memory. It puts the two lines
// that a quarter of a warp reads together in different banks.
template <class T>
LOWRANK_DEVICE int line_swizzle(int line) {
  return (line & 1) * (sizeof(T) == 2 ? 4 : 1) * kChunkBytes;
}

// Beside bfloat16 vectors, float32 factors are rounded to one limb.
template <class X>
inline constexpr bool kSplitsFactors = !std::is_same_v<X, BFloat16>;

// A warp's part of T = B X. Vectors past the last and rows past the rank may be anything.
template <class F, class X, int kRanks, int kBands>
class DownSums {
 public:
  // x_at(octet) is the lane's chunk of its vector of that octet, and b_at(octet, i) chunk i of the
  // same columns in its row of B.
  template <int kUsedBands = kBands>
  LOWRANK_DEVICE void add(auto x_at, auto b_at) {
    // A chunk of B has the lane's columns for one mma, or for two.
    constexpr int kDepth = kPerChunk<F> / 4;
#pragma unroll
    for (int chunk = 0; chunk < Piece<F>::kChunks; ++chunk) {
      Limbs<X, kSplit> x[kUsedBands][kDepth][4];
#pragma unroll
      for (int i = 0; i < 2 * kUsedBands; ++i) {
        const uint4 own = x_at(i);
#pragma unroll
        for (int pair = 0; pair < 2 * kDepth; ++pair) {
          x[i / 2][pair / 2][pair % 2 * 2 + i % 2] =
              Limbs<X, kSplit>::copy_at(&own, 2 * chunk + pair);
        }
      }
#pragma unroll
      for (int octet = 0; octet < kRanks / 8; ++octet) {
        constexpr int kReadsAhead = ptx::kIsShortOfRegisters && sizeof(F) == 4 ? 2 : 4;
        if (kRanks == kMaxSmallRank && octet % kReadsAhead == 0) ptx::hold_back_reads();
        const uint4 own = b_at(octet, chunk);
#pragma unroll
        for (int i = 0; i < kDepth; ++i) {
          const Limbs<F, kSplit> b[] = {Limbs<F, kSplit>::at(&own, 2 * i),
                                        Limbs<F, kSplit>::at(&own, 2 * i + 1)};
#pragma unroll
          for (int band = 0; band < kUsedBands; ++band)
            mma_limbs<Mma>(sums_[band][octet], x[band][i], b);
        }
      }
    }
  }

  // The lane's two ranks of every 8, for its vector of that octet. `to` is the place of the first.
  LOWRANK_DEVICE void write(int octet, float* to) const {
#pragma unroll
    for (int i = 0; i < kRanks / 8; ++i) {
      const float* pair = sums_[octet / 2][i] + octet % 2 * 2;
      *reinterpret_cast<float2*>(to + 8 * i) = {pair[0], pair[1]};
    }
  }

 private:
  static constexpr bool kSplit = sizeof(F) == 4 && kSplitsFactors<X>;
  using Mma = std::conditional_t<sizeof(F) == 4, BFloat16, F>;

  float sums_[kBands][kRanks / 8][4] = {};
};

// Rows of A in shared memory, with zeros past the rank. Half of a warp reads rows 0, 1, 8 and 9 of
// some sixteen together, or for float32 a quarter of it two neighbours.
template <class F, int kRanks>
struct StagedA {
  static constexpr int kRowBytes = kRanks * sizeof(F);

  static LOWRANK_DEVICE int offset(int row, int rank) {
    const int by_neighbour = kRowBytes >= kCacheLineBytes ? (row & 1) * 64 : 0;
    const int by_octet = sizeof(F) == 4 ? 0 : (row & 8) * (kRowBytes == 32 ? 8 : 4);
    return (row * kRowBytes + rank * int{sizeof(F)}) ^ (by_neighbour | by_octet);
  }

  // Where a lane begins to read the first strip.
  static LOWRANK_DEVICE int lane_offset(unsigned lane) {
    return offset(lane / 8 * 8 + lane / 4 % 2, lane % 4 * kLaneRanks);
  }

  // By pieces of a chunk or of a word, on which each row starts.
  template <int kThreads, int kPieceBytes = kChunkBytes>
  static LOWRANK_DEVICE void copy(char* shared, const FoundFactor& a, int top, int rows) {
    constexpr int kPieces = kRowBytes / kPieceBytes;
    constexpr int kPieceRanks = kPieceBytes / sizeof(F);
    constexpr int kRowStep = kThreads / kPieces;
    static_assert(kRowStep % (sizeof(F) == 4 ? 2 : 16) == 0, "a thread's rows have one swizzle");
    constexpr int kAtOnce = 4;
    const unsigned thread = fresh_thread_id();
    const int rank = thread % kPieces * kPieceRanks;
    const int bytes = max(0, min(a.rank - rank, kPieceRanks)) * int{sizeof(F)};
    const int row = thread / kPieces;
    const int64_t step = kRowStep * a.row_bytes;
    const char* from = a.data + times(top + row, a.row_bytes) + (bytes > 0 ? rank * sizeof(F) : 0);
    char* to = shared + offset(row, rank);
#pragma unroll 1
    for (int left = rows - row; left > 0; left -= kAtOnce * kRowStep) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i, from += step, to += kRowStep * kRowBytes) {
        if (i * kRowStep >= left) continue;
        kPieceBytes == kChunkBytes ? ptx::cp_async_cg(to, from, bytes)
                                   : ptx::cp_async_word(to, from, bytes);
      }
    }
  }
};

// float16 is exact in TF32, and far quicker widened to that than split into limbs.
template <class F>
inline constexpr bool kUpIsTf32 = std::is_same_v<F, Float16>;

// Four neighbouring ranks of T from `first` on, as they wait in shared memory for UpProduct: both
// bfloat16 limbs of each pair or else TF32, and zeros past the rank.
template <class F>
LOWRANK_DEVICE uint4 as_operand(const float (&values)[kLaneRanks], int first, int rank) {
  float own[kLaneRanks];
#pragma unroll
  for (int i = 0; i < kLaneRanks; ++i)
    own[i] = first + i >= rank ? 0 : kUpIsTf32<F> ? ptx::cvt_tf32(values[i]) : values[i];
  if constexpr (kUpIsTf32<F>) return pack(own);
  const auto front = Limbs<float, true>::of({own[0], own[1]});
  const auto back = Limbs<float, true>::of({own[2], own[3]});
  return {front.high, front.low, back.high, back.low};
}

// Y = A T. A warp holds the T of its vectors in registers.
template <class F, class Y, int kRanks, int kBands>
class UpProduct {
 public:
  // t_of(octet) is the T of the lane's vector of that octet, from the lane's first rank on.
  LOWRANK_DEVICE explicit UpProduct(auto t_of) {
#pragma unroll
    for (int i = 0; i < 2 * kBands; ++i) {
      const uint4* from = t_of(i);
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const uint4 limbs = from[step * kStepRanks / kLaneRanks];
        Limbs<float, true>* own = t_[i / 2][step] + i % 2;
        own[0].high = limbs.x, own[0].low = limbs.y;
        own[2].high = limbs.z, own[2].low = limbs.w;
      }
    }
  }

  // kCount of a lane's 8 results from kFirst on, for each of its vectors. `strip` is where the rows
  // of A begin, and `lane` what StagedA gives as the lane's offset.
  template <int kFirst = 0, int kOctets, int kCount>
  LOWRANK_DEVICE void multiply(const char* strip, int lane,
                               float (&results)[kOctets][kCount]) const {
    float sums[kOctets / 2][kCount / 2][4] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (kRanks == kMaxSmallRank && step % 2 == 0) ptx::hold_back_reads();
#pragma unroll
      for (int pair = 0; pair < kCount / 2; ++pair) {
        // These bits of the lane's offset are zero before the swizzle.
        const int further = (kFirst + 2 * pair) * StagedA<F, kRanks>::kRowBytes +
                            step * kStepRanks * int{sizeof(F)};
        const int within = further % kCacheLineBytes;
        const uint4 ranks =
            read_bytes<kLaneRanks * sizeof(F)>(strip + (lane ^ within) + (further - within));
#pragma unroll
        for (int band = 0; band < kOctets / 2; ++band) add(sums[band][pair], t_[band][step], ranks);
      }
    }
#pragma unroll
    for (int i = 0; i < kOctets * kCount; ++i) {
      const int octet = i / kCount;
      results[octet][i % kCount] = sums[octet / 2][i % kCount / 2][octet % 2 * 2 + i % 2];
    }
  }

 private:
  static constexpr int kSteps = kRanks / kStepRanks;

  // For a lane's four ranks of A. In TF32, `high` has T's even ranks, and `low` its odd ones.
  static LOWRANK_DEVICE void add(float (&sums)[4], const Limbs<float, true> (&t)[4], uint4 ranks) {
    if constexpr (kUpIsTf32<F>) {
      const float2 front = widen_pair<F>(ranks.x);
      const float2 back = widen_pair<F>(ranks.y);
      ptx::mma<ptx::Tf32>(sums, high_limbs(t), __float_as_uint(front.x), __float_as_uint(back.x));
      ptx::mma<ptx::Tf32>(sums, low_limbs(t), __float_as_uint(front.y), __float_as_uint(back.y));
    } else {
      using Pair = Limbs<F, kSplitsFactors<Y>>;
      const Pair a[] = {Pair::at(&ranks, 0), Pair::at(&ranks, 1)};
      mma_limbs<BFloat16>(sums, t, a);
    }
  }

  Limbs<float, true> t_[kBands][kSteps][4];
};

// Copies four ranks of a vector's T out for the backward pass, with zeros past its own rank.
template <class F>
LOWRANK_DEVICE void save_ranks(const Matrix& saved, int saved_rows, int vector, int first, int rank,
                               const float (&values)[kLaneRanks]) {
  float kept[kLaneRanks];
#pragma unroll
  for (int i = 0; i < kLaneRanks; ++i) kept[i] = first + i < rank ? values[i] : 0;
  store_fragment<kLaneRanks>(
      static_cast<Saved<F>*>(saved.data) + BatchCoord{}.offset(saved, first, vector),
      saved.row_stride, saved_rows - first, kept);
}

// Those rows of a vector that has no pair, or one of rank 0. They are whole, aligned chunks, which
// the lanes of a warp share.
template <class Y>
LOWRANK_DEVICE void store_without_product(const EpilogueParams& epilogue, const IndexParams& index,
                                          const Matrix& y, int vector, int first_row, int rows) {
  using Results = Fragment<Y, kPerChunk<Y>>;
  const auto scale = scale_for<float>(epilogue, pair_of(index, vector), 0, 1);
#pragma unroll 1
  for (int row = first_row + lane_id() * kPerChunk<Y>; row < first_row + rows;
       row += kWarpSize * kPerChunk<Y>) {
    const FragmentTerms<Y, kPerChunk<Y>> terms(epilogue, row);
    float values[kPerChunk<Y>] = {};
    terms.apply(scale, terms.load(vector), values);
    *reinterpret_cast<Results*>(static_cast<Y*>(y.data) + times(vector, y.col_stride) + row) =
        Results::of(values);
  }
}

// Where that chunk of the vectors' sums lies, in chunks.
template <int kRanks>
LOWRANK_DEVICE int sums_chunk(unsigned chunk) {
  return chunk + chunk / (kRanks / 4) * ((sums_pitch(kRanks) - kRanks) / 4);
}

// The sum of so many chunks, `pitch` apart, in their order. kAtOnce are read together.
template <int kAtOnce>
LOWRANK_DEVICE void sum_chunks(const uint4* from, int pitch, int count, float (&total)[4]) {
#pragma unroll 1
  for (; count > 0; count -= kAtOnce, from += kAtOnce * pitch) {
    uint4 chunks[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) chunks[i] = i == 0 || i < count ? from[i * pitch] : uint4{};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) add_chunk(total, chunks[i]);
  }
}

}  // namespace lowrank
