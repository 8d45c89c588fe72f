// One product, in tensors. matmul, linear and their gradients for the vectors are all this.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>
#include <c10/util/SmallVector.h>

#include <optional>
#include <vector>

#include "lowrank/api.h"

namespace lowrank::op {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Tensors = c10::SmallVector<Tensor, 1>;

inline Tensor or_undefined(const OptionalTensor& tensor) { return tensor.value_or(Tensor()); }

inline OptionalTensor if_defined(const Tensor& tensor) {
  return tensor.defined() ? OptionalTensor(tensor) : std::nullopt;
}

// What turns the codes of a 4-bit weight into its values. core/problem.h has the format.
struct Codebook {
  Tensor table;
  Tensor scales;
  Tensor scale_table;  // This and the next two are for nested scales.
  Tensor group_scales;
  Tensor offset;
  // n, m, the elements of a block, and the blocks of a group. Empty for a dense weight.
  c10::SmallVector<int64_t, 4> format;

  // From the arguments of an op.
  static Codebook of(const OptionalTensor& table, const OptionalTensor& scales,
                     const OptionalTensor& scale_table, const OptionalTensor& group_scales,
                     const OptionalTensor& offset, at::IntArrayRef format) {
    return {or_undefined(table),        or_undefined(scales), or_undefined(scale_table),
            or_undefined(group_scales), or_undefined(offset), {format.begin(), format.end()}};
  }
};

// Absent tensors are undefined.
struct Call {
  // One matrix, batch or stack each; or the matrices of a list, where a hole has rank 0; or with
  // `packed`, a matrix or a stack for each slice.
  Tensors a;
  Tensors b;
  Tensor x;
  Tensor weight;  // With a codebook, its memory holds the codes, whatever its dtype and shape.
  Codebook codebook;
  Tensor middle;
  Tensor diagonal;
  Tensor bias;
  Tensor add;
  Tensor scales;
  Tensor index;
  Tensor ranks;  // The true ranks of a stack's pairs.
  Tensor inner_bias;
  Tensor norm_weight;
  Tensor seed;  // It draws the dropout's mask. Without one, ATen draws the mask.
  // One number, or one for each listed pair or summed slice.
  c10::SmallVector<double, 1> scale{1.0};
  std::optional<double> shift;  // A diagonal given as a number.
  double dropout = 0;
  std::optional<Activation> activation;  // With one, even kNone, the call is a bottleneck.
  double inner_scale = 1;
  double eps = 0;
  bool rows = false;            // x is (..., m), as in linear, not (m,) or (..., m, b).
  bool packed = false;          // The results of all entries of `a` and `b` lie side by side.
  bool summed = false;          // Those of a packed call are added up instead.
  bool index_has_runs = false;  // A hint for the planner, which the op does not carry.
  bool keep = false;            // Also return diag(middle) B x, for the backward pass.

  bool is_list() const { return index.defined() && !packed && a[0].dim() == 2; }
  bool is_quantized() const { return !codebook.format.empty(); }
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
    optional("weight.table", call.codebook.table);
    optional("weight.scales", call.codebook.scales);
    optional("weight.scale_table", call.codebook.scale_table);
    optional("weight.group_scales", call.codebook.group_scales);
    optional("weight.offset", call.codebook.offset);
    optional("middle", call.middle);
    optional("diagonal", call.diagonal);
    optional("bias", call.bias);
    optional("add", call.add);
    optional("scale", call.scales);
    optional("index", call.index);
    optional("ranks", call.ranks);
    optional("inner_bias", call.inner_bias);
    optional("norm_weight", call.norm_weight);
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

// The sizes of y, or with `saved` those of B x, which has all slices side by side. The call has
// passed check().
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

// The call without its weight, dense or not.
Call without_weight(Call call);

// The same product without `ranks`, of factors that are zero past them.
Call with_ranks_applied(Call call);

// Calls visit(the low-rank product of a slice, where its results begin) for each of a packed call.
// Summed slices come without the bias and `add`.
void for_each_slice(const Call& call,
                    c10::function_ref<void(const Call&, const c10::SymInt&)> visit);

// The dispatcher's op for the call, on any device and under any mode.
Result call_op(const Call& call);

// This makes a kernel of lowrank::product out of a function of a Call.
template <Result (*kFunction)(const Call&)>
std::vector<Tensor> product_kernel(
    at::TensorList a, at::TensorList b, const Tensor& x, const OptionalTensor& middle,
    const OptionalTensor& diagonal, const OptionalTensor& bias, const OptionalTensor& add,
    const OptionalTensor& scales, const OptionalTensor& index, at::ArrayRef<double> scale,
    std::optional<double> shift, bool rows, bool keep, const OptionalTensor& weight,
    const OptionalTensor& seed, double dropout, bool packed, bool summed,
    const OptionalTensor& ranks, const OptionalTensor& table, const OptionalTensor& block_scales,
    const OptionalTensor& scale_table, const OptionalTensor& group_scales,
    const OptionalTensor& offset, at::IntArrayRef format, std::optional<int64_t> activation,
    double inner_scale, const OptionalTensor& inner_bias, const OptionalTensor& norm_weight,
    double eps) {
  Result result = kFunction(
      {.a = Tensors(a.begin(), a.end()),
       .b = Tensors(b.begin(), b.end()),
       .x = x,
       .weight = or_undefined(weight),
       .codebook = Codebook::of(table, block_scales, scale_table, group_scales, offset, format),
       .middle = or_undefined(middle),
       .diagonal = or_undefined(diagonal),
       .bias = or_undefined(bias),
       .add = or_undefined(add),
       .scales = or_undefined(scales),
       .index = or_undefined(index),
       .ranks = or_undefined(ranks),
       .inner_bias = or_undefined(inner_bias),
       .norm_weight = or_undefined(norm_weight),
       .seed = or_undefined(seed),
       .scale = c10::SmallVector<double, 1>(scale.begin(), scale.end()),
       .shift = shift,
       .dropout = dropout,
       .activation =
           activation ? std::optional(static_cast<Activation>(*activation)) : std::nullopt,
       .inner_scale = inner_scale,
       .eps = eps,
       .rows = rows,
       .packed = packed,
       .summed = summed,
       .keep = keep});
  if (keep) return {std::move(result.y), std::move(result.saved)};
  return {std::move(result.y)};
}

}  // namespace lowrank::op
