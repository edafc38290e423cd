#include "libtorch/registry.h"

#include "isoshard/rows.h"

namespace isoshard {

using torch::nn::Module;

std::string layer_of(const Module& module) {
  std::string name = module.name().substr(module.name().rfind(':') + 1);
  return name.ends_with("Impl") ? name.substr(0, name.size() - 4) : name;
}

void walk(const Module& root, const ModuleVisitor& visit, const std::string& prefix) {
  for (const auto& child : root.named_children()) {
    const std::string path = child.key() == kWrappedName ? prefix : prefix + child.key() + '.';
    if (visit(path, child.value())) walk(*child.value(), visit, path);
  }
}

const Module& unwrapped(const Module& module) {
  return dynamic_cast<const Wrapper*>(&module) == nullptr ? module : *module.children().front();
}

void ModuleUnit::copy_buffers_from_first_rank(const Engine& engine) const {
  std::vector<at::Tensor> buffers;
  for (const auto& module : own_modules) {
    for (const at::Tensor& buffer : module->buffers(/*recurse=*/false)) buffers.push_back(buffer);
  }
  if (!buffers.empty()) engine.broadcast("the copying of rank 0's buffers", buffers);
}

void Registry::add(const Module& module, const std::shared_ptr<ModuleUnit>& unit) {
  by_module_[&module] = unit;
  for (std::size_t index = 0; index < unit->store->entries().size(); ++index) {
    by_tensor_[unit->store->entries()[index].member.unsafeGetTensorImpl()] = {unit, index};
    by_tensor_[unit->store->stored()[index].values.unsafeGetTensorImpl()] = {unit, index};
  }
}

std::shared_ptr<ModuleUnit> Registry::unit_of(const Module& module) const {
  const auto entry = by_module_.find(&module);
  return entry == by_module_.end() ? nullptr : entry->second.lock();
}

std::vector<std::pair<std::string, Unit>> Registry::units_under(const Module& root) const {
  std::vector<std::pair<std::string, Unit>> units;
  if (const auto own = unit_of(unwrapped(root))) units.emplace_back(layer_of(unwrapped(root)), own->unit);
  walk(unwrapped(root), [&](const std::string& prefix, const std::shared_ptr<Module>& module) {
    if (const auto unit = unit_of(*module)) units.emplace_back(prefix.substr(0, prefix.size() - 1), unit->unit);
    return true;
  });
  return units;
}

void Registry::require_overrides_to_match(const ModuleUnit& unit) const {
  for (const Override& wanted : unit.options.precision.overrides) {
    std::vector<std::string> names;
    for (const auto& entry : by_module_) {
      const std::shared_ptr<ModuleUnit> other = entry.second.lock();
      if (!other) continue;
      const std::vector<Override>& its = other->options.precision.overrides;
      if (std::ranges::none_of(its, [&](const Override& o) { return o.pattern == wanted.pattern; })) continue;
      for (const StoredParameter& stored : other->store->stored()) {
        names.insert(names.end(), stored.names.begin(), stored.names.end());
      }
    }
    require_match(wanted.pattern, names);
  }
}

std::pair<std::shared_ptr<ModuleUnit>, const StoredParameter*> Registry::find(const at::Tensor& tensor) const {
  const auto entry = by_tensor_.find(tensor.unsafeGetTensorImpl());
  std::shared_ptr<ModuleUnit> unit = entry == by_tensor_.end() ? nullptr : entry->second.first.lock();
  return {unit, unit ? &unit->store->stored()[entry->second.second] : nullptr};
}

ModelParameter Registry::describe(const at::Tensor& parameter) const {
  const auto [unit, stored] = find(parameter);
  if (!unit) return {.values = parameter, .shape = parameter.sizes().vec()};
  const bool is_cut = unit->strategy == Strategy::Shard && !stored->shape.empty();
  const at::ScalarType dtype = unit->options.precision.compute_dtype(stored->names, stored->values.scalar_type());
  return {.values = stored->values,
          .shape = stored->shape,
          .shards = is_cut ? engine.ranks() / unit->options.replicas : 1,
          .compute_dtype = dtype == stored->values.scalar_type() ? std::nullopt : std::optional(dtype)};
}

std::vector<ModelParameter> Registry::parameters_of(const Module& model) const {
  std::vector<ModelParameter> parameters;
  std::unordered_map<const c10::TensorImpl*, std::size_t> places;
  const auto add = [&](const std::string& prefix, const Module& module) {
    for (const auto& item : module.named_parameters(/*recurse=*/false)) {
      ModelParameter parameter = describe(item.value());
      parameter.layer = layer_of(module);
      const auto [place, is_new] = places.try_emplace(parameter.values.unsafeGetTensorImpl(), parameters.size());
      if (is_new) parameters.push_back(std::move(parameter));
      parameters[place->second].names.push_back(prefix + item.key());
    }
    return true;
  };
  add("", model);
  walk(model, [&](const std::string& prefix, const std::shared_ptr<Module>& module) { return add(prefix, *module); });
  return parameters;
}

at::Tensor Registry::whole(const ModelParameter& parameter, const at::Tensor& part) const {
  return parameter.shards == 1 ? part.detach() : engine.gather(part, parameter.shape, parameter.shards);
}

at::Tensor Registry::own_part(const ModelParameter& parameter, const at::Tensor& whole) const {
  if (parameter.shards == 1) return whole;
  const Rows rows = owned_rows(whole.size(0), engine.rank() % parameter.shards, parameter.shards);
  return whole.narrow(0, rows.first, rows.count).clone();
}

}  // namespace isoshard
