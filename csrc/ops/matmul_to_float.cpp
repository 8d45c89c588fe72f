#include "ops/matmul_to_float.h"

#include <ATen/Context.h>
#include <ATen/ExpandUtils.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/mm.h>
#include <torch/library.h>

#include "ops/gpu.h"

namespace lowrank::op {
namespace {

c10::SymDimVector product_sizes(const Tensor& left, const Tensor& right) {
  c10::SymDimVector sizes = at::infer_size_symdimvector(
      left.sym_sizes().slice(0, left.dim() - 2), right.sym_sizes().slice(0, right.dim() - 2));
  sizes.append({left.sym_size(-2), right.sym_size(-1)});
  return sizes;
}

Tensor empty_product(const Tensor& left, const Tensor& right) {
  return left.new_empty_symint(product_sizes(left, right), left.options().dtype(at::kFloat));
}

// Torch refuses a float32 result for float16 under allow_fp16_accumulation, and for bfloat16 before
// sm_80.
bool has_float_result(const Tensor& left) {
  if (!left.is_cuda()) return false;
  if (left.scalar_type() == at::kHalf) return !at::globalContext().allowFP16AccumulationCuBLAS();
  if constexpr (kHasKernels) return has_bfloat16_gemm(left.device());
  return false;
}

Tensor by_cublas(const Tensor& left, const Tensor& right) {
  if (left.dim() == 2 && right.dim() == 2) return at::mm(left, right, at::kFloat);
  const c10::SymDimVector sizes = product_sizes(left, right);
  const auto stacked = [&](const Tensor& tensor) {
    c10::SymDimVector whole(sizes.begin(), sizes.end() - 2);
    whole.append({tensor.sym_size(-2), tensor.sym_size(-1)});
    return tensor.expand_symint(whole).flatten(0, -3);
  };
  return at::bmm(stacked(left), stacked(right), at::kFloat).view_symint(sizes);
}

// Where cuBLAS 12.8 and 13.1 split a long sum between blocks, they sometimes leave out what follows
// the last whole tile of it: 3 of 9731 terms on an H100. So that rest gets a product of its own.
Tensor float_product(const Tensor& left, const Tensor& right) {
  constexpr int64_t kTile = 64;
  if (!has_float_result(left)) return left.to(at::kFloat).matmul(right.to(at::kFloat)).contiguous();
  const int64_t terms = left.size(-1);
  const int64_t whole = terms - terms % kTile;
  if (terms < kLongSum || whole == terms) return by_cublas(left, right);
  Tensor sum = by_cublas(left.slice(-1, 0, whole), right.slice(-2, 0, whole));
  if (sum.dim() > 2) return sum.add_(by_cublas(left.slice(-1, whole), right.slice(-2, whole)));
  return at::addmm_out(sum, sum, left.slice(-1, whole), right.slice(-2, whole), at::kFloat);
}

}  // namespace

Tensor matmul_to_float(const Tensor& left, const Tensor& right) {
  static const auto op = c10::Dispatcher::singleton()
                             .findSchemaOrThrow("lowrank::matmul_to_float", "")
                             .typed<decltype(float_product)>();
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return op.call(left, right);
}

TORCH_LIBRARY_IMPL(lowrank, CompositeExplicitAutograd, library) {
  library.impl("matmul_to_float", TORCH_FN(float_product));
}
TORCH_LIBRARY_IMPL(lowrank, Meta, library) {
  library.impl("matmul_to_float", TORCH_FN(empty_product));
}

}  // namespace lowrank::op
