// Sharded training of `torch::nn` modules. Make one `Job` in each process, and keep it for as long as its modules.
//
// Threading is as in engine.h. Every method but `rank`, `ranks`, `engine` and `units` is collective.
#pragma once

#include <ATen/core/ivalue.h>
#include <torch/optim/optimizer.h>

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "isoshard/launch.h"
#include "isoshard/step.h"
#include "isoshard/step_loss.h"
#include "isoshard/wrapped.h"

namespace isoshard {

struct WrapOptions {
  Precision precision;
  // Off, a sharded unit stays gathered from its forward to its backward (ZeRO-2).
  bool reshard_after_forward = true;
  // More than one gives HSDP.
  int replicas = 1;
  // To `precision.param_dtype`, if they are floating-point.
  bool cast_forward_inputs = true;
  std::optional<at::ScalarType> output_dtype;
};

class Registry;

class Job {
 public:
  // The ranks of torchrun, mpirun or srun, on the CPU. With no launcher it is one rank.
  explicit Job(const Settings& settings = Settings::from_environment());
  // The same ranks over Gloo, computing on `device`, such as the one from `take_device()`.
  explicit Job(c10::Device device, const Settings& settings = Settings::from_environment());
  // A group that the caller has made, such as NCCL's.
  Job(const c10::intrusive_ptr<c10d::ProcessGroup>& group, c10::Device device,
      const Settings& settings = Settings::from_environment());
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;

  int rank() const { return engine().rank(); }
  int ranks() const { return engine().ranks(); }
  const Engine& engine() const;

  // Makes a unit of the parameters that no earlier call has taken, so wrap blocks first and the root last.
  // `parameters()` then gives this rank's shards: make the optimizer afterwards.
  template <typename Module>
  auto shard(const Module& module, const WrapOptions& options = {}) {
    return wrap(module, Strategy::Shard, options);
  }

  // Every rank keeps the whole parameters, starting from rank 0's values.
  template <typename Module>
  auto replicate(const Module& module, const WrapOptions& options = {}) {
    return wrap(module, Strategy::Replicate, options);
  }

  // The units at and under `model`, the outermost first.
  std::vector<Unit> units(const torch::nn::Module& model) const;
  void configure(const torch::nn::Module& model, const std::function<void(Behaviour&)>& change) const;
  // The default is the mean over ranks.
  void set_gradient_reduce_sum(const torch::nn::Module& model) const;

  // The order of the sum over micro-batches: rule 6 of docs/numerics.md. It is saved in checkpoints.
  void set_reduction_tree(const torch::nn::Module& model, std::vector<std::int64_t> fan_in) const;
  // Step `number` of a run with that seed. Its `run` gives the same gradients and draws on any number of ranks: it
  // switches the model to sums by rule 7, and deals whole branches to a rank or a host where they fit.
  // Unless the model has a tree, it gets `ReductionTree::by_default`.
  Step micro_batches(const torch::nn::Module& model, std::int64_t count, std::uint64_t seed, std::int64_t number) const;

  StepLoss step_loss(const torch::nn::Module& model, std::vector<at::Tensor> weights) const;
  // Returns the norm before clipping.
  // NOLINTNEXTLINE(readability-identifier-naming): it is torch's name.
  double clip_grad_norm_(const torch::nn::Module& model, double max_norm, double norm_type = 2) const;
  // The same, but the norm is an fp64 scalar, and the CPU does not wait for an accelerator.
  at::Tensor queue_clipping(const torch::nn::Module& model, double max_norm, double norm_type = 2) const;

  // All of a parameter, or of a tensor that is cut like it, such as its gradient.
  at::Tensor whole(const at::Tensor& parameter, const at::Tensor& cut_alike = {}) const;
  void dump_gradients(const std::filesystem::path& path, const torch::nn::Module& model) const;

  // One archive, which `torch::pickle_load` and Python's `torch.load` read. Rank 0 holds all of
  // it in memory, and writes it. Whatever stops the save, the path has the old checkpoint or the new one.
  void save(const std::filesystem::path& path, const torch::nn::Module& model,
            const torch::optim::Optimizer* optimizer = nullptr, const c10::IValue& extra = {}) const;
  // From any number of ranks, or from `torch::save`. It checks everything before it changes anything, and returns
  // `extra`. It runs no code from the file.
  c10::IValue load(const std::filesystem::path& path, torch::nn::Module& model,
                   torch::optim::Optimizer* optimizer = nullptr) const;

 private:
  friend class Ledger;

  template <typename Impl>
  Wrapped<Impl> wrap(const std::shared_ptr<Impl>& module, Strategy strategy, const WrapOptions& options) {
    return std::make_shared<WrappedImpl<Impl>>(module, make_unit(module, strategy, options));
  }

  template <typename Impl>
  Wrapped<Impl> wrap(const torch::nn::ModuleHolder<Impl>& module, Strategy strategy, const WrapOptions& options) {
    return wrap(module.ptr(), strategy, options);
  }

  std::shared_ptr<ModuleUnit> make_unit(const std::shared_ptr<torch::nn::Module>& module, Strategy strategy,
                                        const WrapOptions& options);

  std::shared_ptr<Registry> registry_;
};

}  // namespace isoshard
