#include "isoshard/ledger.h"

#include <ATen/Parallel.h>
#include <c10/util/error.h>
#include <torch/version.h>
#include <unistd.h>

#include <cstdio>
#include <filesystem>
#include <fstream>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>

#include "isoshard/error.h"
#include "isoshard/fingerprint.h"
#include "isoshard/ledger_lines.h"
#include "isoshard/rows.h"
#include "libtorch/registry.h"

namespace isoshard {
namespace {

constexpr const char* kLedgerPurpose = "the ledger";

std::vector<std::int64_t> low_words_of(const at::Tensor& fingerprints) {
  const at::Tensor words = fingerprints.bitwise_and(0xffffffff).cpu();
  return {words.const_data_ptr<std::int64_t>(), words.const_data_ptr<std::int64_t>() + words.numel()};
}

// The hash of a line from the array with that name to the end of the arrays, or else 0.
std::size_t hash_from(const std::string& line, const std::string& array) {
  const std::size_t first = line.find('"' + array + "\":");
  if (first == std::string::npos) return 0;
  return std::hash<std::string>()(line.substr(first, line.rfind(",\"lr\":") - first));
}

}  // namespace

// The file of a C++ run's ledger, on rank 0. It only grows, and never hides the whole of another run.
class LedgerFile {
 public:
  using Arrays = Named<std::vector<std::uint32_t>>;

  explicit LedgerFile(std::filesystem::path path) : path_(std::move(path)) {
    if (path_.has_parent_path()) create_directories(path_.parent_path());
    read_steps();  // First, since a process loses its lock when it closes the file.
    stream_.reset(std::fopen(path_.c_str(), "ab"));
    if (!stream_) throw Error("cannot keep the ledger ", path_.string(), ": ", c10::utils::str_error(errno), ".");
    if (lockf(fileno(stream_.get()), F_TLOCK, 0) != 0 && (errno == EACCES || errno == EAGAIN)) {
      throw Error("another job is writing to ", path_.string(), ". Give each a ledger of its own.");
    }
  }

  // `arrays` begin with the weights, and end with the update. `line` is the whole step's.
  void append(const std::string& header, std::int64_t step, const Arrays& arrays, const std::string& line) {
    if (!is_resumed_) {
      const std::size_t weights = std::hash<std::string>()(R"("update":)" + ledger_array(arrays.front().second));
      is_resumed_ = earlier_.contains(step - 1) && earlier_[step - 1].update == weights;
    }
    if (earlier_.contains(step) && earlier_[step].all == hash_from(line, "weights")) {
      // From the file's last step, this run simply goes on.
      if (step == earlier_.rbegin()->first) earlier_.clear();
      return;
    }
    if (!earlier_.empty() && !*is_resumed_) {
      throw Error("", path_.string(), " is the ledger of another run. Give this run a new file, or remove that one.");
    }
    earlier_.clear();
    const bool is_empty = file_size(path_) == 0;
    const std::string text = (has_header_ ? "" : (is_empty ? "" : "\n") + header + '\n') + line + '\n';
    has_header_ = true;
    if (std::fputs(text.c_str(), stream_.get()) < 0 || std::fflush(stream_.get()) != 0) {
      throw Error("cannot keep the ledger ", path_.string(), ": ", c10::utils::str_error(errno),
                  ". Give a place that has room.");
    }
  }

 private:
  // Hashes of a step that the file has.
  struct Earlier {
    std::size_t update;
    std::size_t all;
  };

  void read_steps() {
    const std::string header =
        std::string(R"({"format":")") + kLedgerFormat + R"(","version":)" + std::to_string(kLedgerVersion) + ',';
    const std::string step = R"({"step":)";
    std::ifstream file(path_, std::ios::binary);
    std::string line(header.size(), '\0');
    line.resize(file.read(line.data(), std::ssize(line)).gcount());
    // A kill can cut any line short.
    if (!header.starts_with(line.substr(0, line.find('\n')))) {
      throw Error("", path_.string(), " is not a ledger that this release can add to. Give this run a new file.");
    }
    while (std::getline(file, line)) {
      if (!line.starts_with(step) || line.find("]}") == std::string::npos) continue;
      const std::int64_t number = std::strtoll(&line[step.size()], nullptr, 10);
      earlier_.erase(earlier_.lower_bound(number), earlier_.end());
      earlier_[number] = {hash_from(line, "update"), hash_from(line, "weights")};
    }
  }

  std::filesystem::path path_;
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> stream_{nullptr, std::fclose};
  std::map<std::int64_t, Earlier> earlier_;  // Until this run has a step that the file lacks.
  std::optional<bool> is_resumed_;
  bool has_header_ = false;
};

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
    const auto totals = engine.add_up(kLedgerPurpose, [&] { return Counts{.on_cpu = sums_[array]}; }).on_cpu;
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
