// Trains a GPT on a text file, with dropout and shuffled data. The weights are the same on any number of ranks.
//
//   torchrun --no-python --nproc-per-node 2 ./gpt TEXT [--steps N] [--replicate]
//                                                 [--checkpoint FILE] [--ledger FILE] [--dump FILE]
//
// With --checkpoint it saves now and then, and resumes from the file if it is there. It uses a GPU if there is one.
#include <ATen/CPUGeneratorImpl.h>
#include <isoshard/gradient_dump.h>

#include <algorithm>
#include <fstream>
#include <iostream>
#include <map>
#include <set>

#include "gpt.h"

namespace {

constexpr std::uint64_t kSeed = 0;
constexpr double kLearningRate = 3e-3;
constexpr int kMicroBatches = 6;  // In a step, over all ranks.
constexpr int kRows = 4;
constexpr std::int64_t kRowsInStep = std::int64_t{kMicroBatches} * kRows;
constexpr int kReportInterval = 50;

std::map<std::string, std::string> parse(const std::vector<std::string>& words) {
  std::map<std::string, std::string> options{{"--steps", "300"}};
  const std::set<std::string> with_values{"--steps", "--checkpoint", "--ledger", "--dump"};
  for (auto word = words.begin(); word != words.end(); ++word) {
    if (*word == "--replicate") {
      options[*word] = "yes";
    } else if (with_values.contains(*word) && word + 1 != words.end()) {
      options[*word] = *(word + 1);
      ++word;
    } else if (word->starts_with("-") || !options.emplace("text", *word).second) {
      throw std::runtime_error("cannot use '" + *word + "'. The usage is at the top of train.cc.");
    }
  }
  if (options["--steps"].find_first_not_of("0123456789") != std::string::npos) {
    throw std::runtime_error("--steps takes a whole number.");
  }
  return options;
}

torch::Tensor read_text(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  std::string text(std::istreambuf_iterator<char>(file), {});
  if (std::ssize(text) < kRowsInStep * (kContext + 1))
    throw std::runtime_error("give a text file of some length, not '" + path + "'.");
  return torch::from_blob(text.data(), {std::ssize(text)}, torch::kByte).clone();
}

// By k. Each epoch has an order of its own, which depends on nothing else.
std::vector<torch::Tensor> batches_of(const torch::Tensor& text, std::int64_t step) {
  const torch::Tensor rows = text.unfold(0, kContext + 1, kContext);
  const auto [epoch, place] = std::div(step, rows.size(0) / kRowsInStep);
  const auto shuffler = at::detail::createCPUGenerator(isoshard::derive_seed("order", {kSeed, std::uint64_t(epoch)}));
  const torch::Tensor order = torch::randperm(rows.size(0), shuffler, torch::kLong);
  return rows.index_select(0, order.narrow(0, place * kRowsInStep, kRowsInStep)).to(torch::kLong).split(kRows);
}

// A volume that is not mounted, or that only other hosts have, must not look like a new run.
bool is_saved(isoshard::Job& job, const std::filesystem::path& checkpoint) {
  if (job.rank() == 0 && checkpoint.has_parent_path()) create_directories(checkpoint.parent_path());
  const auto answers = job.engine().share("the start", exists(symlink_status(checkpoint)) ? "yes" : "");
  return std::ranges::count(answers, "yes") > 0;
}

void train(std::map<std::string, std::string> options) {
  const torch::Tensor text = read_text(options["text"]);
  const std::string checkpoint = options["--checkpoint"];
  const std::int64_t steps = std::stoll(options["--steps"]);
  at::set_num_threads(1);
  torch::manual_seed(kSeed);

  const torch::Device device = isoshard::take_device();
  if (!device.is_cpu()) at::globalContext().setDeterministicAlgorithms(true, /*warn_only=*/false);
  isoshard::Job job(device);
  const isoshard::WrapOptions bf16{.precision = {.param_dtype = torch::kBFloat16}};
  const bool replicates = options.contains("--replicate");
  const auto wrap = [&](auto module) { return replicates ? job.replicate(module, bf16) : job.shard(module, bf16); };
  auto model = wrap(std::make_shared<GptImpl>(wrap));
  isoshard::AdamW optimizer(model->parameters(), torch::optim::AdamWOptions(kLearningRate));

  std::optional<isoshard::Ledger> ledger;
  if (options.contains("--ledger")) ledger.emplace(job, options["--ledger"], *model);
  std::int64_t number = is_saved(job, checkpoint) ? job.load(checkpoint, *model, &optimizer).toInt() : 0;
  if (steps == 0 && !checkpoint.empty()) job.save(checkpoint, *model, &optimizer, number);
  while (number < steps) {
    const std::vector<torch::Tensor> batches = batches_of(text, number);
    isoshard::Step step = job.micro_batches(*model, kMicroBatches, kSeed, number);
    if (ledger) ledger->begin(step);
    step.run([&](std::int64_t k) {
      const torch::Tensor batch = batches[k].to(device);
      if (ledger) ledger->note_inputs({batch.slice(1, 0, -1)});
      const auto logits = model(batch.slice(1, 0, -1)).flatten(0, 1).to(torch::kFloat);
      const auto loss = torch::cross_entropy_loss(logits, batch.slice(1, 1).flatten()) / kMicroBatches;
      loss.backward();
      step.add_loss(loss);
    });
    if (++number == steps && options.contains("--dump")) job.dump_gradients(options["--dump"], *model);
    if (ledger) ledger->note_gradients();
    const torch::Tensor norm = job.queue_clipping(*model, 1.0);
    optimizer.step();
    optimizer.zero_grad();
    if (ledger) ledger->end(kLearningRate);

    if (number % kReportInterval != 0 && number != steps) continue;
    const double loss = step.total_loss();
    if (job.rank() == 0)
      std::cout << "step " << number << ": loss " << loss << ", gradient norm " << norm.item<double>() << std::endl;
    if (!checkpoint.empty()) job.save(checkpoint, *model, &optimizer, number);
  }

  std::vector<torch::Tensor> all;
  for (const torch::Tensor& parameter : model->parameters()) all.push_back(job.whole(parameter).flatten());
  if (job.rank() == 0) std::cout << "weights " << isoshard::weight_hashes(torch::cat(all))["float32"] << std::endl;
}

}  // namespace

int main(int count, char** words) {
  try {
    train(parse({words + 1, words + count}));
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
