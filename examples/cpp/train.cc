// Trains a GPT on a text file. The weights are the same on any number of ranks that divides 6.
//
//   torchrun --no-python --nproc-per-node 2 ./gpt TEXT [--steps N] [--checkpoint FILE] [--dump FILE] [--replicate]
//
// With --checkpoint it saves now and then, and resumes from the file if it is there. It uses a GPU if there is one.
#include <isoshard/gradient_dump.h>

#include <algorithm>
#include <fstream>
#include <iostream>
#include <map>

#include "gpt.h"

namespace {

constexpr int kMicroBatches = 6;  // In a step, over all ranks.
constexpr int kRows = 4;
constexpr int kReportInterval = 50;

std::map<std::string, std::string> parse(const std::vector<std::string>& words) {
  std::map<std::string, std::string> options{{"--steps", "300"}};
  for (auto word = words.begin(); word != words.end(); ++word) {
    if (*word == "--replicate") {
      options[*word] = "yes";
    } else if ((*word == "--steps" || *word == "--checkpoint" || *word == "--dump") && word + 1 != words.end()) {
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
  if (std::ssize(text) <= kContext + 1)
    throw std::runtime_error("give a text file of some length, not '" + path + "'.");
  return torch::from_blob(text.data(), {std::ssize(text)}, torch::kByte).clone();
}

// It depends on its number alone, not on the rank that takes it.
torch::Tensor micro_batch(const torch::Tensor& text, std::int64_t number) {
  const auto starts = (torch::arange(kRows) + number * kRows) * 7919 % (text.numel() - kContext - 1);
  return text.take(starts.unsqueeze(1) + torch::arange(kContext + 1)).to(torch::kLong);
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
  torch::manual_seed(0);

  const torch::Device device = isoshard::take_device();
  if (!device.is_cpu()) at::globalContext().setDeterministicAlgorithms(true, /*warn_only=*/false);
  isoshard::Job job(device);
  if (kMicroBatches % job.ranks() != 0) throw std::runtime_error("run on 1, 2, 3 or 6 ranks.");
  const isoshard::WrapOptions bf16{.precision = {.param_dtype = torch::kBFloat16}};
  const bool replicates = options.contains("--replicate");
  const auto wrap = [&](auto module) { return replicates ? job.replicate(module, bf16) : job.shard(module, bf16); };
  auto model = wrap(std::make_shared<GptImpl>(wrap));
  job.set_gradient_reduce_sum(*model);
  isoshard::AdamW optimizer(model->parameters(), torch::optim::AdamWOptions(3e-3));

  std::int64_t step = is_saved(job, checkpoint) ? job.load(checkpoint, *model, &optimizer).toInt() : 0;
  while (step < steps) {
    std::vector<torch::Tensor> batches;
    std::vector<torch::Tensor> weights;
    for (int index = job.rank(); index < kMicroBatches; index += job.ranks()) {
      batches.push_back(micro_batch(text, step * kMicroBatches + index).to(device));
      weights.push_back(isoshard::loss_weights(batches.back().slice(1, 1), isoshard::Weighting::Token));
    }

    isoshard::StepLoss loss = job.step_loss(*model, weights);
    for (std::size_t index = 0; index < batches.size(); ++index) {
      const auto logits = model(batches[index].slice(1, 0, -1)).flatten(0, 1).to(torch::kFloat);
      const auto labels = batches[index].slice(1, 1).flatten();
      loss.of(index, torch::cross_entropy_loss(logits, labels, {}, at::Reduction::None)).backward();
    }
    if (++step == steps && options.contains("--dump")) job.dump_gradients(options["--dump"], *model);
    const torch::Tensor norm = job.queue_clipping(*model, 1.0);
    optimizer.step();
    optimizer.zero_grad();

    if (step % kReportInterval != 0 && step != steps) continue;
    const double value = loss.value();
    if (job.rank() == 0)
      std::cout << "step " << step << ": loss " << value << ", gradient norm " << norm.item<double>() << std::endl;
    if (!checkpoint.empty()) job.save(checkpoint, *model, &optimizer, step);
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
