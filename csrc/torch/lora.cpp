#include "torch/lora.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/linear.h>
#include <pybind11/gil_safe_call_once.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <array>
#include <optional>

#include "torch/checks.h"
#include "torch/entry.h"
#include "torch/ops.h"

namespace lowrank::op {
namespace {

// It lives as long as the process.
py::handle interned(const char* text) { return PyUnicode_InternFromString(text); }

// Null if there is no such entry, or no dictionary.
py::handle entry(py::handle dict, py::handle key) {
  return dict && PyDict_Check(dict.ptr()) ? PyDict_GetItem(dict.ptr(), key.ptr()) : nullptr;
}

// The object keeps its dictionary alive.
py::handle attributes_of(py::handle object) {
  if (!object) return nullptr;
  const auto dict =
      py::reinterpret_steal<py::object>(PyObject_GenericGetDict(object.ptr(), nullptr));
  if (!dict) PyErr_Clear();
  return dict.ptr();
}

using Handles = c10::SmallVector<py::handle, 32>;

void prefetch(const void* start, int lines) {
  constexpr ptrdiff_t kLineBytes = 64;
  for (int line = 0; start != nullptr && line < lines; ++line) {
    __builtin_prefetch(static_cast<const char*>(start) + line * kLineBytes);
  }
}

// Replaces each handle by step(handle), and asks the CPU's cache for the objects.
template <class Step>
Handles follow(Handles handles, Step step) {
  for (py::handle& handle : handles) {
    handle = step(handle);
    prefetch(handle.ptr(), 1);
  }
  return handles;
}

void prefetch_entries(const Handles& dicts, int lines) {
  for (const py::handle dict : dicts) {
    if (!dict || !PyDict_Check(dict.ptr())) continue;
    prefetch(reinterpret_cast<PyDictObject*>(dict.ptr())->ma_keys, lines);
    prefetch(reinterpret_cast<PyDictObject*>(dict.ptr())->ma_values, 3);
  }
}

// Undefined for a subclass, which may have its own arithmetic.
Tensor plain_tensor(py::handle object) {
  return object && THPVariable_CheckExact(object.ptr()) ? THPVariable_Unpack(object.ptr())
                                                        : Tensor();
}

struct Linear {
  Tensor weight;
  Tensor bias;
};

// As list_call() takes them.
struct Adapters {
  c10::SmallVector<Tensor, 8> ups;
  c10::SmallVector<Tensor, 8> downs;
  c10::SmallVector<int64_t, 8> slots;
  c10::SmallVector<double, 8> scales;  // One for each name.
};

class LayerReader {
 public:
  py::handle base_layer(py::handle layer) const { return entry(children(layer), base_layer_); }

  // The weight is undefined unless the module's call is only F.linear. FSDP keeps the parameters as
  // plain attributes, and then they are not found.
  Linear plain_linear(py::handle module) const {
    const py::handle parameters = entry(plain_attributes(module, linear_), parameters_);
    const py::handle bias = entry(parameters, bias_);
    if (!bias.is_none() && !plain_tensor(bias).defined()) return {};
    return {plain_tensor(entry(parameters, weight_)), plain_tensor(bias)};
  }

  std::optional<Adapters> adapters(py::handle layer, const py::list& names) const {
    const py::handle parts = children(layer);
    const py::handle ups = children(entry(parts, lora_b_));
    const py::handle downs = children(entry(parts, lora_a_));
    const py::handle dropouts = children(entry(parts, lora_dropout_));
    const py::handle scaling = entry(attributes_of(layer), scaling_);
    warm_up({ups, downs, dropouts}, names);
    Adapters found;
    for (const py::handle name : names) {
      double& scale = found.scales.emplace_back(0);
      if (!entry(downs, name)) continue;
      found.slots.push_back(std::ssize(found.scales) - 1);
      const Tensor& up = found.ups.emplace_back(weight_of(entry(ups, name)));
      const Tensor& down = found.downs.emplace_back(weight_of(entry(downs, name)));
      const py::handle number = entry(scaling, name);
      if (!up.defined() || !down.defined() || up.dtype() != found.ups[0].dtype() ||
          down.dtype() != up.dtype() || !does_nothing(entry(dropouts, name)) || !number ||
          !PyFloat_Check(number.ptr())) {
        return std::nullopt;
      }
      scale = PyFloat_AsDouble(number.ptr());
    }
    return found;
  }

 private:
  static py::handle torch_class(const char* name) {
    return py::object(py::module_::import("torch.nn").attr(name)).release();
  }

  py::handle children(py::handle module) const { return entry(attributes_of(module), modules_); }

  // The kinds that would run.
  c10::ArrayRef<py::handle> hooks() const {
    return {hooks_.data(), at::GradMode::is_enabled() ? hooks_.size() : 2};
  }

