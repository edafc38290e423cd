// Records fingerprints of every step of a model, for `isoshard diverge`. Every method but `note_inputs` is collective.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "isoshard/job.h"

namespace isoshard {

class LedgerFile;

class Ledger {
 public:
  // A file that is there is added to if this run repeats it or goes on from it. Otherwise `end` throws.
  Ledger(const Job& job, const std::filesystem::path& path, const torch::nn::Module& model);

  // Call these in this order in each step: before its first forward, in each micro-batch with what the model is given,
  // before clipping, and after the optimizer's step.
  void begin(const Step& step);
  void note_inputs(const std::vector<at::Tensor>& inputs);
  void note_gradients();
  void end(double learning_rate);

 private:
  void note_parameters(const std::string& array, bool of_gradients);
  std::vector<std::int64_t>& sums_of(const std::string& array);

  std::shared_ptr<Registry> registry_;
  const torch::nn::Module& model_;
  std::vector<Unit> units_;
  std::shared_ptr<LedgerFile> file_;
  std::optional<Step> step_;
  std::map<std::string, std::vector<std::int64_t>> sums_;  // This rank's part of each of the step's arrays.
};

}  // namespace isoshard
