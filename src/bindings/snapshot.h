// A store's description of its parameters, with the Python objects that it rests on.
//
// The engine asks whether those have changed three times for each unit of each step. Looking from here takes a tenth of
// the time that it would in Python. Every call needs the GIL.
#pragma once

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
           bool is_lasting);

  const std::vector<StoredParameter>& parameters() const { return parameters_; }
  bool still_holds() const;
  bool has_any_gradient() const;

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

  static Look look_at(const py::object& tensor);

  std::vector<StoredParameter> parameters_;
  std::vector<Slot> slots_;
  std::vector<std::pair<py::object, Look>> tensors_;
  bool is_lasting_;
};

}  // namespace isoshard::bindings
