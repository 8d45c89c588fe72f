// What the multiplying warps do with the adapters' steps. A pair's A multiplies the T of all rows,
// and only its own rows take the product. So not even a NaN in it reaches another pair's rows.
#pragma once

#include "lowrank/kernels/base_gemm/ring.cuh"

namespace lowrank::base_gemm {

// A step, as one lane sees it.
struct LaneStep {
  const char* t;
  uint32_t a;  // As wgmma addresses it.
  int depth;
  float scale;
  uint32_t other_octets;
  bool is_for_group;
  bool is_for_row[2];

  LOWRANK_DEVICE LaneStep(const Stage& stage, uint32_t first_a)
      : t(shared_at<char>(stage.offset())),
        a(first_a + __shfl_sync(kWholeWarp, stage.offset() / kChunkBytes, 0)) {
    stage.wait_until_full();
    const AdapterStep& step = stage.step();
    const uint64_t rows = reinterpret_cast<const uint64_t*>(step.rows)[warp_id() / kGroupWarps];
    depth = step.depth;
    scale = step.scale;
    other_octets = step.other_octets;
    is_for_group = rows != 0;
    const auto own = static_cast<uint32_t>(rows >> (warp_id() % kGroupWarps * kBand + quad_id()));
    is_for_row[0] = (own & 1) != 0;
    is_for_row[1] = (own >> 8 & 1) != 0;
  }
};

// A warp's band of T as wgmma's first operands, and what each of a lane's two rows is multiplied
// by.
template <int kDepth>
struct HeldRanks {
  uint4 ranks[kDepth];
  float scales[2];
};

// The compiler runs no wgmma of a kernel together if one has a branch in its group.
template <class F, int kMost, int kOctets>
LOWRANK_DEVICE void multiply(float (&product)[kOctets][4], const uint4* t, uint32_t a, int depth) {
  if constexpr (kMost > 1) {
    if (depth < kMost) return multiply<F, kMost - 1>(product, t, a, depth);
  }
  ptx::wgmma_fence();
  ptx::wgmma<F, false, false>(product, t[0], a);
#pragma unroll
  for (int i = 1; i < kMost; ++i) ptx::wgmma<F>(product, t[i], a + 2 * i);
  ptx::wgmma_commit_and_wait(product);
}

// A few columns at a time, which is all that the registers have room for.
template <class F, int kOctets, int kDepth>
LOWRANK_DEVICE void add_product(float (&sums)[kOctets][4], HeldRanks<kDepth>& t,
                                const LaneStep& step) {
  constexpr int kAtOnce = kOctets % 8 == 0 && kOctets * kOctet != kMaxOverlappingCols ? 8 : 4;
  float product[kAtOnce][4];
  for (uint4& ranks : t.ranks) ptx::finish_before_wgmma(ranks);
#pragma unroll
  for (int first = 0; first < kOctets; first += kAtOnce) {
    multiply<F, kDepth>(product, t.ranks, step.a + first * kOctet * kCacheLineBytes / kChunkBytes,
                        step.depth);
    // A has zeros there, but T may have NaN.
    if (LOWRANK_RARELY(step.other_octets != 0)) {
#pragma unroll
      for (int i = 0; i < 4 * kAtOnce; ++i) {
        if ((step.other_octets >> (first + i / 4) & 1) != 0) product[i / 4][i % 4] = 0;
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * kAtOnce; ++i) {
      const int half = i % 4 / 2;
      if (step.is_for_row[half])
        sums[first + i / 4][i % 4] += t.scales[half] * product[i / 4][i % 4];
    }
  }
}

// T is float32, and may be outside float16's range. So each row is scaled until its largest element
// is at the top of that. The rare elements that would then be subnormal get a further pass.
template <int kOctets>
LOWRANK_DEVICE void add_float16_product(float (&sums)[kOctets][4], const LaneStep& step) {
  constexpr int kFirstBarrier = 2;
  constexpr int kBinades = 28;  // Between the top of the range, 2^14, and the least normal number.
  const auto power_of_2 = [](int biased) { return __uint_as_float(biased << 23); };
  float done_from[2] = {NAN, NAN};
  for (bool has_rest = true; has_rest;) {
    HeldRanks<2> held;
    uint32_t pairs[2][4];
    has_rest = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const char* line = step.t + (warp_id() * kBand + half * 8 + quad_id()) * kCacheLineBytes;
      float values[8];
      float largest = 0;
#pragma unroll
      for (int i = 0; i < 8; i += 2) {
        const int byte = (i * kChunkBytes + lane_in_quad() * 8) ^ quad_id() * kChunkBytes;
        read_fragment<2>(reinterpret_cast<const float*>(line + byte), values + i);
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (!step.is_for_row[half] || i / 4 >= step.depth || fabsf(values[i]) >= done_from[half])
          values[i] = 0;
        largest = fmaxf(largest, fabsf(values[i]));
      }
      for (const int bit : {1, 2})
        largest = fmaxf(largest, __shfl_xor_sync(kWholeWarp, largest, bit));
      const int top = max(kBinades, static_cast<int>(__float_as_uint(largest) >> 23));
      done_from[half] = power_of_2(top - kBinades);
      held.scales[half] = step.scale * power_of_2(top - 14);
#pragma unroll
      for (float& value : values) {
        const bool is_small = fabsf(value) < done_from[half];
        has_rest |= is_small && value != 0;
        value = is_small ? 0 : value * power_of_2(2 * 127 + 14 - top);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i)
        pairs[half][i] = narrow_pair<Float16>(values[2 * i], values[2 * i + 1]);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i)
      held.ranks[i] = {pairs[0][2 * i], pairs[1][2 * i], pairs[0][2 * i + 1], pairs[1][2 * i + 1]};
    add_product<Float16>(sums, held, step);
    has_rest = sm90::barrier_any(kFirstBarrier + warp_id() / kGroupWarps, kGroupWarps * kWarpSize,
                                 has_rest);
  }
}

// For a T of A's own type. ldmatrix gives TF32's layout too.
template <class F, int kOctets>
LOWRANK_DEVICE void add_plain_product(float (&sums)[kOctets][4], const LaneStep& step) {
  HeldRanks<4> held{.scales = {step.scale, step.scale}};
  const int row = warp_id() * kBand + lane_id() % kBand;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int chunk = (2 * i + lane_id() / kBand) ^ row % 8;
    held.ranks[i] = ptx::ldmatrix(step.t + row * kCacheLineBytes + chunk * kChunkBytes);
  }
  add_product<F>(sums, held, step);
}

