#include "ops/bind.h"

#include <algorithm>

namespace lowrank::op {
namespace {

// In the order of DType.
constexpr std::array kScalarTypes{at::kFloat, at::kBFloat16, at::kHalf, at::kDouble};
static_assert(kScalarTypes.size() == kDTypes.size(), "a dtype needs its name in ATen");

// A null address means that an operand is absent, so a meta tensor gets one that is merely aligned.
void* address_of(const Tensor& tensor) {
  constexpr int64_t kAnywhere = 4096;
  if (tensor.is_meta() && tensor.numel() > 0)
    return reinterpret_cast<void*>(kAnywhere + tensor.storage_offset() * tensor.element_size());
  return tensor.is_meta() ? nullptr : const_cast<void*>(tensor.const_data_ptr());
}

// Counts from the last dimension. One that is missing or of size 1 is broadcast.
int64_t stride_from_end(const Tensor& tensor, int64_t back) {
  const int64_t dim = tensor.dim() - back;
  return dim < 0 || tensor.sizes()[dim] == 1 ? 0 : tensor.strides()[dim];
}

// The operands that step through the batch. The first kPerVector step through the vectors too.
enum Operand : uint8_t { kX, kY, kAdd, kSaved, kB, kA, kMiddle, kDiagonal, kOperands };
constexpr int kPerVector = kB;

// A dimension of the result other than its rows.
struct Axis {
  int64_t size = 1;
  std::array<int64_t, kOperands> stride{};

