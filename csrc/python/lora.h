// The usual eager call of a PEFT LoRA layer. Its modules are read at every call, since hot swaps
// and fused optimizers change them behind any cache, and in Python that takes several times as long
// as the launch. python/lowrank/peft/_plain.py has the rule for all other calls.
#pragma once

#include <torch/csrc/utils/pybind.h>

#include "ops/call.h"

namespace lowrank::python {

// The base layer's output plus the products of the adapters of those names: all of them, or for
// each row the one that `index` picks. None, with nothing called, unless the adapters are plain and
// the call is the usual one, without autocast, a bias, a tensor for a scale or PEFT's dropout.
py::object lora_forward(py::handle layer, const op::Tensor& x, const py::list& names,
                        const op::OptionalTensor& index);

}  // namespace lowrank::python
