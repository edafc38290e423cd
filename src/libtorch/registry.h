// What a job knows of the modules that it has wrapped.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "isoshard/job.h"
#include "libtorch/module_store.h"

namespace isoshard {

// A wrapper's name for its module. Python's tools know it too, and leave it out of names.
inline constexpr const char* kWrappedName = "_fsdp_wrapped_module";

// Its wrapper keeps it alive.
class ModuleUnit {
 public:
  std::weak_ptr<Registry> registry;
  std::shared_ptr<ModuleStore> store;
  Unit unit;
  Strategy strategy;
  WrapOptions options;
  std::vector<std::shared_ptr<torch::nn::Module>> own_modules;

  bool has_run = false;

  void copy_buffers_from_first_rank(const Engine& engine) const;
};

// A parameter of a model, wrapped or not.
struct ModelParameter {
  std::vector<std::string> names;
  at::Tensor values;
  std::vector<std::int64_t> shape;  // Of the whole.
  std::string layer;
  int shards = 1;
  std::optional<at::ScalarType> compute_dtype;
};

// Calls `visit` on each module under `root`, with the prefix of its plain names. It enters those for which that is
// true.
using ModuleVisitor = std::function<bool(const std::string& prefix, const std::shared_ptr<torch::nn::Module>&)>;
void walk(const torch::nn::Module& root, const ModuleVisitor& visit, const std::string& prefix = "");
const torch::nn::Module& unwrapped(const torch::nn::Module& module);
// "torch::nn::LinearImpl" is "Linear", as in Python.
std::string layer_of(const torch::nn::Module& module);

class Registry {
 public:
  Registry(const ProcessGroups& groups, const Settings& settings) : engine(groups, settings), device(groups.device) {}

  const Engine engine;
  const c10::Device device;

  void add(const torch::nn::Module& module, const std::shared_ptr<ModuleUnit>& unit);
  std::shared_ptr<ModuleUnit> unit_of(const torch::nn::Module& module) const;
  // With their names.
  std::vector<std::pair<std::string, Unit>> units_under(const torch::nn::Module& root) const;

  // Blocks and their root may share options, so a pattern needs to match in only one unit that has it.
  void require_overrides_to_match(const ModuleUnit& unit) const;

  // For a unit's shard or its gathered copy, and null for any other tensor.
  std::pair<std::shared_ptr<ModuleUnit>, const StoredParameter*> find(const at::Tensor& tensor) const;
  ModelParameter describe(const at::Tensor& parameter) const;
  std::vector<ModelParameter> parameters_of(const torch::nn::Module& model) const;

  // Collective. `part` is cut like the parameter.
  at::Tensor whole(const ModelParameter& parameter, const at::Tensor& part) const;
  at::Tensor own_part(const ModelParameter& parameter, const at::Tensor& whole) const;

 private:
  std::unordered_map<const torch::nn::Module*, std::weak_ptr<ModuleUnit>> by_module_;
  std::unordered_map<const c10::TensorImpl*, std::pair<std::weak_ptr<ModuleUnit>, std::size_t>> by_tensor_;
};

}  // namespace isoshard
