#include "isoshard/plan.h"

#include "bindings.h"
#include "isoshard/rows.h"

namespace isoshard::bindings {

void bind_plan(py::module_& module) {
  py::class_<ReductionTree>(module, "ReductionTree")
      .def(py::init<std::vector<std::int64_t>>())
      .def_static("by_default", &ReductionTree::by_default)
      .def_property_readonly("fan_in", [](const ReductionTree& tree) { return py::tuple(py::cast(tree.fan_in())); });
  module.def("even_cut_dimension", &even_cut_dimension);

  py::class_<PlannedParameter>(module, "PlannedParameter")
      .def(py::init<std::vector<std::int64_t>, at::ScalarType, at::ScalarType, bool, bool>());
  py::class_<PlannedJob>(module, "PlannedJob")
      .def(py::init<int, int, int, ReductionTree, std::int64_t, bool, bool>())
      .def_readonly("shards", &PlannedJob::shards)
      .def_readonly("tree", &PlannedJob::tree);
  py::class_<Plan>(module, "Plan")
      .def_readonly("strategy", &Plan::strategy)
      .def_readonly("stored", &Plan::stored)
      .def_readonly("gathered", &Plan::gathered)
      .def_readonly("gather_bytes", &Plan::gather_bytes)
      .def_readonly("exchange_bytes", &Plan::exchange_bytes)
      .def_readonly("buffers", &Plan::buffers)
      .def_readonly("hidden_sums", &Plan::hidden_sums)
      .def_readonly("connections", &Plan::connections)
      .def_readonly("within_host", &Plan::within_host)
      .def_readonly("between_hosts", &Plan::between_hosts)
      .def_readonly("ring_between_hosts", &Plan::ring_between_hosts)
      .def_readonly("hops", &Plan::hops)
      .def_property_readonly("total", &Plan::total);
  py::class_<Recommendation>(module, "Recommendation")
      .def_readonly("job", &Recommendation::job)
      .def_readonly("plan", &Recommendation::plan)
      .def_readonly("fits", &Recommendation::fits);
  module.def("plan", &plan);
  module.def("recommend", &recommend);
  module.def("warnings_about", &warnings_about);
}

}  // namespace isoshard::bindings
