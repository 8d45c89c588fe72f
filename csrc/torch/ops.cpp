// The schemas. The public ops are composite: they all end in lowrank::product, the only one with
// kernels, autograd and a shape function of its own.
#include "torch/ops.h"

#include <ATen/ops/empty.h>
#include <torch/library.h>

#include "torch/aten.h"
#include "torch/checks.h"
#include "torch/entry.h"

namespace lowrank::op {

Call matmul_call(const Tensor& a, const Tensor& b, const Tensor& v, const OptionalTensor& middle,
                 const OptionalTensor& diagonal, std::optional<double> shift) {
  Call call{{a}, {b}, v, or_undefined(middle), or_undefined(diagonal)};
  call.shift = shift;
  return call;
}

Call linear_call(const Tensor& x, const Tensor& a, const Tensor& b, const OptionalTensor& bias,
                 double scale, const OptionalTensor& scales, const OptionalTensor& add,
                 const OptionalTensor& index) {
  TORCH_CHECK(!index || a.dim() != 2,
              "lowrank: with index, expected stacks A (L, n, k) and B (L, k, m), or lists, but A "
              "has shape ",
              a.sym_sizes());
  return {{a},
          {b},
          x,
          {},
          {},
          or_undefined(bias),
          or_undefined(add),
          or_undefined(scales),
          or_undefined(index),
          {scale},
          std::nullopt,
          true};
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
  if (static_cast<int64_t>(slots.size()) < pairs) {
    const Tensor& terms = call.add.defined() ? call.add : call.bias;
    TORCH_CHECK(x.dim() > 0 && (!a.empty() || (terms.defined() && terms.dim() > 0)),
                "lowrank: expected x (..., m), and a pair, add or bias to tell the result's width, "
                "but x has shape ",
                x.sym_sizes(), " and ", pairs - static_cast<int64_t>(a.size()), " of ", pairs,
                " pairs are None");
    const Tensor& like = a.empty() ? x : a[0];
    call.a[0] = like.new_empty_symint({a.empty() ? terms.sym_size(-1) : a[0].sym_size(0), 0});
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
};

void implement_public(torch::Library& library) {
  library.impl("matmul", TORCH_FN(Public<matmul_call>::functional));
  library.impl("matmul_out", TORCH_FN(Public<matmul_call>::out));
  library.impl("linear", TORCH_FN(Public<linear_call>::functional));
  library.impl("linear_out", TORCH_FN(Public<linear_call>::out));
  library.impl("linear_list", TORCH_FN(Public<list_call>::functional));
  library.impl("linear_list_out", TORCH_FN(Public<list_call>::out));
}

Result any_device(const Call& call) {
  check(call);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  Result result = aten_product(call);
  result.y = result.y.contiguous();
  return result;
}

Result shapes_only(const Call& call) {
  check(call);
  Result result{at::empty_symint(result_sizes(call), call.x.options())};
  if (call.keep)
    result.kept =
        at::empty_symint(result_sizes(call, true), call.x.options().dtype(kept_type(call)));
  return result;
}

}  // namespace

// Tensors are positional: DTensor's sharding rules go wrong with keyword-only ones.
TORCH_LIBRARY(lowrank, library) {
  const auto define = [&](const std::string& name, const std::string& arguments) {
    library.def((name + "(" + arguments + ") -> Tensor").c_str(), {at::Tag::pt2_compliant_tag});
    library.def((name + "_out(" + arguments + ", Tensor(a!) out) -> ()").c_str(),
                {at::Tag::pt2_compliant_tag});
  };
  define("matmul", "Tensor A, Tensor B, Tensor v, Tensor? middle, Tensor? diagonal, float? shift");
  define("linear",
         "Tensor x, Tensor A, Tensor B, Tensor? bias, float scale, Tensor? scales, Tensor? add, "
         "Tensor? index");
  define("linear_list",
         "Tensor x, Tensor[] A, Tensor[] B, int[] slots, int pairs, Tensor? bias, float[] scale, "
         "Tensor? scales, Tensor? add, Tensor index");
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
}
TORCH_LIBRARY_IMPL(lowrank, Meta, library) {
  library.impl("product", TORCH_FN(product_kernel<shapes_only>));
}

}  // namespace lowrank::op
