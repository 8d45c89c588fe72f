#include "ops/factor_copies.h"

#include <ATen/ops/empty.h>

#include "ops/bind.h"

namespace lowrank::op {
namespace {

int64_t whole_chunks(int64_t count) { return round_up<int64_t>(count, kChunkBytes / 2); }

pad::Copy copy_of(const Tensor& from, const Tensor& to) {
  const auto size = [](const Tensor& tensor, int64_t back) {
    return back > tensor.dim() ? 1 : static_cast<int>(tensor.size(-back));
  };
  return {view_of(from), size(from, 2), size(from, 1), to.data_ptr(),
          size(to, 2),   size(to, 1),   size(to, 3)};
}

}  // namespace

Call with_aligned_rank(const Call& call, const Context& context) {
  const int64_t rank = call.a[0].size(-1);
  Call padded = call;
  // A factor is copied along its contiguous dimension.
  const auto pad = [&](Tensor& factor) {
    const bool turned = factor.stride(1) != 1;
    const Tensor from = turned ? factor.t() : factor;
    const bool rank_is_inner = (&factor == padded.a.data()) != turned;
    const Tensor to = from.new_empty(
        {rank_is_inner ? from.size(0) : whole_chunks(rank), whole_chunks(from.size(1))});
    factor = rank_is_inner ? to : to.narrow(1, 0, from.size(1));
    if (turned) factor = factor.t();
    return copy_of(from, to);
  };
  pad::launch(std::array{pad(padded.a[0]), pad(padded.b[0])}, context);
  return padded;
}

Call with_rounded_factors(Call call, const Context* context) {
  const at::TensorOptions options =
      context != nullptr ? call.x.options() : call.x.options().device(at::kMeta);
  // The caller's call keeps the float32 factors alive.
  c10::SmallVector<pad::Copy, 2> copies;
  for (Tensors* factors : {&call.a, &call.b}) {
    for (Tensor& factor : *factors) {
      at::DimVector sizes(factor.sizes());
      sizes.back() = whole_chunks(sizes.back());
      const Tensor to = at::empty(sizes, options);
      if (context != nullptr && to.numel() > 0) copies.push_back(copy_of(factor, to));
      factor = sizes.back() == factor.size(-1) ? to : to.narrow(-1, 0, factor.size(-1));
    }
  }
  if (context != nullptr) pad::launch({copies.data(), copies.size()}, *context);
  return call;
}

}  // namespace lowrank::op
