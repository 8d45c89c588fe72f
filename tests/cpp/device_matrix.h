// A batch of strided matrices on the device, with NaN in every byte around and between them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime_api.h>

#include <cstring>
#include <memory>
#include <random>
#include <vector>

#include "lowrank/core/math.h"
#include "lowrank/core/problem.h"
#include "lowrank/runtime/launch.h"

namespace lowrank::testing {

inline std::shared_ptr<void> upload(const void* data, size_t bytes) {
  void* pointer = nullptr;
  // Kernels read whole chunks.
  check_cuda(cudaMalloc(&pointer, round_up<size_t>(bytes + (bytes == 0 ? 1 : 0), kChunkBytes)));
  check_cuda(cudaMemcpy(pointer, data, bytes, cudaMemcpyHostToDevice));
  return {pointer, cudaFree};
}

struct Arrangement {
  bool column_major = false;
  int step = 1;     // Between the elements of a line.
  int padding = 0;  // After each line.
  int offset = 0;
  int guard = 0;  // Elements before the first and after the last.
};

class DeviceMatrix {
 public:
  DeviceMatrix() = default;
  DeviceMatrix(DType type, int64_t batch, int64_t rows, int64_t cols, const Arrangement& how)
      : batch_(batch), rows_(rows), cols_(cols), offset_(how.guard + how.offset) {
    const int64_t line = (how.column_major ? rows : cols) * how.step + how.padding;
    view_ = {nullptr,
             how.column_major ? how.step : line,
             how.column_major ? line : how.step,
             {0, batch > 1 ? line * (how.column_major ? cols : rows) : 0},
             type};
    const int64_t end = rows * cols == 0 ? offset_ : position(batch - 1, rows - 1, cols - 1) + 1;
    host_.assign((end + how.guard) * size_of(type), '\xff');
    send();
  }

  void randomize(std::mt19937& random) {
    std::normal_distribution<double> normal;
    fill([&](int64_t, int64_t) { return normal(random); });
  }

  // With value_at(row, col).
  template <class ValueAt>
  void fill(ValueAt value_at) {
    for (int64_t i = 0; i < batch_ * rows_ * cols_; ++i) {
      char* at = &host_[position(i / cols_ / rows_, i / cols_ % rows_, i % cols_) * size()];
      with_type([&]<class T>(T) {
        const auto value = static_cast<T>(value_at(i / cols_ % rows_, i % cols_));
        std::memcpy(at, &value, sizeof value);
      });
    }
    send();
  }

  void fetch() {
    check_cuda(cudaMemcpy(host_.data(), device_.get(), host_.size(), cudaMemcpyDeviceToHost));
  }

  double at(int64_t problem, int64_t row, int64_t col = 0) const {
    double result = 0;
    with_type([&]<class T>(T value) {
      std::memcpy(static_cast<void*>(&value), &host_[position(problem, row, col) * size()], size());
      result = static_cast<double>(value);
    });
    return result;
  }

  // The bytes that belong to no element are as they were.
  bool surroundings_intact() const {
    std::vector<char> rest = host_;
    for (int64_t i = 0; i < batch_ * rows_ * cols_; ++i) {
      std::memset(&rest[position(i / cols_ / rows_, i / cols_ % rows_, i % cols_) * size()], 0xff,
                  size());
    }
    return rest == std::vector<char>(rest.size(), '\xff');
  }

  const Matrix& view() const { return view_; }
  const std::vector<char>& bytes() const { return host_; }
  explicit operator bool() const { return view_.data != nullptr; }

 private:
  int64_t size() const { return size_of(view_.type); }

  int64_t position(int64_t problem, int64_t row, int64_t col) const {
    return offset_ + problem * view_.batch_stride[1] + row * view_.row_stride +
           col * view_.col_stride;
  }

  template <class Visit>
  void with_type(Visit visit) const {
    if (view_.type == DType::kFloat32) visit(float{});
    if (view_.type == DType::kBFloat16) visit(__nv_bfloat16{});
    if (view_.type == DType::kFloat16) visit(__half{});
    if (view_.type == DType::kFloat64) visit(double{});
  }

  void send() {
    device_ = upload(host_.data(), host_.size());
    view_.data = static_cast<char*>(device_.get()) + offset_ * size();
  }

  int64_t batch_ = 0;
  int64_t rows_ = 0;
  int64_t cols_ = 0;
  int64_t offset_ = 0;
  Matrix view_;
  std::vector<char> host_;
  std::shared_ptr<void> device_;
};

}  // namespace lowrank::testing
