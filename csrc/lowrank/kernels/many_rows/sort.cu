// Sorts each window of an index by pair, and cuts it into tiles.
#include "lowrank/arch/collectives.cuh"
#include "lowrank/blocks/index.cuh"
#include "lowrank/kernels/many_rows/params.h"

namespace lowrank::many_rows {

template <int kThreads>
__global__ __launch_bounds__(kThreads) void sort_kernel(const __grid_constant__ TileParams params,
                                                        const __grid_constant__ IndexParams index) {
  using Block = BlockCollectives<kThreads, kSortItems>;
  constexpr int kKeysOffset = sort_shared_bytes(kThreads * kSortItems) - kThreads * 4;
  static_assert(Block::kSharedBytes <= kKeysOffset);
  const VectorTiling& tiling = params.vectors;
  const int first = static_cast<int>(blockIdx.x) * tiling.run;
  const int count = min(tiling.run, tiling.vectors - first);
  const int own = thread_id() * kSortItems;
  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();

  // The sort is stable, so the items past the end stay there if they have the last pair's key.
  unsigned keys[kSortItems];
  int vectors[kSortItems];
#pragma unroll
  for (int i = 0; i < kSortItems; ++i) {
    vectors[i] = first + min(own + i, count - 1);
    const int pair = max(pair_of(index, load_entry(index, vectors[i])), kNoPair);
    keys[i] = own + i < count ? pair - kNoPair : index.pairs;
  }
  Block::sort(keys, vectors, 32 - __clz(max(index.pairs, 1)));

  unsigned* last_keys = shared_at<unsigned>(kKeysOffset);
  last_keys[thread_id()] = keys[kSortItems - 1];
  __syncthreads();
  int starts[kSortItems];  // Where each item's pair begins.
#pragma unroll
  for (int i = 0; i < kSortItems; ++i) {
    const unsigned before = i > 0 ? keys[i - 1] : last_keys[max(thread_id() - 1, 0)];
    starts[i] = keys[i] != before ? own + i : 0;
  }
  Block::inclusive_max(starts);
  const auto leads = [&](int i) {
    return own + i < count && ((own + i - starts[i]) & (tiling.tile_vectors - 1)) == 0;
  };
  int numbers[kSortItems];
#pragma unroll
  for (int i = 0; i < kSortItems; ++i) numbers[i] = leads(i) ? 1 : 0;
  const int total = Block::exclusive_sum(numbers);

  int* tiles =
      params.sorted.tiles + times(static_cast<int>(blockIdx.x), SortedIndex::pitch(tiling));
#pragma unroll
  for (int i = 0; i < kSortItems; ++i) {
    if (own + i < count) params.sorted.order[first + own + i] = vectors[i];
    if (!leads(i)) continue;
    tiles[2 * numbers[i]] = first + own + i;
    tiles[2 * numbers[i] + 1] = static_cast<int>(keys[i]) + kNoPair;
  }
  for (int number = total + thread_id(); number <= tiling.most_tiles; number += kThreads) {
    tiles[2 * number] = first + count;
  }
}

template <int kWindow>
const void* sort_kernel_handle() {
  return ptx::handle_of<sort_kernel<kWindow / kSortItems>>();
}

template const void* sort_kernel_handle<1024>();
template const void* sort_kernel_handle<4096>();

}  // namespace lowrank::many_rows
