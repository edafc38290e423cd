#include "isoshard/ledger.h"

#include <ATen/Parallel.h>
#include <torch/version.h>

#include <unordered_map>

#include "isoshard/error.h"
#include "isoshard/fingerprint.h"
#include "isoshard/rows.h"
#include "libtorch/ledger_file.h"
#include "libtorch/registry.h"

namespace isoshard {
namespace {

constexpr const char* kLedgerPurpose = "the ledger";

std::vector<std::int64_t> low_words_of(const at::Tensor& fingerprints) {
  const at::Tensor words = fingerprints.bitwise_and(0xffffffff).cpu();
  return {words.const_data_ptr<std::int64_t>(), words.const_data_ptr<std::int64_t>() + words.numel()};
}

}  // namespace

Ledger::Ledger(const Job& job, const std::filesystem::path& path, const torch::nn::Module& model)
    : registry_(job.registry_), model_(model), units_(job.units(model)) {
  job.engine().together(kLedgerPurpose, [&] {
    if (job.rank() == 0) file_ = std::make_shared<LedgerFile>(path);
  });
  job.configure(model, [](Behaviour& behaviour) { behaviour.fingerprints_terms = true; });
}

std::vector<std::int64_t>& Ledger::sums_of(const std::string& array) {
  if (!step_) throw Error("the ledger has no step. Call its begin first.");
  return sums_[array];
}

void Ledger::begin(const Step& step) {
  if (!step.options().micro_batches || !step.options().dealt_by)
    throw Error("the ledger needs to know each micro-batch. Give it a step from Job::micro_batches.");
  step_ = step;
  sums_.clear();
  for (const Unit& unit : units_) unit.take_term_fingerprints();
  for (const char* array : {"inputs", "terms"}) sums_[array].resize(*step.options().micro_batches);
  note_parameters("weights", /*of_gradients=*/false);
}

// Of each set of replicas, the first counts.
void Ledger::note_parameters(const std::string& array, bool of_gradients) {
  const int rank = registry_->engine.rank();
  std::vector<TensorPart> parts;
  for (const ModelParameter& parameter : registry_->parameters_of(model_)) {
    TensorPart& part = parts.emplace_back();
    if (rank >= parameter.shards) continue;
    part = {of_gradients ? parameter.values.grad() : parameter.values, {}, parameter.shape};
    if (parameter.shards > 1) part.offsets = {owned_rows(parameter.shape.front(), rank, parameter.shards).first};
  }
  sums_of(array) = low_words_of(additive_fingerprints(parts, registry_->device));
}

// They are counted as if they lay end to end.
void Ledger::note_inputs(const std::vector<at::Tensor>& inputs) {
  std::vector<std::int64_t>& sums = sums_of("inputs");
  const std::optional<std::int64_t> k = units_.front().micro_batch();
  if (!k) throw Error("the ledger was given inputs outside a micro-batch. Call note_inputs within Step::run.");
  std::int64_t first = 0;
  for (const at::Tensor& input : step_->is_filler(*k) ? std::vector<at::Tensor>() : inputs) {
    const TensorPart part{input.detach().reshape(-1), {first}, {first + input.numel()}};
    sums.at(*k) += low_words_of(additive_fingerprints({part}, input.device())).front();
    first += input.numel();
  }
}

void Ledger::note_gradients() {
  note_parameters("sum", /*of_gradients=*/true);
  const std::vector<ModelParameter> parameters = registry_->parameters_of(model_);
  std::vector<std::int64_t>& by_parameter = sums_["terms_by_parameter"];
  by_parameter.resize(parameters.size());
  std::unordered_map<const ModuleUnit*, std::vector<TermFingerprints>> terms;
  for (std::size_t place = 0; place < parameters.size(); ++place) {
    const auto [unit, stored] = registry_->find(parameters[place].values);
    if (!unit) continue;
    const auto [taken, is_new] = terms.try_emplace(unit.get());
    if (is_new) taken->second = unit->unit.take_term_fingerprints();
    for (auto& [fingerprints, k] : taken->second) {
      if (!k) continue;
      fingerprints = fingerprints.cpu();
      const std::int64_t word =
          fingerprints.const_data_ptr<std::int64_t>()[stored - unit->store->stored().data()] & 0xffffffff;
      by_parameter[place] += word;
      sums_["terms"].at(*k) += word;
    }
  }
}

void Ledger::end(double learning_rate) {
  if (sums_of("sum").empty()) throw Error("the ledger has not seen this step's gradients. Call note_gradients first.");
  note_parameters("update", /*of_gradients=*/false);
  const Engine& engine = registry_->engine;
  const Step step = *std::exchange(step_, std::nullopt);
  LedgerFile::Arrays arrays;
  for (const char* array : {"weights", "inputs", "terms", "terms_by_parameter", "sum", "update"}) {
    const auto totals = engine.add_up(kLedgerPurpose, [&] { return Counts{.on_host = sums_[array]}; }).on_host;
    arrays.emplace_back(array, std::vector<std::uint32_t>(totals.begin(), totals.end()));
  }
  engine.together(kLedgerPurpose, [&] {
    if (!file_) return;
    std::vector<std::string> names;
    for (const ModelParameter& parameter : registry_->parameters_of(model_)) names.push_back(parameter.names.front());
    const Named<std::string> set_up{{"torch", TORCH_VERSION},
                                    {"threads", std::to_string(at::get_num_threads())},
                                    {"reproducible mode", "seed " + std::to_string(step.options().seed)},
                                    {"ranks", std::to_string(engine.ranks())},
                                    {"transport", engine.transport()},
                                    {"reduction tree", units_.front().reduction_tree().text()}};
    std::vector<std::int64_t> ranks(sums_["inputs"].size());
    for (std::int64_t k = 0; k < std::ssize(ranks); ++k) ranks[k] = step.deal().rank_of(k);
    const std::int64_t number = step.options().number;
    file_->append(ledger_header(names, set_up, /*is_reproducible=*/true), number, arrays,
                  ledger_step(number, arrays, {learning_rate}, ranks));
  });
}

}  // namespace isoshard