  bool shares_factors() const {
    return std::all_of(stride.begin() + kPerVector, stride.end(),
                       [](int64_t step) { return step == 0; });
  }
  bool continues(const Axis& inner) const {
    return std::ranges::equal(stride, inner.stride, [&](int64_t outer, int64_t step) {
      return outer == step * inner.size;
    });
  }
};

using Operands = std::array<const Tensor*, kOperands>;

// From the innermost, with neighbours merged where one stride walks both.
c10::SmallVector<Axis, 3> axes_of(const Operands& tensors, int64_t rows_back) {
  const Tensor& y = *tensors[kY];
  c10::SmallVector<Axis, 3> axes;
  for (int64_t back = 1; back <= y.dim(); ++back) {
    Axis axis{y.size(-back)};
    if (back == rows_back || axis.size == 1) continue;
    const bool is_batch = rows_back == 2 && back > 2;
    for (int i = 0; i < (is_batch ? kOperands : kPerVector); ++i) {
      // The strides of an empty tensor mean nothing.
      if (tensors[i]->defined() && tensors[i]->numel() > 0)
        axis.stride[i] = stride_from_end(*tensors[i], i >= kMiddle ? back - 1 : back);
    }
    if (!axes.empty() && axis.continues(axes.back())) {
      axes.back().size *= axis.size;
    } else {
      axes.push_back(axis);
    }
  }
  return axes;
}

Pair pair_of(const Call& call, size_t i, double scale) {
  const auto factor = [](const Tensor& tensor) {
    return Pair::Factor{address_of(tensor), tensor.stride(-2), tensor.stride(-1)};
  };
  return {{factor(call.b[i]), factor(call.a[i])}, scale, call.a[i].size(-1)};
}

}  // namespace

DType type_of(const Tensor& tensor) {
  const auto* found = std::ranges::find(kScalarTypes, tensor.scalar_type());
  TORCH_CHECK(found != kScalarTypes.end(),
              "lowrank::product takes only real floating-point tensors, but got ",
              tensor.scalar_type());
  return static_cast<DType>(found - kScalarTypes.begin());
}

Matrix view_of(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  return {address_of(tensor),
          tensor.stride(-2),
          tensor.stride(-1),
          {0, tensor.dim() > 2 ? tensor.stride(0) : 0},
          type_of(tensor)};
}

Matrix column_of(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  return {address_of(tensor), stride_from_end(tensor, 1), 0, {}, type_of(tensor)};
}

Dropout dropout_of(const Call& call) {
  if (!call.seed.defined()) return {};
  return {static_cast<const int64_t*>(address_of(call.seed)), call.dropout};
}

Quantization quantization_of(const Codebook& book) {
  const auto floats = [](const Tensor& tensor) {
    return tensor.defined() ? static_cast<const float*>(address_of(tensor)) : nullptr;
  };
  const bool is_nested = book.scale_table.defined();
  return {floats(book.table),
          address_of(book.scales),
          floats(book.scale_table),
          floats(book.group_scales),
          is_nested ? column_of(book.offset) : Matrix{},
          floor_log2(book.format[2]),
          is_nested ? floor_log2(book.format[3]) : 0};
}

Nonlinearity nonlinearity_of(const Call& call) {
  return {true,
          call.activation.value_or(Activation::kNone),
          static_cast<float>(call.inner_scale),
          static_cast<float>(call.eps),
          column_of(call.inner_bias),
          column_of(call.norm_weight)};
}

void BoundProblem::bind_slices(const Call& call) {
  sums_slices = call.summed;
  if (call.summed) scale = 1;
  n = 0;
  for (size_t i = 0; i < call.a.size(); ++i) {
    const Slice& slice = slices_.emplace_back(
        Slice{pair_of(call, i, call.summed ? call.scale_of(static_cast<int64_t>(i)) : 1),
              {stride_from_end(call.b[i], 3), stride_from_end(call.a[i], 3)},
              call.a[i].size(-2)});
    n = slice.rows + (call.summed ? 0 : n);
    k = std::max(k, slice.pair.rank);
  }
  slices = {slices_.data(), slices_.size()};
}

void BoundProblem::bind_index(const Call& call) {
  const int64_t entries = call.index.numel();
  index = {address_of(call.index),
           stride_from_end(call.index, 1),
           std::max<int64_t>(1, vectors / std::max<int64_t>(1, entries)),
           call.pairs(),
           call.index.scalar_type() == at::kLong,
           call.index_has_runs};
  if (call.ranks.defined()) {
    ranks = {static_cast<const int32_t*>(address_of(call.ranks)), stride_from_end(call.ranks, 2),
             stride_from_end(call.ranks, 1)};
  }
  if (!call.is_list()) {
    factor[kDown].batch_stride[1] = stride_from_end(call.b[0], 3);
    factor[kUp].batch_stride[1] = stride_from_end(call.a[0], 3);
    return;
  }
  list_.reserve(call.a.size());
  for (int64_t i = 0; i < call.pairs(); ++i) {
    list_.push_back(pair_of(call, i, call.scale_of(i)));
    k = std::max(k, list_.back().rank);
  }
  scale = 1;
  list = list_;
}

BoundProblem::BoundProblem(const Call& call, const Result& result, bool is_out) {
  const Tensor& a = call.a[0];
  const Tensor& b = call.b[0];
  const Operands tensors{&call.x, &result.y, &call.add,    &result.saved,
                         &b,      &a,        &call.middle, &call.diagonal};
  const int64_t rows_back = call.rows || call.x.dim() == 1 ? 1 : 2;
  auto axes = axes_of(tensors, rows_back);
  // The vectors are the longest axis along which the factors stay the same.
  Axis along;
  auto* longest = std::ranges::max_element(
      axes, {}, [](const Axis& axis) { return axis.shares_factors() ? axis.size : -1; });
  if (longest != axes.end() && longest->shares_factors()) {
    along = *longest;
    axes.erase(longest);
  }
  is_irregular = axes.size() > 2;
  axes.resize(2);

  const auto matrix = [&](Operand operand, int64_t row_stride, int64_t col_stride) {
    const Tensor& tensor = *tensors[operand];
    return Matrix{address_of(tensor),
                  row_stride,
                  col_stride,
                  {axes[1].stride[operand], axes[0].stride[operand]},
                  type_of(tensor)};
  };
  const auto columns = [&](Operand operand, int64_t back) {
    const Tensor& tensor = *tensors[operand];
    return tensor.defined() ? matrix(operand, stride_from_end(tensor, back), along.stride[operand])
                            : Matrix{};
  };
  n = a.size(-2);
  k = a.size(-1);
  m = b.size(-1);
  vectors = along.size;
  batch = {axes[1].size, axes[0].size};
  factor = {matrix(kB, b.stride(-2), b.stride(-1)), matrix(kA, a.stride(-2), a.stride(-1))};
  x = columns(kX, rows_back);
  y = columns(kY, rows_back);
  add = columns(kAdd, rows_back);
  saved = columns(kSaved, rows_back);
  middle = columns(kMiddle, 1);
  diagonal = columns(kDiagonal, 1);
  bias = column_of(call.bias);
  scales = column_of(call.scales);
  dropout = dropout_of(call);
  scale = call.scale[0];
  shift = call.shift.value_or(0);
  if (call.index.defined()) bind_index(call);
  if (call.packed) bind_slices(call);
  weight = call.is_quantized() ? Matrix{address_of(call.weight), m, 1, {}, x.type}
                               : view_of(call.weight);
  if (call.is_quantized()) quantization = quantization_of(call.codebook);
  if (call.activation) nonlinearity = nonlinearity_of(call);
  is_callers_y = is_out;
  has_batched_factors = a.dim() > 2 || b.dim() > 2;
}

}  // namespace lowrank::op
