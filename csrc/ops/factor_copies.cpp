#include "ops/factor_copies.h"

#include <ATen/ops/cat.h>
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
      // torch calls an empty tensor or a single column contiguous whatever its strides.
      const bool has_rows = factor.is_contiguous() && factor.numel() > 0 && factor.size(-1) > 1;
      if (factor.dtype() == call.x.dtype() && has_rows) continue;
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

Call with_joined_factors(const Call& call, const Context* context) {
  Call joined = call;
  joined.packed = joined.summed = false;
  const bool has_one_scale =
      std::ranges::count(call.scale, call.scale[0]) == std::ssize(call.scale);
  joined.scale = {has_one_scale ? call.scale[0] : 1};
  const auto own_scale = [&](size_t i) { return has_one_scale ? 1 : call.scale[i]; };
  const int64_t n = call.a[0].size(0);
  const int64_t m = call.b[0].size(1);
  if (call.x.scalar_type() != at::kBFloat16 || std::max(n, m) > kMaxExtent || std::min(n, m) == 0) {
    // A scale could take float16 out of its range.
    const at::ScalarType type = has_one_scale ? call.a[0].scalar_type() : saved_type(call);
    for (size_t i = 0; !has_one_scale && i < call.a.size(); ++i)
      joined.a[i] = call.a[i].to(type).mul(own_scale(i));
    joined.a = {at::cat(joined.a, 1)};
    joined.b = {at::cat(joined.b, 0).to(type)};
    return joined;
  }
  int64_t rank = 0;
  for (const Tensor& up : call.a) rank += whole_chunks(up.size(1));
  const at::TensorOptions options =
      context != nullptr ? call.x.options() : call.x.options().device(at::kMeta);
  joined.a = {at::empty({n, rank}, options)};
  joined.b = {at::empty({rank, whole_chunks(m)}, options)};
  c10::SmallVector<pad::Copy, 8> copies;
  for (int64_t i = 0, first = 0; context != nullptr && i < std::ssize(call.a); ++i) {
    const auto own = static_cast<int>(whole_chunks(call.a[i].size(1)));
    if (own == 0) continue;
    pad::Copy& up = copies.emplace_back(copy_of(call.a[i], joined.a[0]));
    up.to = joined.a[0].data_ptr<at::BFloat16>() + first;
    up.to_pitch = std::exchange(up.to_cols, own);
    up.scale = static_cast<float>(own_scale(i));
    pad::Copy& down = copies.emplace_back(copy_of(call.b[i], joined.b[0]));
    down.to = joined.b[0].data_ptr<at::BFloat16>() + first * whole_chunks(m);
    down.to_rows = own;
    first += own;
  }
  if (context != nullptr) pad::launch({copies.data(), copies.size()}, *context);
  if (m != whole_chunks(m)) joined.b[0] = joined.b[0].narrow(1, 0, m);
  return joined;
}

}  // namespace lowrank::op
