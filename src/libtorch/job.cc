#include "isoshard/job.h"

#include <ATen/core/functional.h>

#include <algorithm>
#include <set>

#include "isoshard/clipping.h"
#include "isoshard/error.h"
#include "isoshard/gradient_dump.h"
#include "isoshard/wrapped.h"
#include "libtorch/registry.h"

namespace isoshard {
namespace {

at::Tensor cast_floats(const at::Tensor& tensor, std::optional<at::ScalarType> dtype) {
  return dtype && tensor.is_floating_point() ? tensor.to(*dtype) : tensor;
}

}  // namespace

using torch::nn::Module;

Job::Job(const Settings& settings) : Job(c10::kCPU, settings) {}

Job::Job(c10::Device device, const Settings& settings)
    : registry_(std::make_shared<Registry>(groups_from_environment(device, settings), settings)) {}

Job::Job(const c10::intrusive_ptr<c10d::ProcessGroup>& group, c10::Device device, const Settings& settings)
    : registry_(std::make_shared<Registry>(groups_from(group, device), settings)) {}

const Engine& Job::engine() const { return registry_->engine; }

std::shared_ptr<ModuleUnit> Job::make_unit(const std::shared_ptr<Module>& module, Strategy strategy,
                                           const WrapOptions& options) {
  if (registry_->unit_of(unwrapped(*module)))
    throw Error("this ", module->name(), " is already wrapped. Wrap it once.");
  std::vector<std::pair<std::string, std::shared_ptr<Module>>> own{{"", module}};
  walk(*module, [&](const std::string& prefix, const std::shared_ptr<Module>& child) {
    if (registry_->unit_of(*child)) return false;
    own.emplace_back(prefix, child);
    return true;
  });
  const auto store = std::make_shared<ModuleStore>(own);
  for (std::size_t index = 0; index < store->entries().size(); ++index) {
    if (const auto [other, stored] = registry_->find(store->entries()[index].member); other) {
      throw Error("'", store->stored()[index].names[0], "' of ", module->name(), " is tied to '", stored->names[0],
                  "' of unit '", other->unit.name(), "'. Leave both to the module that contains them.");
    }
  }

  const Unit core(module->name(),
                  {{engine(), store, strategy, options.precision, {options.replicas, registry_->device}}});
  core.set_behaviour({.reshard_after_forward = options.reshard_after_forward});
  store->take(engine(), registry_->device, strategy, options);
  auto unit = std::make_shared<ModuleUnit>(ModuleUnit{registry_, store, core, strategy, options});
  for (const auto& entry : own) {
    unit->own_modules.push_back(entry.second);
    for (const at::Tensor& buffer : entry.second->buffers(/*recurse=*/false)) {
      if (buffer.device() != registry_->device) buffer.set_data(buffer.to(registry_->device));
    }
  }
  registry_->add(*module, unit);
  Unit::link(registry_->units_under(*module));
  if (strategy == Strategy::Replicate) {
    const auto values = c10::fmap(store->stored(), [](const StoredParameter& stored) { return stored.values; });
    engine().broadcast("the copying of rank 0's parameters", values);
    unit->copy_buffers_from_first_rank(engine());
  }
  return unit;
}

std::vector<Unit> Job::units(const Module& model) const {
  std::vector<Unit> units = c10::fmap(registry_->units_under(model), [](const auto& entry) { return entry.second; });
  if (units.empty()) throw Error("this ", model.name(), " has no unit of this job. Shard or replicate it first.");
  return units;
}

void Job::configure(const Module& model, const std::function<void(Behaviour&)>& change) const {
  for (const Unit& unit : units(model)) {
    Behaviour behaviour = unit.behaviour();
    change(behaviour);
    unit.set_behaviour(behaviour);
  }
}

void Job::set_gradient_reduce_sum(const Module& model) const {
  configure(model, [](Behaviour& behaviour) { behaviour.divide_factor = 1; });
}

void Job::set_reduction_tree(const Module& model, std::vector<std::int64_t> fan_in) const {
  Unit::set_reduction_tree(units(model), ReductionTree(std::move(fan_in)));
}

Step Job::micro_batches(const Module& model, std::int64_t count, std::uint64_t seed, std::int64_t number) const {
  const std::vector<Unit> all = units(model);
  const ReductionTree tree =
      all.front().has_declared_tree() ? all.front().reduction_tree() : ReductionTree::by_default();
  if (!std::ranges::all_of(all, &Unit::is_reproducible)) Step::make_reproducible(all, tree);
  configure(model, [](Behaviour& behaviour) { behaviour.divide_factor = behaviour.divide_factor.value_or(1); });
  return {engine(), all, {seed, number, count, tree, Unit::most_shards(all)}};
}

StepLoss Job::step_loss(const Module& model, std::vector<at::Tensor> weights) const {
  return {engine(), units(model), std::move(weights)};
}

double Job::clip_grad_norm_(const Module& model, double max_norm, double norm_type) const {
  return queue_clipping(model, max_norm, norm_type).item<double>();
}

at::Tensor Job::queue_clipping(const Module& model, double max_norm, double norm_type) const {
  Gradients counted{.sharded_over = engine()};
  Gradients whole;
  for (const ModelParameter& parameter : registry_->parameters_of(model)) {
    const at::Tensor& gradient = parameter.values.grad();
    if (!gradient.defined()) continue;
    // Under HSDP, the first replica counts for all.
    (parameter.shards == 1       ? whole.tensors
     : rank() < parameter.shards ? counted.tensors
                                 : counted.copies)
        .push_back(gradient);
  }
  return isoshard::queue_clipping({counted, whole}, {max_norm, norm_type}).norm;
}

at::Tensor Job::whole(const at::Tensor& parameter, const at::Tensor& cut_alike) const {
  const ModelParameter known = registry_->describe(parameter);
  return registry_->whole(known, cut_alike.defined() ? cut_alike : known.values);
}

void Job::dump_gradients(const std::filesystem::path& path, const Module& model) const {
  const std::vector<ModelParameter> parameters = registry_->parameters_of(model);
  std::set<std::string> layers{layer_of(unwrapped(model))};
  walk(model, [&](const std::string& /*prefix*/, const std::shared_ptr<Module>& module) {
    layers.insert(layer_of(unwrapped(*module)));
    return true;
  });
  std::optional<GradientDump> dump;
  const auto on_first_rank = [&](const std::function<void()>& step) {
    engine().together(
        "the dump of gradients", rank() == 0 ? step : [] {});
  };
  on_first_rank([&] { dump.emplace(path, DumpedRun{ranks(), "isoshard", {layers.begin(), layers.end()}}); });
  for (const ModelParameter& parameter : parameters) {
    const at::Tensor& gradient = parameter.values.grad();
    const auto dtype = gradient.defined() ? std::optional(gradient.scalar_type()) : std::nullopt;
    const at::Tensor weight = registry_->whole(parameter, parameter.values);
    on_first_rank([&] { dump->describe({parameter.names, parameter.layer, parameter.compute_dtype, dtype}, weight); });
  }
  for (const ModelParameter& parameter : parameters) {
    if (!parameter.values.grad().defined()) continue;
    const at::Tensor gradient = registry_->whole(parameter, parameter.values.grad());
    on_first_rank([&] { dump->write(parameter.names.front(), gradient); });
  }
  on_first_rank([&] { dump->finish(); });
}

Wrapper::Wrapper(const std::shared_ptr<Module>& module, std::shared_ptr<ModuleUnit> unit)
    : Module("isoshard::Wrapped"), unit_(std::move(unit)) {
  register_module(kWrappedName, module);
}

const Unit& Wrapper::unit() const { return unit_->unit; }

void Wrapper::enter() const {
  const std::shared_ptr<Registry> registry = unit_->registry.lock();
  if (!registry) {
    throw Error("unit '", unit().name(), "' ran after its Job was destroyed. Declare the Job before the model.");
  }
  if (!unit_->has_run) registry->require_overrides_to_match(*unit_);
  unit_->has_run = true;
  if (unit_->strategy == Strategy::Replicate && at::GradMode::is_enabled()) {
    unit_->copy_buffers_from_first_rank(registry->engine);
  }
  unit().before_forward();
}

std::vector<at::Tensor> Wrapper::leave(std::vector<at::Tensor> outputs) const {
  outputs = unit().after_forward(std::move(outputs));
  for (at::Tensor& output : outputs) output = cast_floats(output, unit_->options.output_dtype);
  return outputs;
}

at::Tensor Wrapper::cast_tensor(const at::Tensor& tensor) const {
  return unit_->options.cast_forward_inputs ? cast_floats(tensor, unit_->options.precision.param_dtype) : tensor;
}

}  // namespace isoshard
