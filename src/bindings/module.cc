#include <cstdlib>

#include "bindings.h"

PYBIND11_MODULE(_C, module) {
  isoshard::bindings::bind_engine(module);
  isoshard::bindings::bind_plan(module);
  isoshard::bindings::bind_unit(module);
  isoshard::bindings::bind_training(module);
  isoshard::bindings::bind_parity(module);
  isoshard::bindings::bind_torch_internals(module);
  // Python's own exit handlers cannot change the status, except by cutting the others short.
  module.def("fail_at_exit", [] { return std::atexit([] { std::_Exit(EXIT_FAILURE); }) == 0; });
}
