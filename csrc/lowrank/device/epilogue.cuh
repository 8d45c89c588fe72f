// The one epilogue:  y = scale * product + add + bias + (diagonal + shift) * x.
#pragma once

#include "lowrank/device/elements.cuh"
#include "lowrank/device/operand_params.h"

namespace lowrank {

// What becomes of a vector's product. One that is missing is selected away, never multiplied by 0:
// its sums may be anything, since nothing wrote them.
template <class Value>
struct Scale {
  Value factor;
  bool has_product = true;

  static LOWRANK_DEVICE Scale missing() { return {0, false}; }
  // An index out of range cannot raise without stalling the stream, so its result is NaN.
  static LOWRANK_DEVICE Scale out_of_range() { return {static_cast<Value>(NAN), false}; }

  LOWRANK_DEVICE Value apply(Value product, Value terms) const {
    return (has_product ? product : Value{1}) * factor + terms;
  }
};

template <class T>
LOWRANK_DEVICE Acc<T> scale_of(const EpilogueParams& epilogue, int64_t pair) {
  auto scale = static_cast<Acc<T>>(epilogue.scale);
  const Matrix& scales = epilogue.scales;
  if (scales.data == nullptr) return scale;
  // A scale may have any floating-point type, whatever the factors have.
  const int64_t offset = pair * scales.row_stride;
  if (scales.type != DType::kFloat64) return scale * read<float>(scales, offset);
  return scale * static_cast<Acc<T>>(read<double>(scales, offset));
}

// All that is added to one element of the scaled product.
template <class T>
LOWRANK_DEVICE Acc<T> terms_of(const EpilogueParams& epilogue, BatchCoord coord, int row,
                               int vector) {
  const auto element = [&](const Matrix& matrix, int col) {
    return matrix.data ? read<T>(matrix, coord.offset(matrix, row, col)) : Acc<T>{0};
  };
  Acc<T> terms = element(epilogue.add, vector) + element(epilogue.bias, 0);
  if (epilogue.diagonal.data || epilogue.shift != 0) {
    terms += (element(epilogue.diagonal, 0) + static_cast<Acc<T>>(epilogue.shift)) *
             element(epilogue.x, vector);
  }
  return terms;
}

// The same for kCount neighbouring rows of many vectors, without a diagonal. The bias is read once.
// With more than one row they are a whole, aligned chunk of `add`.
template <class Y, int kCount>
class FragmentTerms {
 public:
  LOWRANK_DEVICE FragmentTerms(const EpilogueParams& epilogue, int row)
      : add_(epilogue.add), row_(row) {
    if (epilogue.bias.data == nullptr) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      bias_[i] = read<float>(epilogue.bias, times(row + i, epilogue.bias.row_stride));
  }

  // In two steps, so that the loads for several vectors can be in flight.
  using Loaded = std::conditional_t<kCount == 1, Y, uint4>;

  LOWRANK_DEVICE Loaded load(int vector) const {
    if (add_.data == nullptr) return {};
    const int64_t offset = times(row_, add_.row_stride) + times(vector, add_.col_stride);
    if constexpr (kCount == 1) {
      return load_coherent<Y>(add_.data, offset);
    } else {
      return ptx::ld_streaming(static_cast<const Y*>(add_.data) + offset);
    }
  }

  LOWRANK_DEVICE void apply(const Scale<float>& scale, const Loaded& loaded,
                            float* products) const {
    float terms[kCount];
    if constexpr (kCount == 1) {
      terms[0] = static_cast<float>(loaded);
    } else {
      unpack<Y>(loaded, terms);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) products[i] = scale.apply(products[i], terms[i] + bias_[i]);
  }

 private:
  const Matrix& add_;
  int row_;
  float bias_[kCount] = {};
};

}  // namespace lowrank
