#include "isoshard/engine.h"

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "bindings.h"
#include "isoshard/attempt.h"
#include "isoshard/device_kernels.h"
#include "isoshard/fingerprint.h"
#include "isoshard/rows.h"

namespace isoshard::bindings {
namespace {

std::shared_ptr<c10d::ProcessGroup> group_from(const py::object& group) {
  if (group.is_none()) return nullptr;
  const auto owner = std::make_shared<c10::intrusive_ptr<c10d::ProcessGroup>>(
      c10::intrusive_ptr<c10d::ProcessGroup>::reclaim_copy(group.cast<c10d::ProcessGroup*>()));
  return {owner, owner->get()};
}

void raise_pending_signal() {
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

Engine on_mesh(const Engine& engine, const py::object& data, const py::object& control, c10::Device device,
               std::optional<std::chrono::milliseconds> group_timeout, py::object find_subgroup) {
  const auto subgroup = [find = share(std::move(find_subgroup))](const std::vector<int>& ranks) {
    const py::gil_scoped_acquire gil;
    return group_from((*find)(ranks));
  };
  const ProcessGroups groups{group_from(data), group_from(control), device, subgroup};
  Settings settings = Settings::from_environment();
  if (!settings.timeout) settings.timeout = group_timeout;
  settings.check_interrupt = raise_pending_signal;
  const py::gil_scoped_release no_gil;
  return engine.on_mesh(groups, settings);
}

std::vector<py::bytes> share_bytes(const Engine& engine, const std::string& purpose, const std::string& message) {
  std::vector<std::string> messages;
  {
    const py::gil_scoped_release no_gil;
    messages = engine.share(purpose, message);
  }
  return {messages.begin(), messages.end()};
}

}  // namespace

void bind_engine(py::module_& module) {
  py::class_<Traffic>(module, "Traffic")
      .def_readonly("rounds", &Traffic::rounds)
      .def_readonly("transfers", &Traffic::transfers)
      .def_readonly("gather_bytes", &Traffic::gather_bytes)
      .def_readonly("exchange_bytes", &Traffic::exchange_bytes)
      .def_readonly("seconds_waiting", &Traffic::seconds_waiting)
      .def_readonly("peak_buffer_bytes", &Traffic::peak_buffer_bytes)
      .def_readonly("control_messages", &Traffic::control_messages)
      .def_readonly("control_bytes", &Traffic::control_bytes);
  module.def("settings_from_environment", [] {
    const Settings settings = Settings::from_environment();
    return py::dict(py::arg("transport") = static_cast<int>(settings.transport), py::arg("timeout") = settings.timeout,
                    py::arg("native_reduction") = settings.native_reduction, py::arg("host") = py::bytes(settings.host),
                    py::arg("keep_device_buffers") = settings.keep_device_buffers,
                    py::arg("poison_released_memory") = settings.poison_released_memory,
                    py::arg("threshold_divisor") = settings.threshold_divisor);
  });
  py::class_<Engine>(module, "Engine")
      .def("traffic", &Engine::traffic)
      .def(py::init([] { return Engine(ProcessGroups(), Settings()); }))
      .def("on_mesh", &on_mesh)
      .def_property_readonly("rank", &Engine::rank)
      .def_property_readonly("ranks", &Engine::ranks)
      .def_property_readonly("transport", &Engine::transport)
      .def_property_readonly("ranks_per_host", &Engine::ranks_per_host)
      .def("share", &share_bytes)
      .def(
          "add_up",
          [](const Engine& engine, const std::string& purpose, const std::vector<std::int64_t>& integers) {
            return engine.add_up(purpose, [&] { return Counts{.on_cpu = integers}; }).on_cpu;
          },
          WithoutGil())
      .def("broadcast", &Engine::broadcast, py::arg(), py::arg(), py::arg("source") = 0, WithoutGil());

  py::class_<KernelTrial>(module, "KernelTrial")
      .def_readonly("name", &KernelTrial::name)
      .def_readonly("bytes", &KernelTrial::bytes)
      .def(
          "run", [](const KernelTrial& trial) { return trial.run(); }, WithoutGil());
  module.def("name_of_this_attempt", &name_of_this_attempt, WithoutGil());
  module.def("kernel_trials", &kernel_trials);
  module.def("why_no_kernels", &why_no_kernels, WithoutGil());
  module.def("count_launches", &count_launches);

  module.def("fingerprint", &fingerprint_of, WithoutGil());
  using Integers = std::vector<std::int64_t>;
  using Place = std::pair<Integers, Integers>;
  module.def(
      "additive_fingerprints",
      [](const std::vector<std::optional<at::Tensor>>& tensors, const std::vector<Place>& places, c10::Device device) {
        std::vector<TensorPart> parts;
        parts.reserve(tensors.size());
        for (std::size_t index = 0; index < tensors.size(); ++index) {
          parts.push_back({tensors[index].value_or(at::Tensor()), places.at(index).first, places.at(index).second});
        }
        return additive_fingerprints(parts, device);
      },
      WithoutGil());
  module.def("owned_rows", [](std::int64_t rows, int rank, int ranks) {
    const Rows owned = owned_rows(rows, rank, ranks);
    return std::pair(owned.first, owned.count);
  });
}

}  // namespace isoshard::bindings
