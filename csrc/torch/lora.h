// The usual call of a PEFT LoRA layer, without Python. Its adapters are read at every call, since
// hot swaps and fused optimizers change them behind any cache, and in Python that takes several
// times as long as the launch. python/lowrank/_peft_layers.py serves all other calls, and Dynamo.
#pragma once

#include <torch/csrc/utils/pybind.h>

#include "torch/call.h"

namespace lowrank::op {

// The base layer's output plus the products of the adapters of those names: all of them, or for
// each row the one that `index` picks. None, with nothing called, unless the adapters are plain
// nn.Linear modules without hooks, bias or dropout.
py::object lora_forward(py::handle layer, py::handle x, const py::list& names,
                        const OptionalTensor& index);

}  // namespace lowrank::op
