// Copies of an operand's lines into shared memory. A line keeps its place within a word, so rows
// of any alignment arrive by aligned copies, and the image is still a plain strided matrix.
#pragma once

#include "lowrank/kernels/task.cuh"

namespace lowrank {

// An operand in shared memory, by strides in bytes. `outer` counts rows, or vectors.
struct SharedMatrix {
  const char* data;
  int outer_step;
  int depth_step;
  bool aligned;  // Every line starts on a word.
  bool depth_major;

  template <class T>
  LOWRANK_DEVICE const T& at(int outer, int depth) const {
    return *reinterpret_cast<const T*>(data + outer * outer_step + depth * depth_step);
  }
};

// Starts the copy of all words that hold any of a line's bytes. `to` and `from` have the same lead.
LOWRANK_DEVICE void copy_line(char* to, const char* from, int bytes, int lane, int lanes) {
  const int lead = lead_of(from);
#pragma unroll 1
  for (int at = lane * kWordBytes - lead; at < bytes; at += lanes * kWordBytes) {
    ptx::copy_word(to + at, from + at);
  }
}

// The pitch of an image whose source has lines `line_bytes` apart.
LOWRANK_DEVICE int pitch_of(const Image& image, int64_t line_bytes) {
  return image.flat ? image.pitch : image.pitch + static_cast<int>(line_bytes & (kWordBytes - 1));
}

// Copies `lines` lines of `bytes` each. The i-th is line picks[i] of the source.
template <int kBlock>
LOWRANK_DEVICE void copy_lines(const Image& image, char* to, const char* from, int64_t line_bytes,
                               int lines, int bytes, const Vectors& picks) {
  if (image.flat) return copy_line(to, from, (lines - 1) * image.pitch + bytes, thread_id(), kBlock);
  const int lanes = 1 << image.lanes_log2;
  const int pitch = pitch_of(image, line_bytes);
#pragma unroll 1
  for (int line = thread_id() >> image.lanes_log2; line < lines;
       line += kBlock >> image.lanes_log2) {
    copy_line(to + line * pitch, from + picks[line] * line_bytes, bytes, thread_id() & (lanes - 1),
              lanes);
  }
}

// `count` rows, or vectors, of an operand, staged a chunk of the depth at a time.
class StagedOperand {
 public:
  // The strides count elements of `size` bytes. `picks` chooses the rows or vectors.
  LOWRANK_DEVICE StagedOperand(const Image& image, const void* data, int64_t offset,
                               int64_t outer_stride, int64_t depth_stride, int size,
                               const Vectors& picks)
      : image_(image),
        data_(static_cast<const char*>(data) + (offset + picks.first * outer_stride) * size),
        depth_bytes_(depth_stride * size),
        size_(size),
        picks_{0, picks.count, picks.listed} {
    line_bytes_ = image.depth_major ? depth_bytes_ : outer_stride * size;
    element_bytes_ = image.depth_major ? outer_stride * size : depth_bytes_;
    // Listed lines keep a common lead only if they are whole words apart.
    by_words_ = element_bytes_ == size && (!picks.listed || line_bytes_ % kWordBytes == 0);
  }

  // `start` is a multiple of kDepthStep, so that every chunk has the same lead.
  LOWRANK_DEVICE void copy(char* stage, int start, int depth) const {
    const char* from = data_ + start * depth_bytes_;
    const int lines = image_.depth_major ? depth : picks_.count;
    const int length = image_.depth_major ? picks_.count : depth;
    if (by_words_) {
      copy_lines<kThreads>(image_, stage + lead_of(data_), from, line_bytes_, lines, length * size_,
                           picks_);
    } else {
      copy_elements(stage, image_.pitch, from, line_bytes_, element_bytes_, lines, length, size_,
                    picks_.listed);
    }
  }

  LOWRANK_DEVICE SharedMatrix in(const char* stage) const {
    const int lead = by_words_ ? lead_of(data_) : 0;
    const int pitch = by_words_ ? pitch_of(image_, line_bytes_) : image_.pitch;
    return {stage + lead, image_.depth_major ? size_ : pitch, image_.depth_major ? pitch : size_,
            (lead | pitch) % kWordBytes == 0, image_.depth_major};
  }

 private:
  // Any strides, two bytes at a time. It is rare, so it stays out of the hot code.
  static __device__ __noinline__ void copy_elements(char* to, int pitch, const char* from,
                                                    int64_t line_bytes, int64_t element_bytes,
                                                    int lines, int length, int size,
                                                    const uint8_t* listed) {
    const int pieces = length * size / 2;
#pragma unroll 4
    for (int i = thread_id(); i < lines * pieces; i += kThreads) {
      const int line = i / pieces;
      const int at = i % pieces * 2;
      const char* element = from + (listed ? listed[line] : line) * line_bytes +
                            (at >> (__ffs(size) - 1)) * element_bytes;
      *reinterpret_cast<uint16_t*>(to + line * pitch + at) =
          *reinterpret_cast<const uint16_t*>(element + (at & (size - 1)));
    }
  }

  const Image& image_;
  const char* data_;
  int64_t depth_bytes_;
  int64_t line_bytes_;
  int64_t element_bytes_;
  int size_;
  Vectors picks_;
  bool by_words_;
};

// The share of a staged tile that one warp multiplies.
struct WarpShare {
  int row;
  int rows;  // Not positive for a warp without rows.
  int vectors;
  int part;  // The warp takes every `parts`-th step of the depth.
  int parts;
};

}  // namespace lowrank
