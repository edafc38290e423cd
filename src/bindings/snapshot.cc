#include "snapshot.h"

#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>

namespace isoshard::bindings {

Snapshot::Snapshot(std::vector<StoredParameter> parameters, std::vector<Slot> slots,
                   const std::vector<py::object>& tensors, bool is_lasting)
    : parameters_(std::move(parameters)), slots_(std::move(slots)), is_lasting_(is_lasting) {
  for (const py::object& tensor : tensors) tensors_.emplace_back(tensor, look_at(tensor));
}

// `parameters_` keeps each local tensor alive, so no other can take its address.
Snapshot::Look Snapshot::look_at(const py::object& tensor) {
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

bool Snapshot::has_any_gradient() const {
  return std::any_of(slots_.begin(), slots_.end(),
                     [](const Slot& slot) { return THPVariable_Unpack(std::get<2>(slot).ptr()).grad().defined(); });
}

bool Snapshot::still_holds() const {
  const auto is_as_it_was = [](const Slot& slot) {
    const auto& [table, key, stored, gathered] = slot;
    const PyObject* held = PyDict_GetItem(table.ptr(), key.ptr());
    return held == stored.ptr() || (held == gathered.ptr() && !gathered.is_none());
  };
  return is_lasting_ && std::all_of(slots_.begin(), slots_.end(), is_as_it_was) &&
         std::all_of(tensors_.begin(), tensors_.end(), [](const auto& t) { return look_at(t.first) == t.second; });
}

}  // namespace isoshard::bindings
