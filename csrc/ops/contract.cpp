#include "ops/contract.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/linalg_vector_norm.h>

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
  const bool is_short = for_half && ranks.sym_size(-2).maybe_as_int().value_or(kLongSum) < kLongSum;
  const bool is_small = half == ranks.scalar_type() ? is_short || has_few_rows(ranks.sym_size(-2))
                                                    : is_small_product(vectors, ranks);
  if (!at::isReducedFloatingType(half) || !vectors.is_cuda() || is_small ||
      at::GradMode::is_enabled() || needs_composite({.x = vectors, .middle = ranks})) {
    return multiply(vectors.to(ranks.scalar_type()), ranks, std::mem_fn(&Tensor::matmul));
  }
  if (half == ranks.scalar_type()) return multiply(vectors, ranks, matmul_to_float);
  // For float16, float32 ranks are first brought to the top of its range, and the product is
  // brought back.
  const Tensor excess =
      half == at::kHalf
          ? at::linalg_vector_norm(ranks, INFINITY, -2, true).mul(0x1p-15).clamp_min(0x1p-100)
          : Tensor();
  const Tensor fitted = excess.defined() ? ranks.div(excess) : ranks;
  const Tensor high = fitted.to(half);
  const auto by_two_limbs = [&] {
    const Tensor both =
        multiply(vectors, at::cat({high, fitted.sub(high).to(half)}, -1), matmul_to_float);
    const c10::SymInt rank = ranks.sym_size(-1);
    const int64_t dim = flip ? -2 : -1;
    return both.narrow_symint(dim, 0, rank).add(both.narrow_symint(dim, rank, rank));
  };
  const Tensor sum = for_half ? multiply(vectors, high, matmul_to_float) : by_two_limbs();
  return excess.defined() ? sum.mul(flip ? excess.transpose(-1, -2) : excess) : sum;
}

}  // namespace lowrank::op
