// Stands in for csrc/lowrank/arch/ptx.cuh and for CUDA's built-ins, when the kernels are
// compiled as plain C++. The fragment layouts are those of the PTX manual.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <type_traits>
#include <utility>

#include "emulator.h"

#undef __launch_bounds__
#undef __maxnreg__
#undef __grid_constant__
#undef __forceinline__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __maxnreg__(count)
#define __grid_constant__
#define blockIdx (emulator::position().block)
#define gridDim (emulator::position().grid)

namespace lowrank {

using std::isfinite;
using std::max;
using std::min;

inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline uint32_t __float_as_uint(float value) { return std::bit_cast<uint32_t>(value); }
inline double __hiloint2double(uint32_t high, uint32_t low) {
  return std::bit_cast<double>(uint64_t{high} << 32 | low);
}
inline uint32_t __double2loint(double value) { return std::bit_cast<uint64_t>(value); }
inline uint32_t __double2hiint(double value) { return std::bit_cast<uint64_t>(value) >> 32; }
inline uint32_t __funnelshift_lc(uint32_t low, uint32_t high, uint32_t shift) {
  return (uint64_t{high} << 32 | low) << min(shift, 32U) >> 32;
}
inline uint32_t __funnelshift_r(uint32_t low, uint32_t high, uint32_t shift) {
  return (uint64_t{high} << 32 | low) >> shift % 32;
}
inline uint64_t __umul64hi(uint64_t a, uint64_t b) { return static_cast<__uint128_t>(a) * b >> 64; }
inline uint32_t __umulhi(uint32_t a, uint32_t b) { return uint64_t{a} * b >> 32; }
inline int __clz(int value) { return std::countl_zero(static_cast<uint32_t>(value)); }
inline int atomicAdd(int* to, int value) { return std::exchange(*to, *to + value); }
inline int atomicMax(int* to, int value) { return std::exchange(*to, max(*to, value)); }
inline int __popc(uint32_t value) { return std::popcount(value); }
inline uint32_t __dp4a(uint32_t a, uint32_t b, uint32_t sum) {
  for (int bit = 0; bit < 32; bit += 8) sum += (a >> bit & 0xff) * (b >> bit & 0xff);
  return sum;
}
inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t bytes = 0;
  for (int i = 0; i < 4; ++i)
    bytes |= ((uint64_t{high} << 32 | low) >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return bytes;
}
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float value) { return 1 / std::sqrt(value); }
inline void __threadfence() {}
inline int __syncthreads_count(bool vote) {
  return emulator::bar_sync(0, emulator::position().block_threads, vote ? 1 : 0);
}
inline void __syncthreads() { __syncthreads_count(false); }

template <class T>
T __shfl_sync(unsigned, T value, int lane) {
  const auto& lanes = emulator::exchange({std::bit_cast<uint64_t>(static_cast<double>(value))});
  return static_cast<T>(std::bit_cast<double>(lanes[lane % 32][0]));
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bit) {
  return __shfl_sync(mask, value, emulator::position().x % 32 ^ bit);
}

inline unsigned __ballot_sync(unsigned, bool vote) {
  const auto& lanes = emulator::exchange({vote});
  unsigned votes = 0;
  for (int lane = 0; lane < 32; ++lane) votes |= lanes[lane][0] << lane;
  return votes;
}

