// The Python module. Its functions take the same arguments as the ops of the same names, and skip
// the boxing that torch.ops would do.
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include <cstdlib>

#include "torch/checks.h"
#include "torch/cuda.h"
#include "torch/entry.h"
#include "torch/lora.h"
#include "torch/ops.h"
#include "torch/schedule.h"

namespace lowrank::op {
namespace {

// Kernels also run without the GIL, in the backward pass and in compiled code, so whoever holds it
// leaves them a note. A launcher's WORLD_SIZE counts even before there is a process group.
void note_distributed() {
  static const bool launched = [] {
    const char* size = std::getenv("WORLD_SIZE");
    return size != nullptr && std::strtol(size, nullptr, 10) > 1;
  }();
  static PyObject* const module_name =
      PyUnicode_InternFromString("torch.distributed.distributed_c10d");
  static PyObject* const world_name = PyUnicode_InternFromString("_world");
  static PyObject* const group_name = PyUnicode_InternFromString("default_pg");
  // This is torch.distributed.is_initialized() without its Python calls.
  PyObject* module = PyDict_GetItem(PyImport_GetModuleDict(), module_name);
  PyObject* world = module != nullptr && PyModule_Check(module)
                        ? PyDict_GetItem(PyModule_GetDict(module), world_name)
                        : nullptr;
  const py::object group =
      world != nullptr ? py::getattr(world, group_name, py::none()) : py::none();
  set_distributed(launched || !group.is_none());
}

// What pybind11 can convert, in place of a view.
template <class T>
struct Owned {
  using Type = T;
};
template <class T>
struct Owned<c10::ArrayRef<T>> {
  using Type = const std::vector<T>&;
};

template <class... Argument>
void define(py::module_& module, const std::string& name, Call (*build)(Argument...)) {
  module.def(name.c_str(), [build](typename Owned<Argument>::Type... arguments) {
    HANDLE_TH_ERRORS
    note_distributed();
    const py::gil_scoped_release no_gil;
    return apply(build(arguments...));
    END_HANDLE_TH_ERRORS_PYBIND
  });
  module.def((name + "_out").c_str(),
             [build](typename Owned<Argument>::Type... arguments, const Tensor& out) {
               HANDLE_TH_ERRORS
               note_distributed();
               const py::gil_scoped_release no_gil;
               apply_out(build(arguments...), out);
               END_HANDLE_TH_ERRORS_PYBIND
             });
}

std::string explain(const Tensor& a, const Tensor& b, const Tensor& v, c10::Device device) {
  note_distributed();
  const bool column = v.dim() == 1 && std::max(a.dim(), b.dim()) > 2;
  const Call call = matmul_call(a, b, column ? v.unsqueeze(-1) : v, {}, {}, {});
  check(call);
  const std::string aten = "kernel: aten\nreason: ";
  if (!device.is_cuda()) return aten + "there are no kernels for " + device.str();
  if (needs_composite(call))
    return aten + "the kernels take only plain tensors of real floating-point dtypes";
  if constexpr (kHasKernels) return cuda_explain(call, device);
  return aten + "lowrank was built without kernels";
}

}  // namespace

bool is_user_subclass(const Tensor& tensor) {
  const py::gil_scoped_acquire gil;
  note_distributed();
  const py::object object = py::cast(tensor);
  const std::string_view name = Py_TYPE(object.ptr())->tp_name;
  return name != "FakeTensor" && name != "FunctionalTensor";
}

PYBIND11_MODULE(_C, module) {
  define(module, "matmul", matmul_call);
  define(module, "linear", linear_call);
  define(module, "linear_list", list_call);
  module.def("lora_forward", [](py::handle layer, py::handle x, const py::list& names,
                                const OptionalTensor& index) {
    HANDLE_TH_ERRORS
    note_distributed();
    return lora_forward(layer, x, names, index);
    END_HANDLE_TH_ERRORS_PYBIND
  });
  module.def("explain", torch::wrap_pybind_function(explain));
  module.def("set_schedule", torch::wrap_pybind_function(set_schedule));
  module.def("get_schedule", get_schedule);
  module.def("note_distributed", note_distributed);
  note_distributed();
}

}  // namespace lowrank::op
