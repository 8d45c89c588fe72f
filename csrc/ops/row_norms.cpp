#include "ops/row_norms.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <torch/library.h>

#include "ops/checks.h"
#include "ops/contract.h"

namespace lowrank::op {
namespace {

at::ScalarType norm_type(const Tensor& weight) {
  return at::promote_types(weight.scalar_type(), at::kFloat);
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

// |w + s a B|^2 = |w|^2 + a . (2 s w B^T + s^2 a B B^T). The CPU would convert a narrower weight,
// so it gets that in parts.
Tensor squared_row_norms(const Tensor& weight, const Tensor& a, const Tensor& b, double scale) {
  constexpr int64_t kParts = 16;
  check_row_norms(weight, a, b);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const at::NoGradGuard no_gradients;
  const at::ScalarType type = norm_type(weight);
  const Tensor up = a.to(type);
  const Tensor down = b.to(type);
  std::vector<Tensor> own;
  std::vector<Tensor> cross;
  const bool is_whole = weight.is_cuda() || weight.scalar_type() == type;
  for (const Tensor& rows : weight.chunk(is_whole ? 1 : kParts)) {
    own.push_back(at::linalg_vector_norm(rows, 2, 1, false, type));
    cross.push_back(contract(rows.t(), down.t(), false));
  }
  const Tensor sums = at::cat(cross).addmm_(up, down.mm(down.t()), 2 * scale, scale * scale);
  return at::cat(own).square_().add_(sums.mul_(up).sum(1)).clamp_min_(0);
}

TORCH_LIBRARY_IMPL(lowrank, CompositeExplicitAutograd, library) {
  library.impl("squared_row_norms", TORCH_FN(squared_row_norms));
}
TORCH_LIBRARY_IMPL(lowrank, Meta, library) {
  library.impl("squared_row_norms", TORCH_FN(norm_shapes));
}

}  // namespace lowrank::op
