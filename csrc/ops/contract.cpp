#include "ops/contract.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/div.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/rsub.h>

#include "ops/entry.h"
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

// What each rank must be divided by, for its largest value to be 2^15. ATen gives a few blocks all
// of a short column, so those become rows first.
Tensor float16_excess(const Tensor& ranks) {
  const Tensor columns = is_short_sum(ranks) ? ranks.mT().contiguous().mT() : ranks;
  return at::rsub(at::linalg_vector_norm(columns, INFINITY, -2, true), 0x1p-100, -0x1p-15);
}

}  // namespace

bool has_few_rows(const c10::SymInt& rows) {
  constexpr int64_t kFewRows = 64;
  const std::optional<int64_t> count = rows.maybe_as_int();
  return count && *count <= kFewRows;
}

Tensor contract(const Tensor& vectors, const Tensor& ranks, bool flip, bool for_half) {
  const auto multiply = [&](const Tensor& own, const Tensor& other, auto product) {
    return flip ? product(other.transpose(-1, -2), own) : product(own.transpose(-1, -2), other);
  };
  const at::ScalarType half = vectors.scalar_type();
  // A short sum that ends in half precision anyway saves a launch for the conversion.
  const bool is_short = for_half && is_short_sum(ranks);
  const bool is_small = half == ranks.scalar_type() ? is_short || has_few_rows(ranks.sym_size(-2))
                                                    : is_small_product(vectors, ranks);
  if (!at::isReducedFloatingType(half) || !vectors.is_cuda() || is_small ||
      at::GradMode::is_enabled() || needs_composite({.x = vectors, .middle = ranks})) {
    return multiply(vectors.to(ranks.scalar_type()), ranks, std::mem_fn(&Tensor::matmul));
  }
  if (half == ranks.scalar_type()) return multiply(vectors, ranks, matmul_to_float);
  // For float16, float32 ranks are first brought to the top of its range, and the product is
  // brought back.
  const Tensor excess = half == at::kHalf ? float16_excess(ranks) : Tensor();
  const auto for_sum = [&] { return flip ? excess.mT() : excess; };
  if (for_half && excess.defined()) {  // Each conversion shares a launch with its scaling.
    Tensor fitted = vectors.new_empty_symint(ranks.sym_sizes());
    const Tensor sum = multiply(vectors, at::div_out(fitted, ranks, excess), matmul_to_float);
    Tensor result = vectors.new_empty_symint(sum.sym_sizes());
    return at::mul_out(result, sum, for_sum());
  }
  const Tensor fitted = excess.defined() ? ranks.div(excess) : ranks;
  const Tensor high = fitted.to(half);
  const Tensor both =
      multiply(vectors, at::cat({high, fitted.sub(high).to(half)}, -1), matmul_to_float);
  const c10::SymInt rank = ranks.sym_size(-1);
  const int64_t dim = flip ? -2 : -1;
  const Tensor sum = both.narrow_symint(dim, 0, rank).add(both.narrow_symint(dim, rank, rank));
  return excess.defined() ? sum.mul(for_sum()) : sum;
}

}  // namespace lowrank::op
