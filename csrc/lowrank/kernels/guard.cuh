// Mends a float16 product that a BLAS computed, where B X overflowed on its way. It is one short
// launch when nothing did.
#pragma once

#include "lowrank/kernels/generic.cuh"

namespace lowrank {

// `narrow` is diag(middle) B X as the BLAS left it. A warp checks one vector, and the block
// computes again in float32 each that is not finite. problem.kept holds its float32 B X.
template <class T>
__global__ __launch_bounds__(kThreads) void guard_kernel(const __grid_constant__ Args args,
                                                         const __grid_constant__ Matrix narrow) {
  const Problem& problem = args.problem;
  const Place place = place_of(args, args.first_z + blockIdx.z);
  const int64_t first = int64_t{blockIdx.x} * kWarps;
  const Team team(args);

  bool finite = true;
  if (first + warp_id() < problem.vectors) {
#pragma unroll 8
    for (int64_t row = lane_id(); row < problem.k; row += kWarpSize) {
      finite &= isfinite(read<T>(narrow, place.offset(narrow, row, first + warp_id())));
    }
  }
  bool* overflowed = shared_at<bool>(0);
  const bool any = __ballot_sync(kWholeWarp, !finite) != 0;
  if (lane_id() == 0) overflowed[warp_id()] = any;
  __syncthreads();

  for (int i = 0; i < kWarps; ++i) {
    if (!overflowed[i]) continue;
    const auto vector = static_cast<int>(first + i);
    const auto wide = [&](int64_t row) -> float& {
      return static_cast<float*>(problem.kept.data)[place.offset(problem.kept, row, vector)];
    };
    plain_product<T>(
        source_at<T>(args, kDown, place), 0, args.phase[kDown].source.rows,
        [&](int64_t at) { return read<T>(problem.x, place.offset(problem.x, at, vector)); },
        [&](int row, float sum) {
          const Matrix& middle = problem.middle;
          wide(row) = middle.data ? sum * read<T>(middle, place.offset(middle, row)) : sum;
        });
    __syncthreads();
    plain_product<T>(source_at<T>(args, kUp, place), 0, args.phase[kUp].source.rows, wide,
                     [&](int row, float sum) {
                       const float terms = terms_of<T>(problem, place, row, vector);
                       write<T>(problem.y, place.offset(problem.y, row, vector),
                                sum * scale_of<T>(problem, 0) + terms);
                     });
  }
}

}  // namespace lowrank
