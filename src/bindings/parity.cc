#include "bindings.h"
#include "isoshard/comparison.h"
#include "isoshard/gradient_dump.h"
#include "isoshard/ledger_lines.h"

namespace isoshard::bindings {
namespace {

using Names = std::vector<std::string>;

// The names that `--json` gives.
void bind_causes(py::module_& module) {
  py::enum_<Cause>(module, "Cause")
      .value("different_weights", Cause::DifferentWeights)
      .value("non_finite", Cause::NonFinite)
      .value("all_zero", Cause::AllZero)
      .value("missing_shard", Cause::MissingShard)
      .value("misplaced_shard", Cause::MisplacedShard)
      .value("reshaped", Cause::Reshaped)
      .value("missing_parameter", Cause::MissingParameter)
      .value("extra_parameter", Cause::ExtraParameter)
      .value("untied", Cause::Untied)
      .value("micro_batch_weights", Cause::MicroBatchWeights)
      .value("stale_gradients", Cause::StaleGradients)
      .value("not_reduced", Cause::NotReduced)
      .value("constant_factor", Cause::ConstantFactor)
      .value("low_precision_accumulation", Cause::LowPrecisionAccumulation)
      .value("unexplained", Cause::Unexplained)
      .value("rounding", Cause::Rounding)
      .value("identical", Cause::Identical);
  py::enum_<Confidence>(module, "Confidence")
      .value("certain", Confidence::Certain)
      .value("likely", Confidence::Likely)
      .value("unknown", Confidence::Unknown);
}

// The fields of `isoshard.Verdict`.
py::dict fields_of(const Verdict& verdict) {
  using namespace py::literals;
  py::list rows;
  for (const RowError& row : verdict.rows) rows.append(py::make_tuple(row.place, row.row, row.relative_error));
  return py::dict("name"_a = verdict.name, "layer"_a = verdict.layer, "position"_a = verdict.position,
                  "shape"_a = verdict.shape, "is_finding"_a = is_finding(verdict.cause),
                  "cause"_a = py::cast(verdict.cause).attr("name"),
                  "confidence"_a = py::cast(verdict.confidence).attr("name"), "explanation"_a = verdict.explanation,
                  "fix"_a = verdict.fix, "relative_error"_a = verdict.relative_error, "roundings"_a = verdict.roundings,
                  "expected_range"_a = std::array{verdict.expected.low, verdict.expected.high},
                  "largest_difference"_a = verdict.largest_difference, "largest_at"_a = verdict.largest_at,
                  "values_there"_a = verdict.values_there, "factor"_a = verdict.factor,
                  "errors_against_reference"_a = verdict.errors_against_reference, "rows"_a = rows,
                  "cosine"_a = verdict.cosine, "length_ratio"_a = verdict.length_ratio);
}

void bind_comparison(py::module_& module) {
  py::class_<ComparedRun>(module, "ComparedRun").def(py::init<std::string, int, Names, bool>());
  py::class_<ComparedTensor>(module, "ComparedTensor")
      .def(py::init([](const std::optional<at::Tensor>& values, bool is_listed, MaybeDtype stored_dtype,
                       MaybeDtype compute_dtype, std::map<std::string, std::string> hashes) {
        return ComparedTensor{values.value_or(at::Tensor()), is_listed, stored_dtype, compute_dtype, std::move(hashes)};
      }));
  py::class_<Diagnosis>(module, "Diagnosis")
      .def_readonly("compute_dtype", &Diagnosis::compute_dtype)
      .def_readonly("summary", &Diagnosis::summary)
      .def_readonly("assumptions", &Diagnosis::assumptions)
      .def_property_readonly("verdicts", [](const Diagnosis& diagnosis) {
        py::list verdicts;
        for (const Verdict& verdict : diagnosis.verdicts) verdicts.append(fields_of(verdict));
        return verdicts;
      });
  py::class_<Comparison>(module, "Comparison")
      .def(py::init<ComparedRun, ComparedRun, MaybeDtype>())
      .def("add", &Comparison::add, WithoutGil())
      .def(
          "add_broken_tie",
          [](Comparison& comparison, const Names& names, std::size_t untied_run, bool is_recorded, double joint_error) {
            comparison.add_broken_tie({names, untied_run, is_recorded, joint_error});
          })
      .def("diagnose", &Comparison::diagnose)
      .def("diagnose_exactly", &Comparison::diagnose_exactly);
  module.def("judge_by_reference", &judge_by_reference);
  module.def("relative_error", &relative_error);
}

}  // namespace

void bind_parity(py::module_& module) {
  module.attr("LEDGER_FORMAT") = kLedgerFormat;
  module.attr("LEDGER_VERSION") = kLedgerVersion;
  module.def("ledger_header", &ledger_header);
  module.def("ledger_step", &ledger_step);
  bind_causes(module);
  bind_comparison(module);
  py::class_<DumpedRun>(module, "DumpedRun")
      .def(py::init<int, std::string, Names, std::map<std::string, std::string>, std::string>())
      .def_readonly("layers", &DumpedRun::layers);
  py::class_<GradientDump>(module, "GradientDump")
      .def(py::init<std::string, DumpedRun>())
      .def("describe",
           [](GradientDump& dump, const Names& names, const std::string& layer, MaybeDtype compute_dtype,
              MaybeDtype gradient_dtype, const std::optional<at::Tensor>& weight) {
             dump.describe({names, layer, compute_dtype, gradient_dtype}, weight.value_or(at::Tensor()));
           })
      .def("write", &GradientDump::write)
      .def("finish", &GradientDump::finish);
  module.def("weight_hashes", &weight_hashes);
}

}  // namespace isoshard::bindings
