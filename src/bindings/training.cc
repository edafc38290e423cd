#include "bindings.h"
#include "isoshard/adamw.h"
#include "isoshard/clipping.h"
#include "isoshard/expert_losses.h"
#include "isoshard/muon.h"
#include "isoshard/step.h"
#include "isoshard/step_loss.h"

namespace isoshard::bindings {
namespace {

using Tensors = std::vector<at::Tensor>;
using AdamWRow = std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor, at::Tensor, std::optional<at::Tensor>>;

void step(const std::vector<AdamWRow>& rows, const std::variant<at::Tensor, double>& learning_rate, double beta1,
          double beta2, double epsilon, double weight_decay, bool maximize,
          const std::optional<at::Tensor>& gradient_scale) {
  std::vector<AdamWTensors> tensors;
  tensors.reserve(rows.size());
  for (const auto& [parameter, gradient, count, mean, mean_square, largest] : rows) {
    tensors.push_back({parameter, gradient, count, mean, mean_square, largest.value_or(at::Tensor())});
  }
  AdamWOptions options{0, beta1, beta2, epsilon, weight_decay, maximize, 1, gradient_scale.value_or(at::Tensor())};
  if (const auto* number = std::get_if<double>(&learning_rate)) {
    options.learning_rate = *number;
  } else {
    options.learning_rate_tensor = std::get<at::Tensor>(learning_rate);
  }
  adamw_step(tensors, options);
}

void bind_muon(py::module_& module) {
  py::class_<MuonOptions>(module, "MuonOptions")
      .def(py::init<double, double, double, bool, std::array<double, 3>, double, int, MuonScaling>());
  py::class_<MuonTensors>(module, "MuonTensors")
      .def(py::init<at::Tensor, at::Tensor, at::Tensor, std::vector<std::int64_t>, std::int64_t, int, MuonOptions>());
  py::enum_<MuonScaling>(module, "MuonScaling")
      .value("original", MuonScaling::Original)
      .value("match_rms_adamw", MuonScaling::MatchAdamW)
      .value("spectral_unclamped", MuonScaling::Spectral);
  module.def("muon_step", &muon_step, WithoutGil());
}

void bind_step(py::module_& module) {
  using Count = std::optional<std::int64_t>;
  module.def("derive_seed", &derive_seed);
  py::class_<Deal>(module, "Deal")
      .def(py::init<int>())
      .def(py::init<const ReductionTree&, std::int64_t, int, int, int>())
      .def_property_readonly("is_round_robin", &Deal::is_round_robin)
      .def_property_readonly("turns", &Deal::turns)
      .def("micro_batch", &Deal::micro_batch);
  py::class_<Step>(module, "Step")
      .def(py::init([](const Engine& engine, const std::vector<Unit>& model, Count micro_batches,
                       const std::optional<ReductionTree>& dealt_by, int shards) {
        return Step(engine, model, {.micro_batches = micro_batches, .dealt_by = dealt_by, .shards = shards});
      }))
      .def_static("make_reproducible", &Step::make_reproducible, WithoutGil())
      .def("micro_batch", &Step::micro_batch)
      .def("begin", &Step::begin, WithoutGil())
      .def("finish", &Step::finish, WithoutGil())
      .def("end", &Step::end, WithoutGil())
      .def("hold", &Step::hold, WithoutGil())
      .def("submit", py::overload_cast<std::int64_t>(&Step::submit, py::const_), WithoutGil())
      .def("stand_by", &Step::stand_by, WithoutGil())
      .def("add_loss", &Step::add_loss)
      .def("total_loss", &Step::total_loss, WithoutGil());
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> clip(
    const std::vector<std::pair<Tensors, std::optional<Engine>>>& groups, double max_norm, double norm_type,
    bool error_if_nonfinite, bool in_place, const std::optional<Engine>& stages) {
  std::vector<Gradients> gradients;
  gradients.reserve(groups.size());
  for (const auto& [tensors, engine] : groups) gradients.push_back({tensors, engine});
  const QueuedClipping clipping =
      queue_clipping(gradients, {max_norm, norm_type, error_if_nonfinite, in_place, stages});
  return {clipping.norm, clipping.scale, clipping.narrow_norm};
}

template <typename Loss>
Loss count_without_gil(const Engine& engine, const std::vector<Unit>& model, const Tensors& weights) {
  const py::gil_scoped_release no_gil;
  return Loss(engine, model, weights);
}

}  // namespace

void bind_training(py::module_& module) {
  module.def("adamw_step", &step, WithoutGil());
  bind_muon(module);
  bind_step(module);
  module.def("queue_clipping", &clip, WithoutGil());

  py::enum_<Weighting>(module, "Weighting")
      .value("token", Weighting::Token)
      .value("sample", Weighting::Sample)
      .value("sqrt", Weighting::SquareRoot);
  module.def("loss_weights", [](const at::Tensor& labels, Weighting weighting, std::int64_t ignore_index,
                                const std::optional<at::Tensor>& sequence_ids) {
    return loss_weights(labels, weighting, ignore_index, sequence_ids.value_or(at::Tensor()));
  });

  py::class_<StepLoss>(module, "StepLoss")
      .def(py::init(&count_without_gil<StepLoss>))
      .def("span_stages", &StepLoss::span_stages)
      .def("set_counted", &StepLoss::set_counted)
      .def("of", &StepLoss::of)
      .def("value", &StepLoss::value, WithoutGil())
      .def_property_readonly("total_weight", py::cpp_function(&StepLoss::total_weight, WithoutGil()));

  py::class_<ExpertLosses>(module, "ExpertLosses")
      .def(py::init(&count_without_gil<ExpertLosses>))
      .def("span_stages", &ExpertLosses::span_stages)
      .def("set_counted", &ExpertLosses::set_counted)
      .def("load_balancing", &ExpertLosses::load_balancing, WithoutGil())
      .def("router_z", &ExpertLosses::router_z)
      .def("load_balancing_value", &ExpertLosses::load_balancing_value, WithoutGil())
      .def("router_z_value", &ExpertLosses::router_z_value, WithoutGil());
}

}  // namespace isoshard::bindings
