// How the codes and the scales of a 4-bit weight are read. core/problem.h has the format.
#pragma once

#include "lowrank/blocks/elements.cuh"

namespace lowrank {

// A block's scale, in two steps, so that other work can be done while its loads are in flight.
struct LoadedScale {
  uint32_t bits = 0;
  float of_group = 1;

  static LOWRANK_DEVICE LoadedScale load(const Quantization& format, auto block) {
    const bool is_nested = format.scale_table != nullptr;
    const char* own =
        static_cast<const char*>(format.scales) + uint64_t{is_nested ? 1U : 4U} * block;
    if (!is_nested) return {load_coherent<uint32_t>(own, 0)};
    return {load_coherent<uint8_t>(own, 0),
            load_coherent<float>(format.group_scales, block >> format.group_log2)};
  }

  // `scale_table` and `offset` are the format's, or copies. The product is rounded by itself, as
  // bitsandbytes and ATen round it.
  LOWRANK_DEVICE float value(const Quantization& format, const float* scale_table,
                             float offset) const {
    const float own = format.scale_table == nullptr ? __uint_as_float(bits) : scale_table[bits];
    return __fmul_rn(own, of_group) + offset;
  }
};

LOWRANK_DEVICE float scale_offset(const Quantization& format) {
  return format.scale_table == nullptr ? 0 : read<float>(format.offset, 0);
}

// Element i of the eight in a word of codes.
LOWRANK_DEVICE int code_at(uint32_t word, int i) { return word >> 4 * (i ^ 1) & 15; }

// Reads runs of eight elements, in float32. Its table is in the first kBytes of shared memory.
class ExactDequantizer {
 public:
  static constexpr int kBytes = 16 * sizeof(float);
  static constexpr int kRun = 8;

  // All threads of the block make one. The kernel has waited for the one before it.
  LOWRANK_DEVICE ExactDequantizer(const void* codes, const Quantization& format, int64_t elements)
      : codes_(static_cast<const uint8_t*>(codes)),
        format_(format),
        whole_words_(misalignment(codes) % kWordBytes == 0 ? elements / kRun : 0),
        bytes_((elements + 1) / 2),
        offset_(scale_offset(format)) {
    if (thread_id() < 16) shared_at<float>(0)[thread_id()] = format.table[thread_id()];
    __syncthreads();
  }

  struct Loaded {
    uint32_t word = 0;
    LoadedScale scale;
  };

  // For the elements from kRun * run on, of which the first exists.
  LOWRANK_DEVICE Loaded load(int64_t run) const {
    Loaded loaded{.scale = LoadedScale::load(format_, run * kRun >> format_.block_log2)};
    if (run < whole_words_) {
      loaded.word = reinterpret_cast<const uint32_t*>(codes_)[run];
      return loaded;
    }
#pragma unroll 1
    for (int i = 0; i < kWordBytes && run * kWordBytes + i < bytes_; ++i)
      loaded.word |= uint32_t{codes_[run * kWordBytes + i]} << 8 * i;
    return loaded;
  }

  LOWRANK_DEVICE void expand(const Loaded& loaded, float (&values)[kRun]) const {
    const float scale = loaded.scale.value(format_, format_.scale_table, offset_);
#pragma unroll
    for (int i = 0; i < kRun; ++i) values[i] = shared_at<float>(0)[code_at(loaded.word, i)] * scale;
  }

 private:
  const uint8_t* codes_;
  const Quantization& format_;
  int64_t whole_words_;
  int64_t bytes_;
  float offset_;
};

}  // namespace lowrank
