// Where every public call goes first: autocast, and then the op or, where an op would be opaque,
// ATen's composite.
#pragma once

#include "ops/gpu.h"

namespace lowrank::op {

// matmul's v of shape (m,) may meet batched factors here, but not further in.
Tensor apply(Call call);
void apply_out(Call call, const Tensor& out);

// The same without autocast, for a call that is already in the op's form.
Result compute(const Call& call);

bool needs_composite(const Call& call);

// Whether the dispatcher would only pass the call on to the device's kernel. Every tracer, mode and
// transform includes a key of its own.
bool is_unwatched(const Call& call);

// The exporter knows only ATen's ops.
bool is_traced_for_onnx(const Call& call);

// What only the interpreter knows. A C++ program has none, and keeps these answers.
struct PythonHooks {
  // Whether a tensor with Python dispatch is a subclass such as DTensor, rather than one of the
  // stand-ins that trace an op.
  bool (*is_user_subclass)(const Tensor&) = [](const Tensor&) { return true; };
  bool (*is_exporting_to_onnx)() = [] { return false; };
  // scale * A diag(middle) B x, if those are DTensors whose shards our op can take.
  Tensor (*sharded_product)(const Call&) = [](const Call&) { return Tensor(); };
};

PythonHooks& python_hooks();

// The route that apply() would follow on `device`. The tensors may be meta tensors.
Explanation explain(Call call, c10::Device device);

// While this holds a list, apply() adds to it the route of each of the thread's calls.
std::optional<std::vector<std::string>>& recorded_routes();

}  // namespace lowrank::op
