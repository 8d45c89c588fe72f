#include "ops/contract.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/rsub.h>
#include <torch/library.h>

#include "ops/entry.h"
#include "ops/gpu.h"
#include "ops/matmul_to_float.h"

namespace lowrank::op {
namespace {

// Whether a float32 product takes less time than the launches that fit float32 ranks to the tensor
// cores.
bool is_small_product(const Tensor& vectors, const Tensor& ranks) {
  constexpr int64_t kMostProducts = 1 << 27;
  const std::optional<int64_t> count = (ranks.sym_numel() * vectors.sym_size(-1)).maybe_as_int();
  return has_few_rows(ranks.sym_size(-2)) || (count && *count <= kMostProducts);
}

bool is_short_sum(const Tensor& ranks) {
  return ranks.sym_size(-2).maybe_as_int().value_or(kLongSum) < kLongSum;
}

// Each rank is divided by this, which brings its largest value to the top of float16's range, and
// the product is multiplied by it. ATen is slow to reduce short columns, so those become rows
// first.
Tensor float16_excess(const Tensor& ranks) {
  const Tensor columns = is_short_sum(ranks) ? ranks.mT().contiguous().mT() : ranks;
  return at::rsub(at::linalg_vector_norm(columns, INFINITY, -2, true), 0x1p-100, -0x1p-15);
}

Tensor contract_to_float16(const Tensor& vectors, const Tensor& ranks, bool flip) {
  static const auto op = c10::Dispatcher::singleton()
                             .findSchemaOrThrow("lowrank::contract_to_float16", "")
                             .typed<decltype(empty_contraction)>();
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return op.call(vectors, ranks, flip);
}

}  // namespace

bool has_few_rows(const c10::SymInt& rows) {
  constexpr int64_t kFewRows = 64;
  const std::optional<int64_t> count = rows.maybe_as_int();
  return count && *count <= kFewRows;
}

Tensor contract_to_float(const Tensor& vectors, const Tensor& ranks, bool flip) {
  return flip ? matmul_to_float(ranks.mT(), vectors) : matmul_to_float(vectors.mT(), ranks);
}

Tensor empty_contraction(const Tensor& vectors, const Tensor& ranks, bool flip) {
  c10::SymDimVector sizes(ranks.sym_sizes().begin(), ranks.sym_sizes().end() - 2);
  sizes.append({(flip ? ranks : vectors).sym_size(-1), (flip ? vectors : ranks).sym_size(-1)});
  return vectors.new_empty_symint(sizes);
}

Tensor contract_by_limbs(const Tensor& vectors, const Tensor& ranks, bool flip) {
  const at::ScalarType half = vectors.scalar_type();
  const Tensor excess = half == at::kHalf ? float16_excess(ranks) : Tensor();
  const Tensor fitted = excess.defined() ? ranks.div(excess) : ranks;
  const Tensor high = fitted.to(half);
  const Tensor both =
      contract_to_float(vectors, at::cat({high, fitted.sub(high).to(half)}, -1), flip);
  const c10::SymInt rank = ranks.sym_size(-1);
  const int64_t dim = flip ? -2 : -1;
  const Tensor sum = both.narrow_symint(dim, 0, rank).add(both.narrow_symint(dim, rank, rank));
  return excess.defined() ? sum.mul(flip ? excess.mT() : excess) : sum;
}

Tensor contract(const Tensor& vectors, const Tensor& ranks, bool flip, bool for_half) {
  const at::ScalarType half = vectors.scalar_type();
  const bool needs_aten =
      at::GradMode::is_enabled() || needs_composite({.x = vectors, .middle = ranks});
  if (for_half && half == at::kHalf && ranks.scalar_type() == at::kFloat &&
      has_kernels(vectors.device()) && !needs_aten) {
    return contract_to_float16(vectors, ranks, flip);
  }
  // A short sum that ends in half precision anyway saves a launch for the conversion.
  const bool is_small = half == ranks.scalar_type()
                            ? (for_half && is_short_sum(ranks)) || has_few_rows(ranks.sym_size(-2))
                            : is_small_product(vectors, ranks);
  if (!at::isReducedFloatingType(half) || !vectors.is_cuda() || is_small || needs_aten) {
    const Tensor own = vectors.to(ranks.scalar_type());
    return flip ? ranks.mT().matmul(own) : own.mT().matmul(ranks);
  }
  return (half == ranks.scalar_type() ? contract_to_float : contract_by_limbs)(vectors, ranks,
                                                                               flip);
}

TORCH_LIBRARY_IMPL(lowrank, Meta, library) {
  library.impl("contract_to_float16", TORCH_FN(empty_contraction));
}

}  // namespace lowrank::op
