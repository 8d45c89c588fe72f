#include "lowrank/api.h"
#include "lowrank/blocks/index.cuh"
#include "lowrank/kernels/backward/slab_params.h"
#include "lowrank/runtime/launch.h"

namespace lowrank::sort_index {
namespace {

constexpr int kWarps = 16;
constexpr int kAtOnce = 8;

// A block places the entries of one pair, and reads all of the index to find where. Each warp takes
// a run of it. All entries that are out of range come first.
__global__ __launch_bounds__(kWarps* kWarpSize) void sort_kernel(
    const __grid_constant__ IndexParams index, int entries, int64_t* order, int64_t* starts) {
  const int own = static_cast<int>(blockIdx.x) - kFirstPair;
  const int share = round_up(ceil_div(entries, kWarps), kWarpSize);
  const int end = min(entries, (warp_id() + 1) * share);
  // Calls visit(entry, pair) for the warp's run. Past its end, the pair is greater than any.
  const auto for_each_entry = [&](auto visit) {
#pragma unroll 1
    for (int first = warp_id() * share; first < end; first += kAtOnce * kWarpSize) {
      int2 loaded[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        loaded[i] = load_entry(index, min(first + i * kWarpSize + lane_id(), end - 1));
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int entry = first + i * kWarpSize + lane_id();
        visit(entry, entry < end ? pair_of(index, loaded[i]) : INT32_MAX);
      }
    }
  };
  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();
  int2 counts{};  // Of the lesser pairs' entries, and of this one's.
  for_each_entry([&](int /*entry*/, int pair) {
    counts.x += __popc(__ballot_sync(kWholeWarp, pair < own));
    counts.y += __popc(__ballot_sync(kWholeWarp, pair == own));
  });
  int2* const by_warp = shared_at<int2>(0);
  if (lane_id() == 0) by_warp[warp_id()] = counts;
  __syncthreads();
  int place = 0;
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp)
    place += by_warp[warp].x + (warp < warp_id() ? by_warp[warp].y : 0);
  if (thread_id() == 0 && blockIdx.x > 0) starts[blockIdx.x - 1] = place;
  if (counts.y == 0) return;
  for_each_entry([&](int entry, int pair) {
    const unsigned matches = __ballot_sync(kWholeWarp, pair == own);
    if (pair == own) order[place + __popc(matches & ((1U << lane_id()) - 1))] = entry;
    place += __popc(matches);
  });
}

}  // namespace

void launch(const Index& index, int64_t entries, int64_t* order, int64_t* starts,
            const Context& context) {
  static const Kernel kernel{ptx::handle_of<sort_kernel>()};
  const IndexParams params = index_params(index);
  const auto count = static_cast<int>(entries);
  launch_kernel(kernel,
                {.grid = dim3(index.pairs + kFirstPair + 1),
                 .block = dim3(kWarps * kWarpSize),
                 .shared_bytes = kWarps * sizeof(int2),
                 .dependent = true},
                context, {&params, &count, &order, &starts});
}

}  // namespace lowrank::sort_index
