// The schemas. The public ops are composite: they all end in lowrank::product or lowrank::layer,
// the only ones with kernels, autograd and a shape function of their own.
#include "ops/ops.h"

#include <ATen/ops/empty.h>
#include <torch/library.h>

#include "ops/aten.h"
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

Call layer_call(const OptionalTensor& weight, double dropout, const Tensor& x, const Tensor& a,
                const Tensor& b, const OptionalTensor& bias, double scale,
                const OptionalTensor& scales, const OptionalTensor& add,
                const OptionalTensor& index) {
  Call call = linear_call(x, a, b, bias, scale, scales, add, index);
  call.weight = or_undefined(weight);
  call.dropout = dropout;
  return call;
}

Call packed_call(const OptionalTensor& weight, const Tensor& x, at::TensorList a, at::TensorList b,
                 const OptionalTensor& bias, double scale, const OptionalTensor& scales,
                 const OptionalTensor& add, const OptionalTensor& index) {
  TORCH_CHECK(!a.empty() && a.size() == b.size(),
              "lowrank: expected an A and a B for each of at least one slice, but got ", a.size(),
              " and ", b.size());
  Call call = layer_call(weight, 0, x, {}, {}, bias, scale, scales, add, std::nullopt);
  call.a.assign(a.begin(), a.end());
  call.b.assign(b.begin(), b.end());
  call.index = or_undefined(index);
  call.packed = true;
  return call;
}

Call list_call(const Tensor& x, at::TensorList a, at::TensorList b, at::IntArrayRef slots,
               int64_t pairs, const OptionalTensor& bias, at::ArrayRef<double> scale,
               const OptionalTensor& scales, const OptionalTensor& add, const Tensor& index) {
  return layer_list_call({}, 0, x, a, b, slots, pairs, bias, scale, scales, add, index);
}

Call layer_list_call(const OptionalTensor& weight, double dropout, const Tensor& x,
                     at::TensorList a, at::TensorList b, at::IntArrayRef slots, int64_t pairs,
                     const OptionalTensor& bias, at::ArrayRef<double> scale,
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
  Call call = layer_call(weight, dropout, x, {}, {}, bias, 1, scales, add, std::nullopt);
  call.index = index;
  call.scale.assign(scale.begin(), scale.end());
  if (static_cast<int64_t>(slots.size()) < pairs) {
    const Tensor& terms = call.weight.defined() ? call.weight
                          : call.add.defined()  ? call.add
                                                : call.bias;
    TORCH_CHECK(
        x.dim() > 0 && (!a.empty() || (terms.defined() && terms.dim() > 0)),
        "lowrank: expected x (..., m), and a pair, weight, add or bias to tell the result's width, "
        "but x has shape ",
        x.sym_sizes(), " and ", pairs - static_cast<int64_t>(a.size()), " of ", pairs,
        " pairs are None");
    const Tensor& like = a.empty() ? x : a[0];
    call.a[0] = like.new_empty_symint(
        {a.empty() ? terms.sym_size(call.weight.defined() ? 0 : -1) : a[0].sym_size(0), 0});
    call.b[0] = like.new_empty_symint({0, x.sym_size(-1)});
  }
  call.a.resize(pairs, Tensor(call.a[0]));
  call.b.resize(pairs, Tensor(call.b[0]));
  for (size_t i = 0; i < slots.size(); ++i) {
    call.a[slots[i]] = a[i];
    call.b[slots[i]] = b[i];
  }
  return call;
}

