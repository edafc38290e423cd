// The torch::nn front end. Every rank runs these tests in the same order; alone, the program is one rank.
#include <gtest/gtest.h>
#include <sys/resource.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/rnn.h>
#include <torch/optim/adam.h>
#include <torch/optim/sgd.h>
#include <torch/serialize.h>

#include <csignal>
#include <fstream>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "isoshard/isoshard.h"

namespace isoshard {
namespace {

namespace nn = torch::nn;

struct NetImpl : nn::Module {
  nn::Sequential layers = register_module("layers", nn::Sequential());
  nn::GRU recurrent = register_module("recurrent", nn::GRU(7, 7));
  torch::Tensor gain = register_parameter("gain", torch::tensor(1.5F));

  torch::Tensor forward(const torch::Tensor& x) { return gain * std::get<0>(recurrent(layers->forward(x))); }
};

const auto kPlain = [](auto module) { return module; };

template <typename Wrap>
auto make_net(const Wrap& wrap, int seed = 0) {
  torch::manual_seed(seed);
  const auto net = std::make_shared<NetImpl>();
  net->layers->push_back(wrap(nn::Linear(5, 2)));
  net->layers->push_back(wrap(nn::Linear(2, 7)));
  return wrap(net);
}

torch::Tensor input(int number) { return torch::arange(30.0F).view({3, 2, 5}).add(number).sin(); }

template <typename Body>
void expect_error(const std::string& words, const Body& body) {
  try {
    body();
    ADD_FAILURE() << "no error, where one should say: " << words;
  } catch (const std::exception& error) {
    EXPECT_NE(std::string(error.what()).find(words), std::string::npos) << error.what();
  }
}

class Ranks : public testing::Test {
 protected:
  // One for all tests, as a program has.
  static void SetUpTestSuite() { groups = groups_from_environment(); }
  static void TearDownTestSuite() { groups = {}; }

  static std::unique_ptr<Job> start() {
    if (!groups.data) return std::make_unique<Job>();
    return std::make_unique<Job>(c10::intrusive_ptr<c10d::ProcessGroup>::reclaim_copy(groups.data.get()), c10::kCPU);
  }

  auto wrapper(Strategy strategy, const WrapOptions& options = {}) {
    return
        [=, this](auto m) { return strategy == Strategy::Shard ? job->shard(m, options) : job->replicate(m, options); };
  }

  void expect_equal(const nn::Module& model, const nn::Module& plain, bool gradients) {
    const auto ours = model.parameters();
    const auto theirs = plain.parameters();
    ASSERT_EQ(ours.size(), theirs.size());
    for (std::size_t index = 0; index < ours.size(); ++index) {
      const torch::Tensor whole = job->whole(ours[index], gradients ? ours[index].grad() : torch::Tensor());
      EXPECT_TRUE(whole.equal(gradients ? theirs[index].grad() : theirs[index]))
          << plain.named_parameters()[index].key();
    }
  }

  template <typename Model>
  void step(Model& model, torch::optim::Optimizer& optimizer, int number) {
    optimizer.zero_grad();
    model->forward(input(number + job->rank())).square().sum().backward();
    optimizer.step();
  }

  std::filesystem::path file() {
    const std::string name = job->engine().share("a name", std::to_string(::getpid())).front();
    return std::filesystem::temp_directory_path() / ("isoshard-test-" + name);
  }

  void TearDown() override {
    if (!job) return;
    const std::filesystem::path path = file();
    if (job->rank() == 0) remove(path);
  }

