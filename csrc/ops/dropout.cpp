#include "ops/dropout.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/native_dropout_backward.h>
#include <ATen/ops/rand_like.h>
#include <ATen/ops/randint.h>
#include <torch/library.h>

#include "lowrank/api.h"
#include "ops/checks.h"

namespace lowrank::op {
namespace {

Tensor mask_shape(const Tensor& seed, c10::SymIntArrayRef sizes, double /*probability*/) {
  return empty_mask(seed, sizes);
}

Tensor mask_on_cpu(const Tensor& seed, c10::SymIntArrayRef sizes, double probability) {
  Tensor mask = empty_mask(seed, sizes);
  bool* kept = mask.mutable_data_ptr<bool>();
  const auto number = seed.item<int64_t>();
  const uint32_t threshold = dropout_threshold(probability);
  std::array<uint32_t, 4> bits{};
  for (int64_t i = 0, count = mask.numel(); i < count; ++i) {
    if (i % kDrawElements == 0) bits = dropout_bits(number, i / kDrawElements);
    kept[i] = is_kept(bits, static_cast<int>(i % kDrawElements), threshold);
  }
  return mask;
}

}  // namespace

Tensor draw_seed(const Call& call) {
  return at::randint(INT64_MAX, {}, call.x.options().dtype(at::kLong));
}

Tensor masked(const Call& call, const Tensor& rows) {
  static const auto mask_op = c10::Dispatcher::singleton()
                                  .findSchemaOrThrow("lowrank::dropout_mask", "")
                                  .typed<decltype(mask_shape)>();
  if (call.dropout == 0) return rows;
  if (!call.seed.defined())
    return rows.mul(at::rand_like(rows, rows.options().dtype(at::kFloat)).ge(call.dropout));
  return at::native_dropout_backward(rows, mask_op.call(call.seed, rows.sym_sizes(), call.dropout),
                                     1);
}

Call with_dropout_in_scale(Call call) {
  for (double& scale : call.scale) scale *= dropout_scale(call.dropout);
  return call;
}

Call with_x_masked(const Call& given) {
  Call call = with_dropout_in_scale(given);
  call.x = masked(call, call.x);
  call.dropout = 0;
  call.seed = Tensor();
  return call;
}

Result with_saved_rescaled(const Call& call, Result result) {
  if (call.keep && call.dropout > 0) result.saved = result.saved.mul(dropout_scale(call.dropout));
  return result;
}

Tensor empty_mask(const Tensor& seed, c10::SymIntArrayRef sizes) {
  check_seed(seed);
  return seed.new_empty_symint(sizes, seed.options().dtype(at::kBool));
}

TORCH_LIBRARY_IMPL(lowrank, CPU, library) { library.impl("dropout_mask", TORCH_FN(mask_on_cpu)); }
TORCH_LIBRARY_IMPL(lowrank, Meta, library) { library.impl("dropout_mask", TORCH_FN(mask_shape)); }

}  // namespace lowrank::op