namespace {

template <auto kBuild>
struct Public;

template <class... Argument, Call (*kBuild)(Argument...)>
struct Public<kBuild> {
  static Tensor functional(Argument... arguments) { return apply(kBuild(arguments...)); }
  static void out(Argument... arguments, const Tensor& out) {
    apply_out(kBuild(arguments...), out);
  }
  static void implement(torch::Library& library, const std::string& name) {
    library.impl(name.c_str(), TORCH_FN(functional));
    library.impl((name + "_out").c_str(), TORCH_FN(out));
  }
};

void implement_public(torch::Library& library) {
  Public<matmul_call>::implement(library, "matmul");
  Public<linear_call>::implement(library, "linear");
  Public<list_call>::implement(library, "linear_list");
  Public<layer_call>::implement(library, "layer_linear");
  Public<layer_list_call>::implement(library, "layer_linear_list");
  Public<packed_call>::implement(library, "packed_linear");
}

Result any_device(const Call& call) {
  check_op(call);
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

// Tensors are positional: DTensor's sharding rules go wrong with keyword-only ones.
TORCH_LIBRARY(lowrank, library) {
  const auto define = [&](const std::string& name, const std::string& arguments) {
    std::vector tags{at::Tag::pt2_compliant_tag};
    if (arguments.find("dropout") != std::string::npos)
      tags.push_back(at::Tag::nondeterministic_seeded);
    library.def((name + "(" + arguments + ") -> Tensor").c_str(), std::as_const(tags));
    library.def((name + "_out(" + arguments + ", Tensor(a!) out) -> ()").c_str(),
                std::as_const(tags));
  };
  define("matmul", "Tensor A, Tensor B, Tensor v, Tensor? middle, Tensor? diagonal, float? shift");
  const std::string terms = "Tensor? bias, float scale, Tensor? scales, Tensor? add, Tensor? index";
  const std::string list =
      "Tensor x, Tensor[] A, Tensor[] B, int[] slots, int pairs, Tensor? bias, float[] scale, "
      "Tensor? scales, Tensor? add, Tensor index";
  define("linear", "Tensor x, Tensor A, Tensor B, " + terms);
  define("linear_list", list);
  define("layer_linear", "Tensor? weight, float dropout, Tensor x, Tensor A, Tensor B, " + terms);
  define("layer_linear_list", "Tensor? weight, float dropout, " + list);
  define("packed_linear", "Tensor? weight, Tensor x, Tensor[] A, Tensor[] B, " + terms);
  library.def(
      "layer(Tensor[] A, Tensor[] B, Tensor x, Tensor? weight, Tensor? bias, Tensor? add, "
      "Tensor? scales, Tensor? index, Tensor? seed, float[] scale, float dropout, bool packed, "
      "bool keep) -> Tensor[]",
      {at::Tag::pt2_compliant_tag});
  library.def(
      "linear_backward(Tensor gradient, Tensor A, Tensor B, Tensor x, Tensor? t, Tensor? weight, "
      "Tensor? scales, Tensor? index, Tensor? seed, float scale, float dropout, bool[3] needed) "
      "-> Tensor[]",
      {at::Tag::pt2_compliant_tag});
  library.def("squared_row_norms(Tensor weight, Tensor A, Tensor B, float scale) -> Tensor",
              {at::Tag::pt2_compliant_tag});
  library.def("matmul_to_float(Tensor left, Tensor right) -> Tensor", {at::Tag::pt2_compliant_tag});
  library.def("dropout_mask(Tensor seed, SymInt[] size, float probability) -> Tensor",
              {at::Tag::pt2_compliant_tag});
  library.def(
      "product(Tensor[] A, Tensor[] B, Tensor x, Tensor? middle, Tensor? diagonal, Tensor? bias, "
      "Tensor? add, "
      "Tensor? scales, Tensor? index, float[] scale, float? shift, bool rows, bool keep) -> "
      "Tensor[]",
      {at::Tag::pt2_compliant_tag});
}

TORCH_LIBRARY_IMPL(lowrank, CompositeImplicitAutograd, library) { implement_public(library); }
// Below these keys autocast would look turned off, and vmap would loop over the batch.
TORCH_LIBRARY_IMPL(lowrank, AutocastCPU, library) { implement_public(library); }
TORCH_LIBRARY_IMPL(lowrank, AutocastCUDA, library) { implement_public(library); }
TORCH_LIBRARY_IMPL(lowrank, FuncTorchBatched, library) { implement_public(library); }

TORCH_LIBRARY_IMPL(lowrank, CompositeExplicitAutograd, library) {
  library.impl("product", TORCH_FN(product_kernel<any_device>));
  library.impl("layer", TORCH_FN(layer_kernel<any_device>));
}
TORCH_LIBRARY_IMPL(lowrank, Meta, library) {
  library.impl("product", TORCH_FN(product_kernel<shapes_only>));
  library.impl("layer", TORCH_FN(layer_kernel<shapes_only>));
}

}  // namespace lowrank::op
