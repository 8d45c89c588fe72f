// Sums, scans and sorts across a warp or a block, from CUB. Those of a block use the start of its
// shared memory, and end with a barrier so that the next may follow at once.
#pragma once

#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_scan.cuh>
#include <cub/warp/warp_reduce.cuh>

#include "lowrank/arch/thread.cuh"

namespace lowrank {

struct Larger {
  template <class Value>
  LOWRANK_DEVICE Value operator()(Value first, Value second) const {
    return max(first, second);
  }
};

// Lane 0 gets the result. A whole warp needs only shuffles, and no storage.
LOWRANK_DEVICE float warp_sum(float value) {
  cub::WarpReduce<float>::TempStorage none;
  return cub::WarpReduce<float>(none).Sum(value);
}

LOWRANK_DEVICE float warp_max(float value) {
  cub::WarpReduce<float>::TempStorage none;
  return cub::WarpReduce<float>(none).Reduce(value, Larger{});
}

// Each thread holds kItems neighbouring items.
template <int kThreads, int kItems>
class BlockCollectives {
  using Sort = cub::BlockRadixSort<unsigned, kThreads, kItems, int>;
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

 public:
  static constexpr int kSharedBytes =
      std::max(sizeof(typename Sort::TempStorage), sizeof(typename Scan::TempStorage));

  // Stable, by that many low bits of the keys.
  static LOWRANK_DEVICE void sort(unsigned (&keys)[kItems], int (&values)[kItems], int bits) {
    Sort(*shared_at<typename Sort::TempStorage>(0)).Sort(keys, values, 0, bits);
    __syncthreads();
  }

  static LOWRANK_DEVICE void inclusive_max(int (&values)[kItems]) {
    Scan(*shared_at<typename Scan::TempStorage>(0)).InclusiveScan(values, values, Larger{});
    __syncthreads();
  }

  // Returns the sum of all.
  static LOWRANK_DEVICE int exclusive_sum(int (&values)[kItems]) {
    int total = 0;
    Scan(*shared_at<typename Scan::TempStorage>(0)).ExclusiveSum(values, values, total);
    __syncthreads();
    return total;
  }
};

}  // namespace lowrank
