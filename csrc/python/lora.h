// Reads a PEFT LoRA layer's modules, and holds the one rule for which of them are plain. They are
// read at every call, since hot swaps and fused optimizers change them behind any cache, and in
// Python that takes several times as long as the launch.
#pragma once

#include <torch/csrc/utils/pybind.h>

#include "ops/call.h"

namespace lowrank::python {

// Whether the layer has adapters of those names, and lowrank.linear gives what their modules would
// for an input of that dtype. `mixed` is for a batch with an adapter for each row.
bool has_plain_adapters(py::handle layer, const py::list& names, at::ScalarType dtype, bool mixed);

// Whether a call of the base layer is only its matrix product and bias.
bool has_plain_base(py::handle layer);

// Whether a layer leaves its dropout to lowrank.linear. Elsewhere that would gain no time, and the
// layer keeps PEFT's masks.
bool draws_dropout(c10::Device device, at::ScalarType dtype);

// The base layer's output plus the products of the adapters of those names: all of them, or for
// each row the one that `index` picks. None, with nothing called, unless the adapters are plain and
// the call is the usual one, without autocast, a bias, a tensor for a scale or PEFT's dropout.
py::object lora_forward(py::handle layer, const op::Tensor& x, const py::list& names,
                        const op::OptionalTensor& index);

}  // namespace lowrank::python