  // A step of a model reads thousands of modules, so nearly every pointer misses the CPU's cache.
  // Following those of all adapters side by side lets the misses overlap.
  void warm_up(const Handles& tables, const py::list& names) const {
    prefetch_entries(tables, 4);
    Handles modules;
    for (const py::handle table : tables) {
      modules.append(follow(Handles(names.begin(), names.end()),
                            [&](py::handle name) { return entry(table, name); }));
    }
    const Handles attributes = follow(modules, attributes_of);
    prefetch_entries(attributes, 8);
    const auto entries = [](const Handles& dicts, py::handle key) {
      return follow(dicts, [&](py::handle dict) { return entry(dict, key); });
    };
    const Handles parameters = entries(attributes, parameters_);
    for (const py::handle kind : hooks()) entries(attributes, kind);
    prefetch_entries(parameters, 2);
    c10::SmallVector<const c10::TensorImpl*, 16> weights;
    for (const py::handle weight : entries(parameters, weight_)) {
      if (!weight || !THPVariable_CheckExact(weight.ptr())) continue;
      prefetch(weights.emplace_back(THPVariable_Unpack(weight.ptr()).unsafeGetTensorImpl()), 3);
    }
    for (const c10::TensorImpl* weight : weights) {
      prefetch(weight->unsafe_storage().unsafeGetStorageImpl(), 2);
      prefetch(weight->autograd_meta(), 2);
    }
  }

  // Null unless leaving out the module's call leaves out only that class's arithmetic. Accelerate's
  // hooks, as in offloading, replace `forward`.
  py::handle plain_attributes(py::handle module, py::handle type) const {
    if (!module || !py::type::handle_of(module).is(type)) return nullptr;
    const py::handle attributes = attributes_of(module);
    const bool hooked = std::ranges::any_of(hooks(), [&](py::handle kind) {
      const py::handle hooks = entry(attributes, kind);
      return !hooks || !PyDict_Check(hooks.ptr()) || PyDict_Size(hooks.ptr()) > 0;
    });
    return hooked || entry(attributes, forward_) ? nullptr : attributes;
  }

  Tensor weight_of(py::handle module) const {
    Linear linear = plain_linear(module);
    return linear.bias.defined() ? Tensor() : std::move(linear.weight);
  }

  bool does_nothing(py::handle dropout) const {
    return plain_attributes(dropout, identity_) ||
           entry(plain_attributes(dropout, dropout_), training_).is(py::handle(Py_False));
  }

  py::handle linear_ = torch_class("Linear");
  py::handle identity_ = torch_class("Identity");
  py::handle dropout_ = torch_class("Dropout");
  std::array<py::handle, 4> hooks_{interned("_forward_hooks"), interned("_forward_pre_hooks"),
                                   interned("_backward_hooks"), interned("_backward_pre_hooks")};
  py::handle modules_ = interned("_modules");
  py::handle parameters_ = interned("_parameters");
  py::handle forward_ = interned("forward");
  py::handle training_ = interned("training");
  py::handle weight_ = interned("weight");
  py::handle bias_ = interned("bias");
  py::handle base_layer_ = interned("base_layer");
  py::handle lora_a_ = interned("lora_A");
  py::handle lora_b_ = interned("lora_B");
  py::handle lora_dropout_ = interned("lora_dropout");
  py::handle scaling_ = interned("scaling");
};

// `add` may be undefined.
Tensor add_products(Tensor add, const Tensor& x, const Adapters& found,
                    const OptionalTensor& index) {
  if (index) {
    return apply(list_call(x, found.ups, found.downs, found.slots, std::ssize(found.scales), {},
                           found.scales, {}, add, *index));
  }
  for (size_t i = 0; i < found.slots.size(); ++i) {
    add = apply(linear_call(x, found.ups[i], found.downs[i], {}, found.scales[found.slots[i]], {},
                            add, {}));
  }
  return add;
}

}  // namespace

py::object lora_forward(py::handle layer, py::handle x, const py::list& names,
                        const OptionalTensor& index) {
  static constinit py::gil_safe_call_once_and_store<LayerReader> stored;
  const LayerReader& reader =
      stored.call_once_and_store_result([] { return LayerReader(); }).get_stored();
  const Tensor rows = plain_tensor(x);
  if (!rows.defined() || at::impl::torch_function_mode_enabled()) return py::none();
  const c10::DeviceType device = rows.device().type();
  if (at::autocast::is_autocast_available(device) && at::autocast::is_autocast_enabled(device)) {
    return py::none();
  }
  const std::optional<Adapters> found = reader.adapters(layer, names);
  const auto base = py::reinterpret_borrow<py::object>(reader.base_layer(layer));
  if (!base || !found || found->ups.empty() ||
      !go_together(found->ups[0].scalar_type(), rows.scalar_type())) {
    return py::none();
  }
  // The product adds the base layer's output if it can. Never in place: a hook may hold it.
  const Linear plain = reader.plain_linear(base);
  const py::object result = plain.weight.defined() ? py::object() : base(x);
  const Tensor given = plain_tensor(result);
  const bool adds = !result || (given.defined() && given.dtype() == rows.dtype());
  const py::object total = py::cast([&] {
    const py::gil_scoped_release no_gil;
    const Tensor add = !result ? at::linear(rows, plain.weight, plain.bias)
                       : adds  ? given
                               : Tensor();
    return add_products(add, rows, *found, index);
  }());
  return adds ? total : (result + total).attr("to")(result.attr("dtype"));
}

}  // namespace lowrank::op