  static inline ProcessGroups groups;
  std::unique_ptr<Job> job = start();
};

TEST_F(Ranks, GradientsAreThoseOfAPlainLoopInEveryStrategy) {
  const auto plain = make_net(kPlain);
  for (int number = 0; number < 2 * job->ranks(); ++number) plain->forward(input(number)).square().sum().backward();
  const std::vector<std::pair<Strategy, WrapOptions>> strategies{{Strategy::Shard, {}},
                                                                 {Strategy::Shard, {.reshard_after_forward = false}},
                                                                 {Strategy::Shard, {.replicas = job->ranks()}},
                                                                 {Strategy::Replicate, {}}};
  for (const auto& [strategy, options] : strategies) {
    auto model = make_net(wrapper(strategy, options));
    job->set_gradient_reduce_sum(*model);
    for (const int round : {0, 1}) model(input(round * job->ranks() + job->rank())).square().sum().backward();
    expect_equal(*model, *plain, /*gradients=*/true);
    double squares = 0;
    for (const torch::Tensor& p : plain->parameters())
      squares += p.grad().to(torch::kDouble).square().sum().item<double>();
    EXPECT_FLOAT_EQ(job->clip_grad_norm_(*model, 0.5), std::sqrt(squares));
    EXPECT_FLOAT_EQ(job->clip_grad_norm_(*model, 9), 0.5 * std::sqrt(squares) / (std::sqrt(squares) + 1e-6));
  }
}

TEST_F(Ranks, ZeroGradClearsWhatWasKeptWhileSynchronisationWasOff) {
  const auto plain = make_net(kPlain);
  for (int number = 0; number < job->ranks(); ++number) plain->forward(input(number)).square().sum().backward();
  for (const Strategy strategy : {Strategy::Shard, Strategy::Replicate}) {
    auto model = make_net(wrapper(strategy));
    job->set_gradient_reduce_sum(*model);
    torch::optim::SGD optimizer(model->parameters(), 0.1);
    for (const bool set_to_none : {true, false}) {
      job->configure(*model, [](Behaviour& behaviour) { behaviour.sync_gradients = false; });
      model(input(0) * NAN).sum().backward();
      optimizer.zero_grad(set_to_none);
      job->configure(*model, [](Behaviour& behaviour) { behaviour.sync_gradients = true; });
      model(input(job->rank())).square().sum().backward();
      expect_equal(*model, *plain, /*gradients=*/true);
    }
  }
}

TEST_F(Ranks, ABackwardReachesOnlyItsInputs) {
  for (const Strategy strategy : {Strategy::Shard, Strategy::Replicate}) {
    auto layer = wrapper(strategy, {{.param_dtype = torch::kBFloat16}})(nn::Linear(2, 4));
    const std::vector<torch::Tensor> stored = layer->parameters();
    layer(torch::ones({3, 2})).sum().backward({}, {}, false, torch::TensorList(stored.back()));
    EXPECT_FALSE(stored.front().grad().defined());
    EXPECT_TRUE(job->whole(stored.back(), stored.back().grad()).equal(torch::full({4}, 3.0F)));
  }
}

TEST_F(Ranks, ATableInBf16SumsInFp32AndAnOverrideKeepsItsDtype) {
  const Precision precision{.param_dtype = torch::kBFloat16, .overrides = {{"bias", torch::kDouble}}};
  for (const Strategy strategy : {Strategy::Shard, Strategy::Replicate}) {
    auto table = wrapper(strategy, {precision})(nn::Embedding(3, 2));
    auto layer = wrapper(strategy, {precision})(nn::Linear(2, 2));
    const torch::Tensor rows = table(torch::zeros({1001}, torch::kLong));
    rows.sum().backward();
    const torch::Tensor stored = table->parameters().front();
    EXPECT_EQ(rows.scalar_type(), torch::kBFloat16);
    EXPECT_EQ(job->whole(stored, stored.grad())[0][0].item<float>(), 1001);
    EXPECT_EQ(layer->run([&] { return layer->module().bias * 1; }).scalar_type(), torch::kDouble);
  }
}

TEST_F(Ranks, ReplicasStartFromRankZeroAndKeepItsBuffers) {
  torch::manual_seed(0);
  const nn::Linear first(2, 2);
  torch::manual_seed(job->rank());
  expect_equal(*job->replicate(nn::Linear(2, 2)), *first, /*gradients=*/false);
  auto norm = job->replicate(nn::BatchNorm1d(nn::BatchNormOptions(1).momentum(0.5)));
  norm(torch::full({2, 1}, 4.0F * static_cast<float>(job->rank() + 1)));
  norm(torch::zeros({2, 1}));
  EXPECT_EQ(norm->module().running_mean.item<float>(), 1);
}

TEST_F(Ranks, OurAdamWFollowsTorchs) {
  auto ours = make_net(wrapper(Strategy::Shard));
  auto theirs = make_net(wrapper(Strategy::Shard));
  AdamW fast(ours->parameters(), torch::optim::AdamWOptions(0.01).amsgrad(true));
  torch::optim::AdamW stock(theirs->parameters(), torch::optim::AdamWOptions(0.01).amsgrad(true));
  for (const int number : {0, 1, 2}) {
    step(ours, fast, number);
    step(theirs, stock, number);
  }
  for (std::size_t index = 0; index < ours->parameters().size(); ++index) {
    EXPECT_TRUE(ours->parameters()[index].allclose(theirs->parameters()[index], 1e-5, 1e-6));
  }
}

TEST_F(Ranks, ACheckpointResumesInAnotherStrategy) {
  const auto sgd = torch::optim::SGDOptions(0x1p-6).momentum(0.5);
  auto model = make_net(wrapper(Strategy::Shard));
  torch::optim::SGD optimizer(model->parameters(), sgd);
  step(model, optimizer, 0);
  const auto path = file();
  job->save(path, *model, &optimizer, "after one step");

  auto resumed = make_net(wrapper(Strategy::Replicate), 2);
  torch::optim::SGD resumed_optimizer(resumed->parameters(), 1.0);
  EXPECT_EQ(job->load(path, *resumed, &resumed_optimizer).toStringRef(), "after one step");
  step(model, optimizer, 1);
  step(resumed, resumed_optimizer, 1);
  expect_equal(*model, *resumed, /*gradients=*/false);
}

TEST_F(Ranks, ACheckpointRestoresTheReductionTree) {
  const auto model = job->shard(nn::Linear(2, 3));
  job->set_reduction_tree(*model, {2, 3});
  const auto path = file();
  job->save(path, *model);
  for (const std::filesystem::path& saved :
       {path, std::filesystem::path(ISOSHARD_TEST_DATA) / "checkpoint-v1-tree.pt"}) {
    auto resumed = job->replicate(nn::Linear(2, 3));
    job->load(saved, *resumed);
    EXPECT_EQ(job->units(*resumed).front().reduction_tree().text(), "(2, 3)");
    EXPECT_EQ(job->micro_batches(*resumed, 2L * job->ranks(), 0, 0).micro_batch(1), 2 * job->rank() + 1);
  }
}

TEST_F(Ranks, ALoadWarnsOnlyIfItReplacesAnotherTree) {
  const auto warning_of_load_over = [&](const std::vector<std::int64_t>& fan_in) {
    auto model = job->shard(nn::Linear(2, 3));
    job->set_reduction_tree(*model, fan_in);
    testing::internal::CaptureStderr();
    job->load(std::filesystem::path(ISOSHARD_TEST_DATA) / "checkpoint-v1-tree.pt", *model);
    return testing::internal::GetCapturedStderr();
  };
  EXPECT_NE(warning_of_load_over({4}).find("replaces the model's (4,)"), std::string::npos);
  EXPECT_EQ(warning_of_load_over({2, 3}) + warning_of_load_over({}), "");
}

TEST_F(Ranks, WeightsFromTorchSaveLoadIntoShards) {
  const auto plain = make_net(kPlain, 1);
  const auto path = file();
  if (job->rank() == 0) torch::save(plain, path.string());
  auto model = make_net(wrapper(Strategy::Shard));
  EXPECT_TRUE(job->load(path, *model).isNone());
  expect_equal(*model, *plain, /*gradients=*/false);
}

// Loading it with `torch::jit::load` would throw "it ran".
void save_scripted(const std::filesystem::path& path, const std::string& state_type, const std::string& state) {
  torch::jit::Module module("Scripted");
  module.register_parameter("weight", torch::ones({1, 1}), /*is_buffer=*/false);
  module.define("def __getstate__(self) -> " + state_type + ":\n  return " + state + "\n");
  module.define("def __setstate__(self, state: " + state_type +
                ") -> None:\n  self.weight = torch.zeros([1, 1])\n  assert self.weight.dim() == 9, 'it ran'\n");
  module.save(path.string());
}

TEST_F(Ranks, ALoadRunsNoTorchScript) {
  auto layer = job->shard(nn::Linear(nn::LinearOptions(1, 1).bias(false)));
  const auto path = file();
  if (job->rank() == 0) save_scripted(path, "Dict[str, Tensor]", "{'weight': self.weight}");
  expect_error("holds a class with a __setstate__", [&] { job->load(path, *layer); });
  if (job->rank() == 0) save_scripted(path, "Tensor", "self.weight");
  expect_error("holds __torch__.Scripted, and loading that could run code", [&] { job->load(path, *layer); });
}

TEST_F(Ranks, ListsAndDictionariesInAStockArchiveAreNotTakenForCode) {
  auto layer = job->shard(nn::Linear(nn::LinearOptions(1, 1).bias(false)));
  const auto path = file();
  torch::jit::Module module("Scripted");
  module.register_parameter("weight", torch::full({1, 1}, 3.0F), /*is_buffer=*/false);
  module.register_attribute("names", c10::ListType::ofStrings(), c10::List<std::string>({"a"}));
  if (job->rank() == 0) module.save(path.string());
  job->load(path, *layer);
  EXPECT_EQ(job->whole(layer->parameters().front()).item<float>(), 3.0F);
}

TEST_F(Ranks, ASaveReplacesOnlyACheckpointAndFollowsALink) {
  auto model = job->shard(nn::Linear(2, 2));
  const std::filesystem::path path = file();
  const std::filesystem::path link = path.string() + ".link";
  const std::filesystem::path notes = path.string() + ".partial";
  if (job->rank() == 0) {
    create_symlink(path, link);
    std::ofstream(notes) << "mine";
  }
  expect_error("which is not there", [&] { job->save(link, *model); });
  expect_error("is not a checkpoint", [&] { job->save(notes, *model); });
  job->save(path, *model, nullptr, 1);
  job->save(link, *model, nullptr, 2);
  EXPECT_EQ(job->load(path, *model).toInt(), 2);
  if (job->rank() != 0) return;
  EXPECT_TRUE(is_symlink(link) && file_size(notes) == 4);
  remove(link);
  remove(notes);
}

TEST_F(Ranks, ANameInACheckpointCannotBecomeTorchScript) {
  const auto path = file();
  c10::impl::GenericDict saved(c10::StringType::get(), c10::AnyType::get());
  saved.insert("x\"] = int\n  def __setstate__", 1);
  const std::vector<char> bytes = torch::pickle_save(saved);
  if (job->rank() == 0) std::ofstream(path, std::ios::binary).write(bytes.data(), std::ssize(bytes));
  nn::Module empty;
  expect_error("a name with a quote", [&] { job->load(path, empty); });
}

TEST_F(Ranks, ACheckpointThatDoesNotFitIsRefusedOnEveryRankAndChangesNothing) {
  auto model = make_net(wrapper(Strategy::Shard));
  torch::optim::SGD sgd(model->parameters(), 0.1);
  const auto path = file();
  expect_error("there is no checkpoint", [&] { job->load(path, *model); });
  job->save(path, *model, &sgd);

  auto other = make_net(wrapper(Strategy::Shard), 1);
  torch::optim::Adam adam(other->parameters());
  expect_error("as they were when it was saved", [&] { job->load(path, *other, &adam); });
  expect_error("'model.bias' is of shape [2] here and absent", [&] { job->load(path, *job->shard(nn::Linear(2, 2))); });
  if (job->rank() == 0) {
    std::fstream stream(path, std::ios::in | std::ios::out | std::ios::binary);
    const std::string bytes(std::istreambuf_iterator<char>(stream), {});
    stream.seekp(static_cast<std::streamoff>(bytes.find(std::string("\0\0\xc0\x3f", 4)))).put(1);  // The gain.
  }
  expect_error("do not match their checksum", [&] { job->load(path, *other); });
  expect_equal(*other, *make_net(kPlain, 1), /*gradients=*/false);
}

TEST_F(Ranks, ASaveWithoutRoomKeepsTheOldCheckpoint) {
  auto model = make_net(wrapper(Strategy::Shard));
  const auto path = file();
  job->save(path, *model, nullptr, 1);
  rlimit before{};
  ::getrlimit(RLIMIT_FSIZE, &before);
  const rlimit small{1000, before.rlim_max};
  std::signal(SIGXFSZ, SIG_IGN);
  ::setrlimit(RLIMIT_FSIZE, &small);
  std::string failure;
  try {
    job->save(path, *model, nullptr, 2);
  } catch (const Error& error) {
    failure = error.what();
  }
  ::setrlimit(RLIMIT_FSIZE, &before);
  EXPECT_NE(failure.find("The old checkpoint is intact"), std::string::npos) << failure;
  EXPECT_EQ(job->load(path, *model).toInt(), 1);
}

TEST_F(Ranks, ACheckpointOfFormatVersion1StillLoads) {
  auto layer = job->shard(nn::Linear(2, 3));
  AdamW optimizer(layer->parameters());
  EXPECT_EQ(job->load(ISOSHARD_TEST_DATA "/checkpoint-v1.pt", *layer, &optimizer).toInt(), 7);
  const torch::Tensor bias = layer->parameters().back();
  const auto& state = dynamic_cast<torch::optim::AdamWParamState&>(*optimizer.state().at(bias.unsafeGetTensorImpl()));
  // One step from zero, at a rate of 0.5, on gradients of 1.
  EXPECT_TRUE(job->whole(bias).allclose(torch::full({3}, -0.5F)));
  EXPECT_TRUE(job->whole(bias, state.exp_avg()).allclose(torch::full({3}, 0.1F)));
  EXPECT_EQ(state.step(), 1);
}

TEST_F(Ranks, MisuseSaysWhatToDo) {
  nn::Linear layer(2, 2);
  auto wrapped = job->shard(layer);
  expect_error("through its wrapper", [&] { layer(torch::ones({2})); });
  expect_error("already wrapped", [&] { job->shard(layer); });

  const auto tied = std::make_shared<NetImpl>();
  tied->register_parameter("again", layer->weight);
  expect_error("is tied to 'weight'", [&] { job->shard(tied); });
  expect_error("matches no parameter", [&] {
    job->shard(nn::Linear(2, 2), {{.overrides = {{"wieght", {}}}}}).ptr()->run([] { return 0; });
  });

  if (job->ranks() > 1) {
    expect_error("has shape [2, 2] on rank 0", [&] { job->shard(nn::Linear(2 + job->rank(), 2)); });
    auto other = job->shard(nn::Linear(2, 2));
    expect_error("out of step", [&] { (job->rank() == 0 ? wrapped : other)(torch::ones({2})); });
  }
  job.reset();
  expect_error("Declare the Job before the model", [&] { wrapped(torch::ones({2})); });
}

}  // namespace
}  // namespace isoshard
