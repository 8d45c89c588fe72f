// Turns a 4-bit W into mma's operands. A byte holds two neighbours, so one look-up in shared memory
// gives a register of them, and one multiplication applies the block's scale.
//
// Shared memory:  [ byte 0: a copy for each lane | byte 1 | ... | scales' table | their offset ]
//
// With a copy for each lane, no two lanes ever ask the same bank.
#pragma once

#include "lowrank/blocks/quantization.cuh"
#include "lowrank/kernels/layer/params.h"

namespace lowrank::layer {

template <class T>
class Dequantizer {
 public:
  static constexpr int kRunLog2 = 5;

  LOWRANK_DEVICE explicit Dequantizer(const QuantizedParams& params)
      : params_(params), own_copy_(params.table_offset + lane_id() * kWordBytes) {}

  // By the first so many threads, for those rows. A barrier must follow.
  LOWRANK_DEVICE void prepare(int threads, int top, int rows) const {
    const Quantization& format = params_.format;
    const bool is_nested = format.scale_table != nullptr;
    const float value = load_coherent<float>(format.table, lane_id() % 16);
    const float offset = scale_offset(format);
    // There are at least 128 threads.
    float2 scales{};
    if (is_nested && thread_id() < 128) {
      scales = {load_coherent<float>(format.scale_table, 2 * thread_id()),
                load_coherent<float>(format.scale_table, 2 * thread_id() + 1)};
    }
    const uint32_t first = block_of(run_at(top, 0));
    const uint32_t last = block_of(run_at(top + rows - 1, params_.cols));
    prefetch(threads, format.scales, is_nested ? 1 : 4, first, last);
    if (is_nested)
      prefetch(threads, format.group_scales, 4, first >> format.group_log2,
               last >> format.group_log2);
#pragma unroll 4
    for (int chunk = thread_id(); chunk < 256 * kLineChunks; chunk += threads) {
      const int byte = chunk / kLineChunks;
      const uint32_t pair = narrow_pair<T>(__shfl_sync(kWholeWarp, value, code_at(byte, 0)),
                                           __shfl_sync(kWholeWarp, value, code_at(byte, 1)));
      shared_at<uint4>(params_.table_offset)[chunk] = {pair, pair, pair, pair};
    }
    if (thread_id() < 128) reinterpret_cast<float2*>(scale_table())[thread_id()] = scales;
    if (thread_id() == 0) scale_table()[256] = offset;
  }

  // It counts W's runs of 32 codes. Past the last row or column it is the last one's, which x's
  // zeros or the store leave out.
  LOWRANK_DEVICE uint32_t run_at(int row, int col) const {
    return static_cast<uint32_t>(min(row, params_.rows - 1)) * (params_.cols >> kRunLog2) +
           (min(col, params_.cols - 1) >> kRunLog2);
  }

  LOWRANK_DEVICE LoadedScale load_scale(uint32_t run) const {
    return LoadedScale::load(params_.format, block_of(run));
  }

  LOWRANK_DEVICE float scale(const LoadedScale& loaded) const {
    return loaded.value(params_.format, scale_table(), scale_table()[256]);
  }

  // What selects that byte of a word, for pair().
  static LOWRANK_DEVICE uint32_t selector(int byte) { return kCacheLineBytes << 8 * byte; }

  // Both halves of `scales` are the block's scale.
  LOWRANK_DEVICE uint32_t pair(uint32_t word, uint32_t selector, uint32_t scales) const {
    return multiply_pairs<T>(*shared_at<uint32_t>(__dp4a(word, selector, own_copy_)), scales);
  }

 private:
  static constexpr int kLineChunks = kCacheLineBytes / kChunkBytes;
  static_assert(kTableBytes >= 256 * kCacheLineBytes + 257 * sizeof(float));

  LOWRANK_DEVICE float* scale_table() const {
    return shared_at<float>(params_.table_offset + 256 * kCacheLineBytes);
  }

  LOWRANK_DEVICE uint32_t block_of(uint32_t run) const {
    return run >> (params_.format.block_log2 - kRunLog2);
  }

  // Asks L2 for the elements of that size from `first` to `last`.
  static LOWRANK_DEVICE void prefetch(int threads, const void* data, int size, uint32_t first,
                                      uint32_t last) {
    const int per_line = kCacheLineBytes / size;
#pragma unroll 1
    for (uint32_t at = first + thread_id() * per_line; at < last + per_line;
         at += threads * per_line)
      ptx::prefetch_l2(static_cast<const char*>(data) + int64_t{min(at, last)} * size);
  }

  const QuantizedParams& params_;
  uint32_t own_copy_;
};

}  // namespace lowrank::layer
