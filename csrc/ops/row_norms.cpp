#include "ops/row_norms.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <torch/library.h>

#include "ops/checks.h"
#include "ops/contract.h"
#include "ops/matmul_to_float.h"

namespace lowrank::op {
namespace {

at::ScalarType norm_type(const Tensor& weight) {
  return at::promote_types(weight.scalar_type(), at::kFloat);
}

// Joins function(rows) for parts of a weight that the CPU would convert as a whole.
Tensor by_parts(const Tensor& weight, auto function) {
  constexpr int64_t kParts = 16;
  if (weight.is_cuda() || weight.scalar_type() == norm_type(weight)) return function(weight);
  std::vector<Tensor> parts;
  for (const Tensor& rows : weight.chunk(kParts)) parts.push_back(function(rows));
  return at::cat(parts);
}

Tensor norm_shapes(const Tensor& weight, const Tensor& a, const Tensor& b, double /*scale*/) {
  check_row_norms(weight, a, b);
  return weight.new_empty_symint({weight.sym_size(0)}, weight.options().dtype(norm_type(weight)));
}

}  // namespace

void check_row_norms(const Tensor& weight, const Tensor& a, const Tensor& b) {
  // The weight's rows are as good an x as any.
  check({.a = {a}, .b = {b}, .x = weight, .weight = weight, .rows = true});
}

// |w + s a B|^2 = |w|^2 + a . (2 s w B^T + s^2 a B B^T). Beside a bfloat16 weight on a GPU, B is
// rounded once, so that each of the two long sums is one product on the tensor cores.
Tensor with_adapter(const Tensor& squares, const Tensor& weight, const Tensor& a, const Tensor& b,
                    double scale) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const at::NoGradGuard no_gradients;
  const bool rounds = weight.is_cuda() && weight.scalar_type() == at::kBFloat16;
  const Tensor up = a.to(norm_type(weight));
  const Tensor down = b.to(rounds ? at::kBFloat16 : norm_type(weight));
  const auto times_down = [&](const Tensor& rows) {
    if (rounds) return matmul_to_float(rows, down.t());
    return rows.is_cuda() && rows.scalar_type() == at::kHalf && rows.numel() > 0
               ? contract_by_limbs(rows.t(), down.t(), false)
               : rows.to(down.scalar_type()).mm(down.t());
  };
  const Tensor sums =
      by_parts(weight, times_down).addmm_(up, times_down(down), 2 * scale, scale * scale);
  return sums.mul_(up).sum(1).add_(squares).clamp_min_(0);
}

Tensor squared_row_norms(const Tensor& weight, const Tensor& a, const Tensor& b, double scale) {
  check_row_norms(weight, a, b);
  const Tensor norms = by_parts(weight.detach(), [&](const Tensor& rows) {
    return at::linalg_vector_norm(rows, 2, 1, false, norm_type(weight));
  });
  return with_adapter(norms.square_(), weight, a, b, scale);
}

TORCH_LIBRARY_IMPL(lowrank, CompositeExplicitAutograd, library) {
  library.impl("squared_row_norms", TORCH_FN(squared_row_norms));
}
TORCH_LIBRARY_IMPL(lowrank, Meta, library) {
  library.impl("squared_row_norms", TORCH_FN(norm_shapes));
}

}  // namespace lowrank::op
