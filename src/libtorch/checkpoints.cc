// `Job::save` and `Job::load`. docs/cpp.md has the format.
#include <sstream>

#include "isoshard/error.h"
#include "isoshard/job.h"
#include "libtorch/archive.h"
#include "libtorch/registry.h"

namespace isoshard {
namespace {

using torch::nn::Module;
using torch::optim::Optimizer;
using Parameters = std::vector<ModelParameter>;

constexpr std::int64_t kCheckpointVersion = 1;
constexpr const char* kVersion = "isoshard_version";
constexpr const char* kChecksum = "isoshard_checksum";
constexpr const char* kOptimizer = "optimizer";
// By parameter: a version, then the fan-in.
constexpr const char* kTrees = "isoshard_reduction_tree";
constexpr std::int64_t kTreeVersion = 1;

// Under the unwrapped model's names, but holding this rank's shards.
Archive archive_of(const Module& model, const Registry& registry) {
  Archive archive;
  auto& values = archive.folders[kModel].values;
  const auto add = [&](const std::string& prefix, const Module& module) {
    for (const auto& item : module.named_parameters(/*recurse=*/false)) {
      values[prefix + item.key()] = registry.describe(item.value()).values;
    }
    for (const auto& item : module.named_buffers(/*recurse=*/false)) values[prefix + item.key()] = item.value();
    return true;
  };
  add("", model);
  walk(model, [&](const std::string& prefix, const std::shared_ptr<Module>& module) { return add(prefix, *module); });
  return archive;
}

// An optimizer files its state under addresses. Here each becomes its parameter's place in the model, from 1.
Archive archive_of(const Optimizer& optimizer, const Parameters& parameters) {
  std::map<std::string, std::string> places;
  for (std::size_t index = 0; index < parameters.size(); ++index) {
    const auto address = reinterpret_cast<std::size_t>(parameters[index].values.unsafeGetTensorImpl());
    places[std::to_string(address)] = std::to_string(index + 1);
  }
  const auto place_of = [&](const std::string& address) {
    if (!places.contains(address)) {
      throw Error(
          "the optimizer has a parameter that is not a shard of the model. Make it after wrapping, and not "
          "between a forward and its backward.");
    }
    return places.at(address);
  };
  torch::serialize::OutputArchive output;
  optimizer.save(output);
  std::ostringstream bytes;
  output.save_to(bytes);
  Archive archive = Archive::from_bytes(bytes.str());
  archive.folders["param_groups"].for_each([&](const std::string& name, c10::IValue& value) {
    if (value.isString() && name.find(".params/") != std::string::npos) value = place_of(value.toStringRef());
  });
  for (auto& [address, state] : std::exchange(archive.folders["state"].folders, {})) {
    archive.folders["state"].folders[place_of(address)] = std::move(state);
  }
  return archive;
}

// By their names in the archive, the parameters that tensors are cut like.
class Cuts {
 public:
  explicit Cuts(const Parameters& parameters) {
    for (std::size_t index = 0; index < parameters.size(); ++index) {
      for (const std::string& name : parameters[index].names)
        by_name_[c10::str(kModel, ".", name)] = &parameters[index];
      by_name_[c10::str(kOptimizer, ".state.", index + 1)] = &parameters[index];
    }
  }

  // Null for a tensor that every rank has whole.
  const ModelParameter* of(const std::string& name, std::int64_t dimensions) const {
    const auto entry = by_name_.find(name.starts_with(kOptimizer) ? name.substr(0, name.rfind('.')) : name);
    return entry != by_name_.end() && std::ssize(entry->second->shape) == dimensions ? entry->second : nullptr;
  }

