// A store's description of its parameters, with the Python objects that it rests on.
//
// The engine asks whether those have changed three times for each unit of each step. Looking from here takes a tenth of
// the time that it would in Python. Every call needs the GIL.
#pragma once

#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <tuple>
#include <vector>

#include "bindings.h"
#include "isoshard/parameter_store.h"

namespace isoshard::bindings {

class Snapshot {
 public:
  // A module's table of parameters, a key, and the two tensors that it may show there.
  using Slot = std::tuple<py::dict, py::str, py::object, py::object>;

  // With `is_lasting` false, it never holds.
  Snapshot(std::vector<StoredParameter> parameters, std::vector<Slot> slots, const std::vector<py::object>& tensors,
           bool is_lasting)
      : parameters_(std::move(parameters)), slots_(std::move(slots)), is_lasting_(is_lasting) {
    for (const py::object& tensor : tensors) tensors_.emplace_back(tensor, look_at(tensor));
  }

  const std::vector<StoredParameter>& parameters() const { return parameters_; }

  bool still_holds() const {
    const auto is_as_it_was = [](const Slot& slot) {
      const auto& [table, key, stored, gathered] = slot;
      const PyObject* held = PyDict_GetItem(table.ptr(), key.ptr());
      return held == stored.ptr() || (held == gathered.ptr() && !gathered.is_none());
    };
    return is_lasting_ && std::ranges::all_of(slots_, is_as_it_was) &&
           std::ranges::all_of(tensors_, [](const auto& t) { return look_at(t.first) == t.second; });
  }

  bool has_any_gradient() const {
    return std::ranges::any_of(
        slots_, [](const Slot& slot) { return THPVariable_Unpack(std::get<2>(slot).ptr()).grad().defined(); });
  }

 private:
  // It has no reference to the tensor itself, since `Module.to` refuses a DTensor that has one.
  struct Look {
    const void* identity;
    const void* local;
    bool has_gather_hook;
    bool requires_grad;
    std::optional<at::ScalarType> grad_dtype;
    bool has_own_grad_dtype;
    c10::SmallVector<std::int64_t, 4> shape;

    bool operator==(const Look&) const = default;
  };

  // `parameters_` keeps each local tensor alive, so no other can take its address.
  static Look look_at(const py::object& tensor) {
    const at::Tensor& unpacked = THPVariable_Unpack(tensor.ptr());
    static auto* const hook = new py::str("fsdp_pre_all_gather");
    const py::object local = local_of(tensor);
    return {unpacked.unsafeGetTensorImpl(),
            local ? THPVariable_Unpack(local.ptr()).unsafeGetTensorImpl() : nullptr,
            local && py::hasattr(local, *hook),
            unpacked.requires_grad(),
            unpacked.grad_dtype(),
            has_own_grad_dtype(unpacked),
            c10::SmallVector<std::int64_t, 4>(unpacked.sizes())};
  }

  std::vector<StoredParameter> parameters_;
  std::vector<Slot> slots_;
  std::vector<std::pair<py::object, Look>> tensors_;
  bool is_lasting_;
};

}  // namespace isoshard::bindings
