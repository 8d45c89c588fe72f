// One product, in tensors. matmul, linear and their gradients for the vectors are all this.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>
#include <c10/util/SmallVector.h>

#include <optional>
#include <vector>

namespace lowrank::op {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Tensors = c10::SmallVector<Tensor, 1>;

// Absent tensors are undefined.
struct Call {
  // One matrix, batch or stack each; or the matrices of a list, where a hole has rank 0; or with
  // `packed`, a matrix or a stack for each slice.
  Tensors a;
  Tensors b;
  Tensor x;
  Tensor weight;
  Tensor middle;
  Tensor diagonal;
  Tensor bias;
  Tensor add;
  Tensor scales;
  Tensor index;
  Tensor seed;  // It draws the dropout's mask. Without one, ATen draws the mask.
  c10::SmallVector<double, 1> scale{1.0};  // One number, or one for each pair of a list.
  std::optional<double> shift;             // A diagonal given as a number.
  double dropout = 0;
  bool rows = false;    // x is (..., m), as in linear, not (m,) or (..., m, b).
  bool packed = false;  // The results of all entries of `a` and `b` lie side by side.
  bool keep = false;    // Also return diag(middle) B x, for the backward pass.

  bool is_list() const { return index.defined() && !packed && a[0].dim() == 2; }
  bool is_layer() const { return packed || weight.defined() || dropout > 0; }
  int64_t pairs() const { return is_list() ? static_cast<int64_t>(a.size()) : a[0].size(0); }
  double scale_of(int64_t pair) const { return scale[scale.size() > 1 ? pair : 0]; }

  template <class Self, class Visit>
  static void visit_tensors(Self& call, Visit visit) {
    for (auto& factor : call.a) visit("A", factor);
    for (auto& factor : call.b) visit("B", factor);
    visit(call.rows ? "x" : "v", call.x);
    const auto optional = [&](const char* name, auto& tensor) {
      if (tensor.defined()) visit(name, tensor);
    };
    optional("weight", call.weight);
    optional("middle", call.middle);
    optional("diagonal", call.diagonal);
    optional("bias", call.bias);
    optional("add", call.add);
    optional("scale", call.scales);
    optional("index", call.index);
    optional("seed", call.seed);
  }

  template <class Predicate>
  bool any_tensor(Predicate predicate) const {
    bool found = false;
    visit_tensors(*this,
                  [&](const char*, const Tensor& tensor) { found = found || predicate(tensor); });
    return found;
  }
};

struct Result {
  Tensor y;
  Tensor saved;
};

// Whether matmul's one vector meets batched operands. The ops take it only as a column.
bool needs_column(const Call& call);

// The sizes of y, or with `saved` those of B x. The call has passed check().
c10::SymDimVector result_sizes(const Call& call, bool saved = false);

// B x is saved in the factors' type, but in float32 where float16 could overflow.
at::ScalarType saved_type(const Call& call);

// Whether an A has a rank up to 64, where the bytes of x and y are what counts.
bool has_small_rank(const Tensor& up);

// The product with A and B transposed and exchanged: the gradient for x, given y's. With dropout
// it is the gradient for the dropped x, and leaves the weight out.
Call transposed(const Call& call, const Tensor& gradient);

// diag(middle) B x alone: the call with an A of no rows and no terms, which keeps that.
Call down_projection(Call call);

// Calls visit(the low-rank product of a slice, where its results begin) for each of a packed call.
void for_each_slice(const Call& call,
                    c10::function_ref<void(const Call&, const c10::SymInt&)> visit);

// A layer as F.linear, a dropout and one product for each slice, computed by `product`.
Result layer_by_parts(const Call& call, Result (*product)(const Call&));

// The dispatcher's op for the call, on any device and under any mode.
Result call_op(const Call& call);

inline Tensor or_undefined(const OptionalTensor& tensor) { return tensor.value_or(Tensor()); }

inline OptionalTensor if_defined(const Tensor& tensor) {
  return tensor.defined() ? OptionalTensor(tensor) : std::nullopt;
}

// This makes a kernel of lowrank::product out of a function of a Call.
template <Result (*kFunction)(const Call&)>
std::vector<Tensor> product_kernel(at::TensorList a, at::TensorList b, const Tensor& x,
                                   const OptionalTensor& middle, const OptionalTensor& diagonal,
                                   const OptionalTensor& bias, const OptionalTensor& add,
                                   const OptionalTensor& scales, const OptionalTensor& index,
                                   at::ArrayRef<double> scale, std::optional<double> shift,
                                   bool rows, bool keep, const OptionalTensor& weight,
                                   const OptionalTensor& seed, double dropout, bool packed) {
  Result result = kFunction({.a = Tensors(a.begin(), a.end()),
                             .b = Tensors(b.begin(), b.end()),
                             .x = x,
                             .weight = or_undefined(weight),
                             .middle = or_undefined(middle),
                             .diagonal = or_undefined(diagonal),
                             .bias = or_undefined(bias),
                             .add = or_undefined(add),
                             .scales = or_undefined(scales),
                             .index = or_undefined(index),
                             .seed = or_undefined(seed),
                             .scale = c10::SmallVector<double, 1>(scale.begin(), scale.end()),
                             .shift = shift,
                             .dropout = dropout,
                             .rows = rows,
                             .packed = packed,
                             .keep = keep});
  if (keep) return {std::move(result.y), std::move(result.saved)};
  return {std::move(result.y)};
}

}  // namespace lowrank::op
