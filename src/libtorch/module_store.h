// A unit's parameters as they lie in `torch::nn` modules.
//
// A module computes with tensor members that nothing outside can rebind, so each member becomes the gathered copy.
// The shard takes its place in the module's table of parameters, which is what optimizers and `to` see.
#pragma once

#include <torch/nn/module.h>

#include <memory>
#include <string>
#include <vector>

#include "isoshard/job.h"

namespace isoshard {

class ModuleStore final : public ParameterStore {
 public:
  struct Slot {
    std::shared_ptr<torch::nn::Module> module;
    std::string key;
  };

  struct Entry {
    std::vector<Slot> slots;  // A tie puts one parameter in several.
    at::Tensor member;
  };

  // Changes no module until `take`.
  explicit ModuleStore(const std::vector<std::pair<std::string, std::shared_ptr<torch::nn::Module>>>& modules);
  void take(const Engine& engine, c10::Device device, Strategy strategy, const WrapOptions& options);

  const std::vector<Entry>& entries() const { return entries_; }
  const std::vector<StoredParameter>& stored() const { return stored_; }

  const std::vector<StoredParameter>& parameters() override;
  std::vector<bool> trainable() override;
  std::vector<at::Tensor> adopt(const std::vector<at::Tensor>& gathered) override;
  void show_gathered() override { show(/*members=*/true); }
  void show_stored() override { show(/*members=*/false); }
  bool exposes_released_copies() const override { return true; }
  std::vector<at::Tensor> gradients() override;
  void set_gradients(const std::vector<at::Tensor>& gradients) override;
  void clear_gradient(std::size_t parameter) override { stored_[parameter].values.mutable_grad().reset(); }
  bool needs_placeholder_gradients() const override { return true; }

 private:
  void show(bool members);

  std::vector<Entry> entries_;
  std::vector<StoredParameter> stored_;
};

}  // namespace isoshard
