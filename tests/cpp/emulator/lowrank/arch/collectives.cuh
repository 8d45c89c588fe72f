// Stands in for csrc/lowrank/arch/collectives.cuh, since CUB does not compile as plain C++.
#pragma once

#include <numeric>
#include <span>
#include <tuple>

#include "lowrank/arch/thread.cuh"

namespace lowrank {

// As with CUB, only lane 0 gets the result.
template <class Combine>
float reduce_warp(float value, Combine combine) {
  for (int bit = 1; bit < kWarpSize; bit *= 2) {
    value = combine(value, __shfl_xor_sync(kWholeWarp, value, bit));
  }
  return lane_id() == 0 ? value : NAN;
}

inline float warp_sum(float value) { return reduce_warp(value, std::plus()); }
inline float warp_max(float value) { return reduce_warp(value, fmaxf); }

template <int kThreads, int kItems>
class BlockCollectives {
 public:
  static constexpr int kSharedBytes = kThreads * kItems * 8;

  static void sort(unsigned (&keys)[kItems], int (&values)[kItems], int bits) {
    using Item = std::pair<unsigned, int>;
    Item items[kItems];
    for (int i = 0; i < kItems; ++i) items[i] = {keys[i], values[i]};
    const auto key_of = [&](const Item& item) { return item.first & ((uint64_t{1} << bits) - 1); };
    on_all(items, [&](std::span<Item> all) { std::ranges::stable_sort(all, {}, key_of); });
    for (int i = 0; i < kItems; ++i) std::tie(keys[i], values[i]) = items[i];
  }

  static void inclusive_max(int (&values)[kItems]) {
    on_all(values, [](std::span<int> all) {
      std::inclusive_scan(all.begin(), all.end(), all.begin(), std::ranges::max);
    });
  }

  static int exclusive_sum(int (&values)[kItems]) {
    static int total;  // One block runs at a time.
    on_all(values, [](std::span<int> all) {
      total = 0;
      for (int& value : all) value = std::exchange(total, total + value);
    });
    return total;
  }

 private:
  // One thread changes the items of all.
  template <class Item, class Change>
  static void on_all(Item (&items)[kItems], Change change) {
    Item* all = shared_at<Item>(0);
    std::copy_n(items, kItems, all + thread_id() * kItems);
    __syncthreads();
    if (thread_id() == 0) change({all, kThreads * kItems});
    __syncthreads();
    std::copy_n(all + thread_id() * kItems, kItems, items);
    __syncthreads();
  }
};

}  // namespace lowrank
