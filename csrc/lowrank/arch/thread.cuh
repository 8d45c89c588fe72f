// Where a thread is in its block, and the block's shared memory.
#pragma once

#include "lowrank/arch/ptx.cuh"
#include "lowrank/core/device.h"

#define LOWRANK_DEVICE __device__ __forceinline__

// A taken branch costs 20 cycles, and 90 into code that has not run yet, so the usual case is
// kept in a straight line.
#define LOWRANK_RARELY(condition) __builtin_expect(static_cast<bool>(condition), 0)

namespace lowrank {

inline constexpr unsigned kWholeWarp = 0xffffffffU;

LOWRANK_DEVICE int thread_id() { return static_cast<int>(ptx::thread_number()); }
LOWRANK_DEVICE int lane_id() { return static_cast<int>(ptx::thread_number() % kWarpSize); }
LOWRANK_DEVICE int warp_id() { return static_cast<int>(ptx::thread_number() / kWarpSize); }

template <class T>
LOWRANK_DEVICE T* shared_at(int offset) {
  return reinterpret_cast<T*>(ptx::shared_memory() + offset);
}

// thread_id(), where what follows from it must not be computed ahead of a loop and held in
// registers.
LOWRANK_DEVICE int fresh_thread_id() { return ptx::opaque(thread_id()); }

// A quad is four neighbouring lanes, which share a row in mma's layouts. With q = quad_id() and
// i = lane_in_quad(), each register of a lane holds the elements 2i and 2i + 1 of these:
//
//   first operand, 16 x 16       second operand, 16 x 8       sums, 16 x 8 (two floats each)
//            cols 0-7  8-15                   column q                   cols 0-7
//   row q       [0]    [2]       rows 0-7       [0]           row q      [0] [1]
//   row q + 8   [1]    [3]       rows 8-15      [1]           row q + 8  [2] [3]
LOWRANK_DEVICE int quad_id() { return lane_id() / 4; }
LOWRANK_DEVICE int lane_in_quad() { return lane_id() % 4; }

}  // namespace lowrank
