// The one epilogue:  y = scale * product + add + bias + (diagonal + shift) * x.
#pragma once

#include "lowrank/blocks/elements.cuh"
#include "lowrank/blocks/operand_params.h"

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

// Those rows of a column, or zeros without a matrix. All loads are in flight together.
template <class T, int kCount>
LOWRANK_DEVICE Fragment<Acc<T>, kCount> read_rows(const Matrix& matrix, BatchCoord coord,
                                                  const int (&rows)[kCount], int col = 0) {
  Fragment<Acc<T>, kCount> result{};
  if (matrix.data == nullptr) return result;
  with_operand_type<T>(matrix.type, [&]<class Element>(Element) {
    const Element* column = static_cast<const Element*>(matrix.data) + coord.offset(matrix, 0, col);
    Element loaded[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      loaded[i] = load_coherent<Element>(column, times(rows[i], matrix.row_stride));
    }
    result = result.of(loaded);
  });
  return result;
}

// All that is added to those elements of a vector's scaled product.
template <class T, int kCount>
LOWRANK_DEVICE Fragment<Acc<T>, kCount> terms_of(const EpilogueParams& epilogue, BatchCoord coord,
                                                 const int (&rows)[kCount], int vector) {
  auto terms = read_rows<T>(epilogue.add, coord, rows, vector);
  const auto bias = read_rows<T>(epilogue.bias, coord, rows);
#pragma unroll
  for (int i = 0; i < kCount; ++i) terms.values[i] += bias.values[i];
  if (epilogue.diagonal.data || epilogue.shift != 0) {
    const auto diagonal = read_rows<T>(epilogue.diagonal, coord, rows);
    const auto x = read_rows<T>(epilogue.x, coord, rows, vector);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      terms.values[i] += (diagonal.values[i] + static_cast<Acc<T>>(epilogue.shift)) * x.values[i];
    }
  }
  return terms;
}

template <class T>
LOWRANK_DEVICE Acc<T> terms_of(const EpilogueParams& epilogue, BatchCoord coord, int row,
                               int vector) {
  return terms_of<T, 1>(epilogue, coord, {row}, vector).values[0];
}

// The same for kCount neighbouring rows of many vectors, without a diagonal. The bias is read once.
// With more than one row they are a whole, aligned chunk of `add`, or half of one that the caller
// loads.
template <class Y, int kCount>
class FragmentTerms {
 public:
  LOWRANK_DEVICE FragmentTerms(const EpilogueParams& epilogue, int row)
      : add_(epilogue.add), row_(row) {
    if (!LOWRANK_RARELY(epilogue.bias.data != nullptr)) return;
    int rows[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) rows[i] = row + i;
    bias_ = read_rows<float>(epilogue.bias, {}, rows);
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
    float terms[kPerChunk<Y>];
    if constexpr (kCount == 1) {
      terms[0] = static_cast<float>(loaded);
    } else {
      unpack<Y>(loaded, terms);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      products[i] = scale.apply(products[i], terms[i] + bias_.values[i]);
  }

 private:
  const Matrix& add_;
  int row_;
  Fragment<float, kCount> bias_{};
};

}  // namespace lowrank
