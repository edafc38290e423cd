#include "module_slots.h"

#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>

namespace isoshard::bindings {
namespace {

PyObject* held_in(const SlotTable::Slot& slot) {
  return PyDict_GetItem(std::get<0>(slot).ptr(), std::get<1>(slot).ptr());
}

void replace_in(const std::vector<SlotTable::Slot>& slots, const py::object& old, const py::object& next) {
  for (const auto& [table, key] : slots) {
    if (PyDict_GetItem(table.ptr(), key.ptr()) == old.ptr()) table[key] = next;
  }
}

bool has_class(const py::object& tensor, const py::object& type) { return py::type::handle_of(tensor).is(type); }

// It goes round a stand-in's own `__setattr__`.
void set_class(const py::object& tensor, const py::object& type) {
  static auto* const name = new py::str("__class__");
  if (!has_class(tensor, type) && PyObject_GenericSetAttr(tensor.ptr(), name->ptr(), type.ptr()) != 0) {
    throw py::error_already_set();
  }
}

}  // namespace

SlotTable::SlotTable(const py::list& entries) {
  for (const py::handle entry : entries) {
    Row& row = rows_.emplace_back(Row{py::reinterpret_borrow<py::object>(entry), entry.attr("stored"),
                                      entry.attr("gathered"), entry.attr("copy")});
    for (const py::handle slot : entry.attr("slots"))
      row.slots.emplace_back(slot.attr("holder"), slot.attr("attribute"));
    if (row.copy.is_none()) continue;
    std::tie(row.computing, row.idle, row.released) =
        row.copy.attr("classes").cast<std::tuple<py::object, py::object, py::object>>();
    row.has_own_attributes = row.copy.attr("has_own_attributes").cast<bool>();
  }
}

bool SlotTable::is_intact() const {
  static auto* const requires_grad = new py::str("requires_grad");
  return std::ranges::all_of(rows_, [](const Row& row) {
    if (row.copy.is_none()) return true;
    const py::object& shown = has_class(row.gathered, row.released) ? row.stored : row.gathered;
    return THPVariable_Unpack(shown.ptr()).requires_grad() == (row.entry.attr(*requires_grad).ptr() == Py_True) &&
           std::ranges::all_of(row.slots, held_in);
  });
}

bool SlotTable::shows_what_computes() const {
  return std::ranges::all_of(rows_, [](const Row& row) {
    const PyObject* wanted = (row.gathered.is_none() ? row.stored : row.gathered).ptr();
    return std::ranges::all_of(row.slots, [&](const Slot& slot) { return held_in(slot) == wanted; });
  });
}

void SlotTable::show_copies() const {
  static auto* const was_read = new py::str("was_read");
  for (const Row& row : rows_) {
    if (row.copy.is_none()) continue;
    set_class(row.gathered, row.computing);
    row.copy.attr(*was_read) = false;
    if (row.has_own_attributes) row.copy.attr("lend_attributes")();
    replace_in(row.slots, row.stored, row.gathered);
  }
}

void SlotTable::show_stored() const {
  for (const Row& row : rows_) {
    if (!row.copy.is_none()) replace_in(row.slots, row.gathered, row.stored);
  }
}

void SlotTable::leave(const Row& row, const py::object& next_class) {
  if (row.has_own_attributes) row.copy.attr("return_attributes")();
  set_class(row.gathered, next_class);
}

void SlotTable::rest_copies() const {
  for (const Row& row : rows_) {
    if (!row.copy.is_none() && has_class(row.gathered, row.computing)) leave(row, row.idle);
  }
}

void SlotTable::release_copies() const {
  for (const Row& row : rows_) {
    if (!row.copy.is_none() && !has_class(row.gathered, row.released)) leave(row, row.released);
  }
}

std::vector<std::size_t> SlotTable::set_new_gradients(const std::vector<at::Tensor>& gradients) const {
  std::vector<std::size_t> others;
  for (std::size_t index = 0; index < std::min(rows_.size(), gradients.size()); ++index) {
    const at::Tensor& gradient = gradients[index];
    if (!gradient.defined()) continue;
    const Row& row = rows_[index];
    const at::Tensor& stored = THPVariable_Unpack(row.stored.ptr());
    const auto has_hooks = [](const py::object& tensor) {
      return !tensor.is_none() && py::bool_(post_accumulate_hooks(tensor));
    };
    if (gradient.requires_grad() || gradient.dtype() != stored.dtype() || has_hooks(row.stored) ||
        has_hooks(row.gathered)) {
      others.push_back(index);
    } else if (!stored.grad().defined()) {
      stored.mutable_grad() = distribute_like(gradient, row.stored);
    }
  }
  return others;
}

py::list outline_of(const py::list& modules) {
  py::list outline;
  for (const py::handle module : modules) {
    const auto [children, parameters] = slots_of(module);
    for (const auto [name, child] : children) outline.append(child);
    for (const auto [name, parameter] : parameters) {
      if (!parameter.is_none()) outline.append(name);
    }
    outline.append(module);
  }
  return outline;
}

}  // namespace isoshard::bindings