// An index out of range cannot raise without stalling the stream, so its result is NaN.
template <int kOctets>
LOWRANK_DEVICE void add_bias(float (&sums)[kOctets][4], const LaneStep& step) {
#pragma unroll
  for (int octet = 0; octet < kOctets; ++octet) {
    float two[2];
    read_fragment<2>(reinterpret_cast<const float*>(step.t) + octet * kOctet + 2 * lane_in_quad(),
                     two);
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[octet][i] += step.is_for_row[i / 2] ? NAN : two[i % 2];
  }
}

// Takes the steps up to the tile's last.
template <class T, int kOctets>
LOWRANK_DEVICE void add_adapters(const Params& params, Stage& stage, float (&sums)[kOctets][4]) {
  const Tiling& tiling = params.tiling;
  const uint32_t first_a = ptx::wgmma_address(shared_at<char>(tiling.matrix_offset));
#pragma unroll 1
  for (bool is_last = false; !is_last; stage.advance(tiling)) {
    const LaneStep step(stage, first_a);
    is_last = step.depth == 0;
    if (is_last) {
      if (params.epilogue.bias.data != nullptr || step.is_for_group) add_bias(sums, step);
    } else if (step.is_for_group && params.has_float32_factors) {
      add_plain_product<ptx::Tf32>(sums, step);
    } else if (step.is_for_group) {
      if constexpr (std::is_same_v<T, Float16>) {
        add_float16_product(sums, step);
      } else {
        add_plain_product<T>(sums, step);
      }
    }
    ptx::converge_warp();
    stage.release(true);
  }
}

}  // namespace lowrank::base_gemm