namespace ptx {

using emulator::bar_arrive;
using emulator::bar_sync;
using emulator::cp_async_commit;
using emulator::mbarrier_expect_tx;
using emulator::mbarrier_init;
using emulator::mbarrier_wait;
using emulator::shared_memory;

inline constexpr bool kHasTensorCores = true;
inline constexpr bool kHasClusters = true;
// Hopper's variants of the kernels also run on a GPU, so the emulator takes the other cards'.
inline constexpr bool kIsShortOfRegisters = true;
inline constexpr bool kIsBlackwell = true;
// The staged mainloop then takes its path for sm_80, which a test on an H100 would not.
inline constexpr bool kHasWgmma = false;

struct Nothing {
  void operator()() const {}
};

template <auto kFunction, class... Parameter>
emulator::Entry entry_of(void (*)(Parameter...)) {
  return [](void** parameters) {
    [&]<size_t... kI>(std::index_sequence<kI...>) {
      kFunction(*static_cast<Parameter*>(parameters[kI])...);
    }(std::index_sequence_for<Parameter...>{});
  };
}

template <auto kFunction>
const void* handle_of() {
  return reinterpret_cast<const void*>(entry_of<kFunction>(kFunction));
}

void pin(auto& /*value*/) {}
void pin_shared(auto& /*pointer*/) {}

template <class T>
T opaque(T value) {
  return value;
}

template <class T>
uint32_t fresh_copy(uint32_t pair) {
  return pair;
}

inline void hold_back_reads() {}
inline void converge_warp() { emulator::exchange({}); }
inline bool elect() {
  converge_warp();
  return emulator::position().x % 32 == 0;
}

inline uint32_t thread_number() { return emulator::position().x; }
inline uint32_t uniform_thread_y() { return emulator::position().y; }

template <int kBytes>
auto ld_relaxed_scalar(const void* pointer) {
  emulator::require_aligned(pointer, kBytes);
  std::array<char, kBytes> bits;
  std::memcpy(bits.data(), pointer, kBytes);
  return bits;
}

inline uint4 ld_streaming(const void* pointer, bool /*stays_in_l2*/ = false) {
  emulator::require_aligned(pointer);
  uint4 chunk;
  std::memcpy(&chunk, pointer, sizeof chunk);
  return chunk;
}
inline uint4 ld_cached(const void* pointer) { return ld_streaming(pointer); }
inline uint4 ld_cached_line(const void* pointer) { return ld_streaming(pointer); }
inline uint4 ld_relaxed(const void* pointer) { return ld_streaming(pointer); }
inline void prefetch_bulk_l2(const void* pointer, uint32_t bytes) {
  ld_streaming(static_cast<const char*>(pointer) + bytes - 16);
}
inline void st_global(void* pointer, uint32_t bits) {
  emulator::require_aligned(pointer, sizeof bits);
  std::memcpy(pointer, &bits, sizeof bits);
}
inline void st_chunk_if(bool is_wanted, void* pointer, uint4 chunk) {
  if (!is_wanted) return;
  emulator::require_aligned(pointer);
  std::memcpy(pointer, &chunk, sizeof chunk);
}
inline void prefetch_l2(const void* pointer) { (void)*static_cast<const volatile char*>(pointer); }

inline void cp_async(void* shared, const void* global) { emulator::start_copy(shared, global, 16); }
inline void cp_async_cg(void* shared, const void* global, int bytes) {
  emulator::start_copy(shared, global, bytes);
}

template <int kPending>
void cp_async_wait() {
  emulator::wait_for_copies(kPending);
}

inline void barrier_sync(uint32_t barrier, uint32_t threads) { bar_sync(barrier, threads); }

inline void griddepcontrol_wait() {}
inline void griddepcontrol_launch_dependents() {}

inline uint32_t cluster_ctarank() { return emulator::position().block_in_cluster; }
inline void cluster_arrive_relaxed() { emulator::arrive(emulator::Scope::kCluster); }
inline void cluster_arrive_shared() { cluster_arrive_relaxed(); }
inline void cluster_wait() { emulator::wait(emulator::Scope::kCluster); }

template <int kBytes>
void st_async(uint32_t block, void* shared, const void* value, uint64_t* mbarrier) {
  emulator::st_async(block, shared, value, kBytes, mbarrier);
}

struct Tf32 {};

template <class T>
void mma(float (&sum)[4], uint4 a, uint32_t b0, uint32_t b1) {
  constexpr int kPerRegister = std::is_same_v<T, Tf32> ? 1 : 2;
  const auto join = [](uint64_t low, uint64_t high) { return low | high << 32; };
  const auto& lanes = emulator::exchange({join(a.x, a.y), join(a.z, a.w), join(b0, b1)});
  const auto value = [&](uint32_t lane, int reg, int col) -> float {
    const auto bits =
        static_cast<uint32_t>(lanes[lane * 4 + col / kPerRegister % 4][reg / 2] >> reg % 2 * 32);
    if constexpr (kPerRegister == 1) {
      return __uint_as_float(bits & 0xffffe000U);
    } else {
      T element;
      const auto half = static_cast<uint16_t>(bits >> col % 2 * 16);
      std::memcpy(static_cast<void*>(&element), &half, sizeof half);
      return element;
    }
  };
  const uint32_t lane = thread_number() % 32;
  for (int i = 0; i < 4; ++i) {
    for (int col = 0; col < 8 * kPerRegister; ++col) {
      const int far = col / (4 * kPerRegister);
      sum[i] += value(lane / 4, far * 2 + i / 2, col) * value(lane % 4 * 2 + i % 2, 4 + far, col);
    }
  }
}

inline uint4 ldmatrix(const void* shared) {
  emulator::require_aligned(shared);
  const auto& lanes = emulator::exchange({reinterpret_cast<uintptr_t>(shared)});
  const uint32_t lane = thread_number() % 32;
  const auto pair = [&](int matrix) {
    return reinterpret_cast<const uint32_t*>(lanes[8 * matrix + lane / 4][0])[lane % 4];
  };
  return {pair(0), pair(1), pair(2), pair(3)};
}

inline uint32_t movmatrix(uint32_t bits) {
  const auto& lanes = emulator::exchange({bits});
  const uint32_t lane = thread_number() % 32;
  const auto element = [&](uint32_t row) {
    return static_cast<uint32_t>(lanes[row * 4 + lane / 8][0] >> lane / 4 % 2 * 16 & 0xffff);
  };
  return element(lane % 4 * 2) | element(lane % 4 * 2 + 1) << 16;
}

inline uint32_t wgmma_address(const void* shared) {
  return (static_cast<const char*>(shared) - shared_memory()) / 16;
}

template <class T, bool kColumnMajor = false, bool kAdds = true, int kOctets>
void wgmma(float (&sums)[kOctets][4], uint4 a, uint32_t b) {
  const uint32_t lane = thread_number() % 32;
  for (int octet = 0; octet < kOctets; ++octet) {
    const uint32_t col = 8 * octet + lane / 4;
    // `row` counts 16 bits.
    const auto element = [&](uint32_t row) -> uint32_t {
      const uint32_t offset =
          kColumnMajor ? (col / 64 * 64 + row) * 128 + col % 64 * 2 : col * 128 + row * 2;
      return *reinterpret_cast<const uint16_t*>(emulator::swizzled(b * 16 + offset));
    };
    const auto bits = [&](int chunk) {
      return element(8 * chunk + lane % 4 * 2) | element(8 * chunk + lane % 4 * 2 + 1) << 16;
    };
    if (!kAdds) std::ranges::fill(sums[octet], 0);
    mma<T>(sums[octet], a, bits(0), bits(1));
  }
}

inline void finish_before_wgmma(uint4& /*a*/) {}
inline void fence_proxy_async() {}
inline void wgmma_fence() {}
template <class Meanwhile = Nothing>
void wgmma_commit_and_wait(auto& /*sums*/, Meanwhile meanwhile = {}) {
  meanwhile();
}

inline int warp_max(int value) {
  for (int bit = 1; bit < 32; bit *= 2) value = max(value, __shfl_xor_sync(0, value, bit));
  return value;
}

inline float cvt_tf32(float value) {
  return isfinite(value) ? __uint_as_float((__float_as_uint(value) + 0x1000) & 0xffffe000U) : value;
}

}  // namespace ptx
}  // namespace lowrank
