// Stands in for csrc/lowrank/arch/sm90_gemm.cuh.
#pragma once

#include "lowrank/arch/tma.cuh"

namespace lowrank::sm90 {

struct Corner {
  int row;
  int col;
  int matrix = 0;
};

inline void load_for(uint32_t block, void* to, const CUtensorMap& map, Corner at,
                     uint64_t* mbarrier) {
  emulator::count_bytes(block, mbarrier,
                        emulator::load_box(block, to, &map, {at.row, at.col, at.matrix}));
}

inline void load(void* to, const CUtensorMap& map, Corner at, uint64_t* mbarrier) {
  load_for(ptx::cluster_ctarank(), to, map, at, mbarrier);
}

inline void load_for_both(void* to, const CUtensorMap& map, Corner at, uint64_t* mbarrier) {
  for (const uint32_t block : {0, 1}) load_for(block, to, map, at, mbarrier);
}

inline void store(const CUtensorMap& map, Corner at, const void* from) {
  emulator::store_box(from, &map, {at.row, at.col, at.matrix});
}

template <int kPending>
void wait_for_stores() {}

inline void init_counter(uint64_t* mbarrier, int arrivals) {
  emulator::mbarrier_init(mbarrier, arrivals);
}

inline void arrive_in(int block, uint64_t* mbarrier) { emulator::mbarrier_arrive(block, mbarrier); }

inline void arrive(uint64_t* mbarrier, uint32_t times) {
  for (uint32_t i = 0; i < times; ++i) arrive_in(static_cast<int>(blockIdx.x) % 2, mbarrier);
}

inline bool barrier_any(int barrier, int threads, bool vote) {
  return emulator::bar_sync(barrier, threads, vote ? 1 : 0) > 0;
}

inline uint32_t warp_or(uint32_t bits) {
  for (const auto& lane : emulator::exchange({bits})) bits |= lane[0];
  return bits;
}

template <int kRegisters>
void lower_registers_to() {}
template <int kRegisters>
void raise_registers_to() {}

inline void stmatrix(void* to, const uint32_t (&pairs)[4]) {
  emulator::require_aligned(to);
  const auto& lanes = emulator::exchange({reinterpret_cast<uintptr_t>(to)});
  const uint32_t lane = ptx::thread_number() % 32;
  for (int matrix = 0; matrix < 4; ++matrix)
    reinterpret_cast<uint32_t*>(lanes[8 * matrix + lane / 4][0])[lane % 4] = pairs[matrix];
}

void finish_before_wgmma(auto& /*sums*/) {}
void wgmma_wait(auto& /*sums*/) { ptx::converge_warp(); }
inline void wgmma_commit_and_wait_for_earlier() { ptx::converge_warp(); }

template <class T, bool kColumnMajor, int kOctets>
void wgmma(float (&sums)[kOctets][4], uint32_t a, uint32_t b) {
  const uint32_t thread = ptx::thread_number() % 128;
  const uint32_t row = thread / 32 * 16 + thread % 16;
  const char* own = emulator::swizzled(a * 16 + row * 128 + thread % 32 / 16 * 16);
  ptx::wgmma<T, kColumnMajor>(sums, ptx::ldmatrix(own), b);
}

}  // namespace lowrank::sm90