 private:
  std::map<std::string, const ModelParameter*> by_name_;
};

bool is_tensor(const c10::IValue& value) { return value.isTensor() && value.toTensor().defined(); }

Archive read_verified(const std::filesystem::path& path) {
  Archive archive = Archive::from_file(path);
  if (!archive.values.contains(kVersion)) return archive;
  if (const c10::IValue version = archive.values.extract(kVersion).mapped(); version != kCheckpointVersion) {
    throw Error("", path, " has format version ", version, ". Upgrade isoshard.");
  }
  const auto checksum = archive.values.extract(kChecksum);
  if (!checksum || checksum.mapped() != archive.checksum()) {
    throw Error("", path, " is damaged: its tensors do not match their checksum. Load another checkpoint.");
  }
  return archive;
}

// What must be the same in a model or optimizer and in its checkpoint.
std::map<std::string, std::string> outline_of(Archive& archive, const Cuts* cuts) {
  std::map<std::string, std::string> outline;
  archive.for_each([&](const std::string& name, const c10::IValue& value) {
    if (name == kExtra || name.starts_with(c10::str(kOptimizer, ".state."))) return;
    if (is_tensor(value)) {
      const ModelParameter* cut = cuts == nullptr ? nullptr : cuts->of(name, value.toTensor().dim());
      outline[name] = c10::str("of shape ", cut == nullptr ? value.toTensor().sizes() : at::IntArrayRef(cut->shape));
    } else if (name.starts_with(kOptimizer)) {
      outline[name] = value.isString() ? value.toStringRef() : "present";
    }
  });
  return outline;
}

void require_same_outline(Archive& live, Archive& saved, const Cuts& cuts, const std::filesystem::path& path) {
  auto ours = outline_of(live, &cuts);
  auto theirs = outline_of(saved, nullptr);
  for (const auto& entry : ours) theirs.try_emplace(entry.first, "absent");
  for (const auto& [name, there] : theirs) {
    const std::string& here = ours.try_emplace(name, "absent").first->second;
    if (here == there) continue;
    throw Error("'", name, "' is ", here, " here and ", there, " in ", path,
                ". Build the model and the optimizer as they were when it was saved.");
  }
}

// The archive with each tensor replaced by its dtype and shape.
std::string skeleton_of(Archive archive) {
  archive.for_each([](const std::string& name, c10::IValue& value) {
    if (!is_tensor(value) || name == kExtra) return;
    value = c10::ivalue::Tuple::create({"tensor", value.toTensor().scalar_type(), value.toTensor().sizes()});
  });
  return archive.to_bytes();
}

at::Tensor blank_for(const c10::IValue& value) {
  if (!value.isTuple() || value.toTupleRef().elements().size() != 3) return {};
  const auto& parts = value.toTupleRef().elements();
  return parts[0].isString() ? at::empty(parts[2].toIntVector(), parts[1].toScalarType()) : at::Tensor();
}

void add_trees(Archive& archive, const Parameters& parameters, const Registry& registry) {
  for (const ModelParameter& parameter : parameters) {
    const std::shared_ptr<ModuleUnit> unit = registry.find(parameter.values).first;
    if (!unit || unit->unit.reduction_tree().is_left_fold()) continue;
    std::vector<std::int64_t> entry = unit->unit.reduction_tree().fan_in();
    entry.insert(entry.begin(), kTreeVersion);
    archive.folders[kTrees].values[parameter.names.front()] = entry;
  }
}

// By fan-in. Units for which the checkpoint has no tree are left out, and keep their own.
std::map<std::vector<std::int64_t>, std::vector<Unit>> take_trees(Archive& archive, const Parameters& parameters,
                                                                  const Registry& registry) {
  const Archive trees = std::exchange(archive.folders[kTrees], {});
  std::map<const ModuleUnit*, std::vector<std::int64_t>> by_unit;
  std::map<std::vector<std::int64_t>, std::vector<Unit>> units;
  for (const ModelParameter& parameter : parameters) {
    const std::shared_ptr<ModuleUnit> unit = registry.find(parameter.values).first;
    if (!unit || !trees.values.contains(parameter.names.front())) continue;
    std::vector<std::int64_t> fan_in;
    for (const c10::IValue& number : trees.values.at(parameter.names.front()).toListRef())
      fan_in.push_back(number.toInt());
    if (fan_in.at(0) != kTreeVersion)
      throw Error("the checkpoint's reduction tree has version ", fan_in[0], ". Upgrade isoshard.");
    fan_in.erase(fan_in.begin());
    if (by_unit.emplace(unit.get(), fan_in).second) units[fan_in].push_back(unit->unit);
    if (by_unit.at(unit.get()) == fan_in) continue;
    throw Error("the parameters of unit '", unit->unit.name(), "' have different reduction trees in the checkpoint. ",
                "Wrap them as separate units.");
  }
  return units;
}

void warn_if_replaced(const std::vector<Unit>& units, const ReductionTree& saved, const std::filesystem::path& path) {
  for (const Unit& unit : units) {
    if (unit.reduction_tree().is_left_fold() || unit.reduction_tree() == saved) continue;
    TORCH_WARN("isoshard: the reduction tree ", saved.text(), " of ", path.string(), " replaces the model's ",
               unit.reduction_tree().text(), ". To change a run's tree, call set_reduction_tree after the load.");
    return;
  }
}

}  // namespace

void Job::save(const std::filesystem::path& path, const Module& model, const Optimizer* optimizer,
               const c10::IValue& extra) const {
  const Parameters parameters = registry_->parameters_of(model);
  Archive archive = archive_of(model, *registry_);
  engine().together("the save", [&] {
    if (optimizer != nullptr) archive.folders[kOptimizer] = archive_of(*optimizer, parameters);
  });
  const Cuts cuts(parameters);
  archive.for_each([&](const std::string& name, c10::IValue& value) {
    if (!is_tensor(value)) return;
    const at::Tensor tensor = value.toTensor();
    const ModelParameter* cut = cuts.of(name, tensor.dim());
    const at::Tensor whole = cut == nullptr ? tensor.detach() : registry_->whole(*cut, tensor.to(registry_->device));
    value = rank() == 0 ? whole.cpu() : at::Tensor();
  });
  engine().together("the save", [&] {
    if (rank() != 0) return;
    if (!extra.isNone()) archive.values[kExtra] = extra.isTensor() ? extra.toTensor().cpu() : extra;
    add_trees(archive, parameters, *registry_);
    const std::int64_t checksum = archive.checksum();
    archive.values[kChecksum] = checksum;
    archive.values[kVersion] = kCheckpointVersion;
    archive.to_file(path);
  });
}

c10::IValue Job::load(const std::filesystem::path& path, Module& model, Optimizer* optimizer) const {
  const at::NoGradGuard no_grad;
  const Parameters parameters = registry_->parameters_of(model);
  const Cuts cuts(parameters);
  Archive live = archive_of(model, *registry_);
  std::map<std::string, at::Tensor> saved_tensors;
  std::string skeleton;
  engine().together("the load", [&] {
    if (optimizer != nullptr) live.folders[kOptimizer] = archive_of(*optimizer, parameters);
    if (rank() != 0) return;
    Archive saved = read_verified(path);
    if (optimizer == nullptr) saved.folders.erase(kOptimizer);
    require_same_outline(live, saved, cuts, path);
    saved.for_each([&](const std::string& name, const c10::IValue& value) {
      if (is_tensor(value)) saved_tensors[name] = value.toTensor();
    });
    skeleton = skeleton_of(saved);
  });

  Archive loaded = Archive::from_bytes(engine().share("the load", skeleton).front());
  const auto trees = take_trees(loaded, parameters, *registry_);
  // A copy that stayed gathered, and gradients that wait for synchronisation, belong to the old weights.
  for (const auto& entry : registry_->units_under(model)) {
    entry.second.release();
    entry.second.discard_kept_gradients();
  }
  // One tree is also that of the units that have no parameters of their own.
  for (const auto& [fan_in, members] : trees) {
    const ReductionTree saved(fan_in);
    warn_if_replaced(members, saved, path);
    Unit::set_reduction_tree(trees.size() == 1 ? units(model) : members, saved);
  }
  std::map<std::string, at::Tensor> targets;
  live.folders.erase(kOptimizer);
  live.for_each([&](const std::string& name, const c10::IValue& value) { targets[name] = value.toTensor(); });
  loaded.for_each([&](const std::string& name, c10::IValue& value) {
    at::Tensor tensor = name == kExtra ? at::Tensor() : blank_for(value);
    if (!tensor.defined()) return;
    tensor = (rank() == 0 ? saved_tensors.extract(name).mapped() : tensor).detach().to(registry_->device);
    engine().broadcast("the load", {tensor});
    if (const ModelParameter* cut = cuts.of(name, tensor.dim())) tensor = registry_->own_part(*cut, tensor);
    value = name.starts_with(kOptimizer) ? tensor : targets.at(name).copy_(tensor);
  });
  if (optimizer != nullptr) {
    const std::string bytes = loaded.folders.at(kOptimizer).to_bytes();
    torch::serialize::InputArchive input;
    input.load_from(bytes.data(), bytes.size());
    optimizer->state().clear();
    optimizer->load(input);
  }
  return loaded.values[kExtra];
}

}  // namespace isoshard
