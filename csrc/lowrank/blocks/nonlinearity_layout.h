// What blocks/nonlinearity.cuh takes of a block's shared memory: a sum of squares for each warp,
// and two floats for each rank.
#pragma once

namespace lowrank {

inline constexpr int kWarpSquaresBytes = 32;

constexpr int nonlinearity_bytes(int ranks) { return kWarpSquaresBytes + 2 * 4 * ranks; }

}  // namespace lowrank
