// The schemas. The public ops are composite: they all end in lowrank::product, the only one with
// kernels, autograd and a shape function of its own.
#include "ops/ops.h"

#include <ATen/ops/empty.h>
#include <torch/library.h>

#include "ops/aten.h"
#include "ops/bottleneck.h"
#include "ops/checks.h"
#include "ops/entry.h"

namespace lowrank::op {

Call matmul_call(const Tensor& a, const Tensor& b, const Tensor& v, const OptionalTensor& middle,
                 const OptionalTensor& diagonal, std::optional<double> shift) {
  return {.a = {a},
          .b = {b},
          .x = v,
          .middle = or_undefined(middle),
          .diagonal = or_undefined(diagonal),
          .shift = shift};
}

Call linear_call(const Tensor& x, const Tensor& a, const Tensor& b, const OptionalTensor& bias,
                 double scale, const OptionalTensor& scales, const OptionalTensor& add,
                 const OptionalTensor& index) {
  TORCH_CHECK(!index || a.dim() != 2,
              "lowrank: with index, expected stacks A (L, n, k) and B (L, k, m), or lists, but A "
              "has shape ",
              a.sym_sizes());
  return {.a = {a},
          .b = {b},
          .x = x,
          .bias = or_undefined(bias),
          .add = or_undefined(add),
          .scales = or_undefined(scales),
          .index = or_undefined(index),
          .scale = {scale},
          .rows = true};
}

Call packed_call(const OptionalTensor& weight, const Tensor& x, at::TensorList a, at::TensorList b,
                 const OptionalTensor& bias, double scale, const OptionalTensor& scales,
                 const OptionalTensor& add, const OptionalTensor& index) {
  TORCH_CHECK(!a.empty() && a.size() == b.size(),
              "lowrank: expected an A and a B for each of at least one slice, but got ", a.size(),
              " and ", b.size());
  Call call = linear_call(x, {}, {}, bias, scale, scales, add, std::nullopt);
  call.weight = or_undefined(weight);
  call.a.assign(a.begin(), a.end());
  call.b.assign(b.begin(), b.end());
  call.index = or_undefined(index);
  call.packed = true;
  return call;
}

Call list_call(const Tensor& x, at::TensorList a, at::TensorList b, at::IntArrayRef slots,
               int64_t pairs, const OptionalTensor& bias, at::ArrayRef<double> scale,
               const OptionalTensor& scales, const OptionalTensor& add, const Tensor& index) {
  TORCH_CHECK(a.size() == slots.size() && b.size() == slots.size() && pairs > 0,
              "lowrank: expected an A and a B for each of ", slots.size(),
              " slots among at least one pair, but got ", a.size(), " and ", b.size(), " among ",
              pairs);
  for (size_t i = 0; i < slots.size(); ++i) {
    TORCH_CHECK(slots[i] >= 0 && slots[i] < pairs, "lowrank: expected slots in [0, ", pairs,
                "), but got ", slots);
    TORCH_CHECK(a[i].dim() == 2, "lowrank: expected A[", slots[i], "] (n, k), but it has shape ",
                a[i].sym_sizes());
  }
  Call call = linear_call(x, {}, {}, bias, 1, scales, add, std::nullopt);
  call.index = index;
  call.scale.assign(scale.begin(), scale.end());
  call.a.resize(pairs);
  call.b.resize(pairs);
  for (size_t i = 0; i < slots.size(); ++i) {
    call.a[slots[i]] = a[i];
    call.b[slots[i]] = b[i];
  }
  return call;
}

Call summed_call(const OptionalTensor& weight, const Tensor& x, at::TensorList a, at::TensorList b,
                 const OptionalTensor& bias, at::ArrayRef<double> scale,
                 const OptionalTensor& add) {
  Call call = packed_call(weight, x, a, b, bias, 1, {}, add, {});
  call.scale.assign(scale.begin(), scale.end());
  call.packed = call.summed = a.size() > 1;
  return call;
}

Call bottleneck_call(const Tensor& x, const Tensor& a, const Tensor& b, const OptionalTensor& bias,
                     std::optional<std::string_view> activation, double inner_scale,
                     const OptionalTensor& inner_bias, const OptionalTensor& norm_weight,
                     double eps, const OptionalTensor& add) {
  if (!activation && !inner_bias && !norm_weight)
    return linear_call(x, a, b, bias, inner_scale, {}, add, {});
  Call call = linear_call(x, a, b, bias, 1, {}, add, {});
  call.activation = activation ? activation_named(*activation) : Activation::kNone;
  call.inner_scale = inner_scale;
  call.inner_bias = or_undefined(inner_bias);
  call.norm_weight = or_undefined(norm_weight);
  call.eps = eps;
  return call;
}

Call with_slice_options(Call call, const OptionalTensor& ranks, const OptionalTensor& table,
                        const OptionalTensor& block_scales, const OptionalTensor& scale_table,
                        const OptionalTensor& group_scales, const OptionalTensor& offset,
                        at::IntArrayRef format) {
  call.ranks = or_undefined(ranks);
  if (!format.empty())
    call.codebook = Codebook::of(table, block_scales, scale_table, group_scales, offset, format);
  return call;
}

Call with_layer_options(Call call, const OptionalTensor& weight, double dropout,
                        const OptionalTensor& ranks, const OptionalTensor& table,
                        const OptionalTensor& block_scales, const OptionalTensor& scale_table,
                        const OptionalTensor& group_scales, const OptionalTensor& offset,
                        at::IntArrayRef format) {
  call.weight = or_undefined(weight);
  call.dropout = dropout;
  return without_holes(with_slice_options(std::move(call), ranks, table, block_scales, scale_table,
                                          group_scales, offset, format));
}

Call without_holes(Call call) {
  if (std::ranges::all_of(call.a, &Tensor::defined)) return call;
  const auto* first = std::ranges::find_if(call.a, &Tensor::defined);
  const Tensor& terms = call.weight.defined() ? call.weight
                        : call.add.defined()  ? call.add
                                              : call.bias;
  const bool has_pair = first != call.a.end();
  TORCH_CHECK(
      call.x.dim() > 0 && (has_pair || call.is_quantized() || (terms.defined() && terms.dim() > 0)),
      "lowrank: expected x (..., m), and a pair, weight, add or bias to tell the result's width, "
      "but x has shape ",
      call.x.sym_sizes(), " and ", call.a.size() - std::ranges::count_if(call.a, &Tensor::defined),
      " of ", call.a.size(), " pairs are None");
  const Tensor& like = has_pair ? *first : call.x;
  const Tensor up =
      like.new_empty_symint({has_pair              ? first->sym_size(0)
                             : call.is_quantized() ? c10::SymInt(call.codebook.format[0])
                                                   : terms.sym_size(call.weight.defined() ? 0 : -1),
                             0});
  const Tensor down = like.new_empty_symint({0, call.x.sym_size(-1)});
  for (size_t i = 0; i < call.a.size(); ++i) {
    if (!call.a[i].defined()) std::tie(call.a[i], call.b[i]) = std::pair(up, down);
  }
  return call;
}

namespace {

template <auto kBuild, auto kComplete>
struct Public;

template <class... Argument, Call (*kBuild)(Argument...), class... Later,
          Call (*kComplete)(Call, Later...)>
struct Public<kBuild, kComplete> {
  static Tensor functional(Argument... arguments, Later... later) {
    return apply(kComplete(kBuild(arguments...), later...));
  }
  static void out(Argument... arguments, const Tensor& out, Later... later) {
    apply_out(kComplete(kBuild(arguments...), later...), out);
  }
};

void implement_public(torch::Library& library) {
  for_each_public_op([&]<auto kBuild, auto kComplete>(const std::string& name) {
    using Op = Public<kBuild, kComplete>;
    library.impl(name.c_str(), TORCH_FN(Op::functional));
    library.impl((name + "_out").c_str(), TORCH_FN(Op::out));
  });
}

Result any_device(const Call& call) {
  check_op(call);
  if (call.x.is_cuda()) {
    TORCH_WARN_ONCE(
        "lowrank was built without GPU kernels, so its CUDA calls are no faster than PyTorch's. "
        "Install it again beside this torch, without LOWRANK_NO_KERNELS.");
  }
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  Result result = aten_product(call);
  result.y = result.y.contiguous();
  return result;
}

Result shapes_only(const Call& call) {
  check_op(call);
  Result result{at::empty_symint(result_sizes(call), call.x.options())};
  if (call.keep)
    result.saved =
        at::empty_symint(result_sizes(call, true), call.x.options().dtype(saved_type(call)));
  return result;
}

}  // namespace

// Exported programs name these ops, so a schema may only gain arguments at its end, with defaults.
// For the same reason linear's lists are an op beside it: A and B cannot change their type.
// Tensors are positional, since DTensor's sharding rules go wrong with keyword-only ones.
TORCH_LIBRARY(lowrank, library) {
  const auto define = [&](const std::string& schema) {
    std::vector tags{at::Tag::pt2_compliant_tag};
    if (schema.starts_with("linear") && schema.find("dropout=") != std::string::npos)
      tags.push_back(at::Tag::nondeterministic_seeded);
    library.def(schema.c_str(), std::as_const(tags));
  };
  const auto define_public = [&](const std::string& name, const std::string& arguments,
                                 const std::string& later = "") {
    define(name + "(" + arguments + later + ") -> Tensor");
    define(name + "_out(" + arguments + ", Tensor(a!) out" + later + ") -> ()");
  };
  const std::string terms = "Tensor? bias, float scale, Tensor? scales, Tensor? add, Tensor? index";
  const std::string codebook =
      ", Tensor? table=None, Tensor? block_scales=None, Tensor? scale_table=None, "
      "Tensor? group_scales=None, Tensor? offset=None, int[] format=[]";
  const std::string options = ", Tensor? ranks=None" + codebook;
  const std::string layer = ", Tensor? weight=None, float dropout=0." + options;
  define_public("matmul",
                "Tensor A, Tensor B, Tensor v, Tensor? middle, Tensor? diagonal, float? shift");
  define_public("linear", "Tensor x, Tensor A, Tensor B, " + terms, layer);
  define_public("linear_list",
                "Tensor x, Tensor[] A, Tensor[] B, int[] slots, int pairs, Tensor? bias, "
                "float[] scale, Tensor? scales, Tensor? add, Tensor index",
                layer);
  define_public("packed_linear", "Tensor? weight, Tensor x, Tensor[] A, Tensor[] B, " + terms,
                options);
  define_public(
      "summed_linear",
      "Tensor? weight, Tensor x, Tensor[] A, Tensor[] B, Tensor? bias, float[] scale, Tensor? add",
      options);
  define_public("bottleneck",
                "Tensor x, Tensor A, Tensor B, Tensor? bias, str? activation, float inner_scale, "
                "Tensor? inner_bias, Tensor? norm_weight, float eps, Tensor? add");
  define(
      "product(Tensor[] A, Tensor[] B, Tensor x, Tensor? middle, Tensor? diagonal, Tensor? bias, "
      "Tensor? add, Tensor? scales, Tensor? index, float[] scale, float? shift, bool rows, "
      "bool keep, Tensor? weight=None, Tensor? seed=None, float dropout=0., bool packed=False, "
      "bool summed=False" +
      options +
      ", int? activation=None, float inner_scale=1., Tensor? inner_bias=None, "
      "Tensor? norm_weight=None, float eps=0.) -> Tensor[]");
  define("dequantize(Tensor codes, ScalarType dtype" + codebook + ") -> Tensor");
  define(
      "linear_backward(Tensor gradient, Tensor A, Tensor B, Tensor x, Tensor? t, Tensor? weight, "
      "Tensor? scales, Tensor? index, Tensor? seed, float scale, float dropout, bool[3] needed) "
      "-> Tensor[]");
  define("squared_row_norms(Tensor weight, Tensor A, Tensor B, float scale) -> Tensor");
  define("matmul_to_float(Tensor left, Tensor right) -> Tensor");
  define("contract_to_float16(Tensor vectors, Tensor ranks, bool flip) -> Tensor");
  define("dropout_mask(Tensor seed, SymInt[] size, float probability) -> Tensor");
}

TORCH_LIBRARY_IMPL(lowrank, CompositeImplicitAutograd, library) { implement_public(library); }
// Below these keys autocast would look turned off, and vmap would loop over the batch.
TORCH_LIBRARY_IMPL(lowrank, AutocastCPU, library) { implement_public(library); }
TORCH_LIBRARY_IMPL(lowrank, AutocastCUDA, library) { implement_public(library); }
TORCH_LIBRARY_IMPL(lowrank, FuncTorchBatched, library) { implement_public(library); }

TORCH_LIBRARY_IMPL(lowrank, CompositeExplicitAutograd, library) {
  library.impl("product", TORCH_FN(product_kernel<any_device>));
}
TORCH_LIBRARY_IMPL(lowrank, Meta, library) {
  library.impl("product", TORCH_FN(product_kernel<shapes_only>));
}

}  // namespace lowrank::op
