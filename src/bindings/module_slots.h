// The places in Python modules where a store's parameters lie, and what each shows.
//
// Every unit goes through its parameters five times in a step. In Python that took a third of isoshard's time on the
// host. Every call needs the GIL.
#pragma once

#include <cstddef>
#include <tuple>
#include <vector>

#include "bindings.h"

namespace isoshard::bindings {

class SlotTable {
 public:
  // A module's table of parameters, and a key.
  using Slot = std::tuple<py::dict, py::str>;

  // `entries` are an `isoshard._wrap.parameters.store.ModuleStore`'s. Make a new table when their tensors change.
  explicit SlotTable(const py::list& entries);

  // Whether no slot has gone, and no copy has been frozen or thawed.
  bool is_intact() const;
  // Whether each slot has the copy, or the stored parameter where there is none.
  bool shows_what_computes() const;

  void show_copies() const;
  // Anything else in a slot is the user's, and stays. So this also finishes a call that was interrupted.
  void show_stored() const;
  // Both make the copies stand for the stored parameters: in `.grad` alone, or in everything.
  void rest_copies() const;
  void release_copies() const;

  // Gives each plain gradient to a parameter that has none. Returns the rows that need more, or have hooks to run.
  std::vector<std::size_t> set_new_gradients(const std::vector<at::Tensor>& gradients) const;

 private:
  struct Row {
    py::object entry;
    py::object stored;
    py::object gathered;  // `None` if the forward computes with the stored one.
    py::object copy;
    std::vector<Slot> slots;
    py::object computing;
    py::object idle;
    py::object released;
    bool has_own_attributes = false;
  };

  static void leave(const Row& row, const py::object& next_class);

  std::vector<Row> rows_;
};

// Changes when one of the modules gains, loses or replaces a child, or gains or loses a parameter.
py::list outline_of(const py::list& modules);

}  // namespace isoshard::bindings
