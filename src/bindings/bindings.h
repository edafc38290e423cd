// The Python extension. It only converts arguments: the logic is in the engine.
//
// Every call that can enter the engine releases the GIL first. The engine takes its own lock and then calls back
// into Python, so holding the GIL on the way in could deadlock, and would stall other threads during a wait.
#pragma once

#include <ATen/core/functional.h>
#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <optional>
#include <vector>

namespace isoshard::bindings {

namespace py = pybind11;

using WithoutGil = py::call_guard<py::gil_scoped_release>;

using MaybeDtype = std::optional<at::ScalarType>;

// Python's `None` is an undefined tensor.
using MaybeTensors = std::vector<std::optional<at::Tensor>>;

inline std::vector<at::Tensor> or_undefined(const MaybeTensors& tensors) {
  return c10::fmap(tensors, [](const auto& tensor) { return tensor.value_or(at::Tensor()); });
}

// Shares a Python object with code that may let go of it on any thread, or after the interpreter has ended.
inline std::shared_ptr<py::object> share(py::object object) {
  return {new py::object(std::move(object)), [](py::object* held) {
            if (Py_IsInitialized() != 0) {
              const py::gil_scoped_acquire gil;
              *held = py::object();
            } else {
              held->release();
            }
            delete held;
          }};
}

// From torch_internals.cc. A DTensor's local tensor, or null.
py::object local_of(const py::object& tensor);
// `local` as a shard that is cut like `model`, whose dtype it has. Itself, if that is no DTensor.
at::Tensor distribute_like(const at::Tensor& local, const py::object& model);
// The tensor's own dictionary of them, whatever its class, or `None`.
py::object post_accumulate_hooks(const py::object& tensor);
// A module's tables of children and of parameters.
std::pair<py::dict, py::dict> slots_of(const py::handle& module);
// Whether the user has set `grad_dtype`, even to the tensor's own dtype.
bool has_own_grad_dtype(const at::Tensor& tensor);

void bind_engine(py::module_& module);
void bind_plan(py::module_& module);
void bind_unit(py::module_& module);
void bind_training(py::module_& module);
void bind_parity(py::module_& module);
void bind_torch_internals(py::module_& module);

}  // namespace isoshard::bindings
