// The floor: one plain kernel that only reads as many bytes as a call must move. It is the
// yardstick of every bar, so it must not be tuned.
#include <algorithm>

#include "floor.h"

namespace {

constexpr int kThreads = 512;
constexpr int kLoads = 4;
constexpr int64_t kMaxBlocks = 528;

__device__ uint4 stream_load(const uint4* address) {
  uint4 word;
  asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(word.x), "=r"(word.y), "=r"(word.z), "=r"(word.w)
               : "l"(address));
  return word;
}

__global__ __launch_bounds__(kThreads) void read_only(const uint4* first, int64_t first_words,
                                                      const uint4* second, int64_t second_words,
                                                      unsigned* sink) {
  const int64_t stride = int64_t{gridDim.x} * kThreads;
  const int64_t total = first_words + second_words;
  unsigned mixed = 0;
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < total; i += kLoads * stride) {
    uint4 words[kLoads];
#pragma unroll
    for (int u = 0; u < kLoads; ++u) {
      const int64_t j = i + u * stride;
      words[u] = j < total ? stream_load(j < first_words ? first + j : second + (j - first_words))
                           : uint4{};
    }
#pragma unroll
    for (int u = 0; u < kLoads; ++u) mixed ^= words[u].x ^ words[u].y ^ words[u].z ^ words[u].w;
  }
  if (mixed == 0x12345679U) sink[1] = mixed;  // Keeps the loads alive.
}

// The floor's loads would not do, since L2 evicts their lines before any others.
__global__ void flush(const uint4* data, unsigned* sink) {
  if (data[int64_t{blockIdx.x} * kThreads + threadIdx.x].x == 0x12345679U) sink[1] = 1;
}

__global__ void tick(unsigned* counter) { ++*counter; }

}  // namespace

cudaError_t lowrank_read_only(const void* data, int64_t bytes, unsigned* sink,
                              cudaStream_t stream) {
  const int64_t words = (bytes + 15) / 16;
  const auto* first = static_cast<const uint4*>(data);
  const int64_t blocks = std::min(kMaxBlocks, (words + kThreads - 1) / kThreads);
  read_only<<<blocks, kThreads, 0, stream>>>(first, words / 2, first + words / 2, words - words / 2,
                                             sink);
  return cudaGetLastError();
}

cudaError_t lowrank_flush(const void* data, int64_t bytes, unsigned* sink, cudaStream_t stream) {
  flush<<<bytes / 16 / kThreads, kThreads, 0, stream>>>(static_cast<const uint4*>(data), sink);
  return cudaGetLastError();
}

cudaError_t lowrank_tick(unsigned* counter, cudaStream_t stream) {
  tick<<<1, 1, 0, stream>>>(counter);
  return cudaGetLastError();
}
