#include "isoshard/unit.h"

#include <ATen/ops/zeros.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>

#include "isoshard/error.h"
#include "schedule/scheduler.h"
#include "unit/gradients.h"

namespace isoshard {

Unit::Unit(const Engine& engine, std::string name, std::shared_ptr<ParameterStore> store, Strategy strategy,
           Precision precision, Placement placement)
    : scheduler_(engine.scheduler_),
      state_(std::make_shared<ParameterGroup>(std::move(name), std::move(store), strategy, std::move(precision),
                                              placement, engine.rank(), engine.ranks())) {
  state_->gate = scheduler_->gate_for(state_);
  state_->share = [weak = std::weak_ptr(scheduler_)](const std::string& purpose, const std::string& message) {
    if (const auto scheduler = weak.lock()) return scheduler->share(purpose, message);
    throw Error("", purpose, " needs its model, which has been deleted. Keep the model alive.");
  };
  state_->schedule.model = std::make_shared<char>();
}

void Unit::link(const std::vector<std::pair<std::string, Unit>>& model) {
  const auto identity = std::make_shared<char>();
  // Units on other process groups have other engines, and each engine checks its own.
  std::vector<std::pair<Scheduler*, std::vector<GroupRef>>> by_engine;
  for (const auto& [name, unit] : model) {
    unit.state_->name = name;
    unit.state_->schedule.model = identity;
    Scheduler* scheduler = unit.scheduler_.get();
    auto group = std::find_if(by_engine.begin(), by_engine.end(), [&](const auto& g) { return g.first == scheduler; });
    if (group == by_engine.end()) group = by_engine.insert(group, {scheduler, {}});
    group->second.push_back(unit.state_);
  }
  if (!model.empty()) model.front().second.state_->schedule.has_nested_units = by_engine.front().second.size() > 1;

  for (const auto& [scheduler, units] : by_engine) {
    const Scheduler::Entry entry(*scheduler);
    if (std::any_of(units.begin(), units.end(), [](const GroupRef& unit) { return unit->schedule.id == kNoGroup; })) {
      scheduler->coordinator().enrol(units);
    }
  }
}

void Unit::before_forward() const { scheduler_->before_forward(state_, 0); }
void Unit::before_tagged_forward(std::uintptr_t tag) const { scheduler_->before_forward(state_, tag); }

std::vector<at::Tensor> Unit::after_forward(std::vector<at::Tensor> outputs, bool more_follows) const {
  return scheduler_->after_forward(state_, std::move(outputs), more_follows);
}

void Unit::abandon_forward() const { scheduler_->abandon_forward(state_, 0); }
void Unit::abandon_tagged_forward(std::uintptr_t tag) const { scheduler_->abandon_forward(state_, tag); }
void Unit::gather() const { scheduler_->gather(state_); }
void Unit::release() const { scheduler_->release(state_); }

std::vector<std::weak_ptr<ParameterGroup>> Unit::states_of(const std::vector<Unit>& units) const {
  std::vector<std::weak_ptr<ParameterGroup>> states;
  for (const Unit& unit : units) {
    if (unit.scheduler_ != scheduler_) {
      throw Error("unit '", name(), "' cannot prefetch '", unit.name(), "', which is on other ranks. Leave it out.");
    }
    states.push_back(unit.state_);
  }
  return states;
}

void Unit::set_forward_prefetch(const std::vector<Unit>& units) const {
  const Scheduler::Entry entry(*scheduler_);
  state_->schedule.forward_prefetch = states_of(units);
}

void Unit::set_backward_prefetch(const std::vector<Unit>& units) const {
  const Scheduler::Entry entry(*scheduler_);
  state_->schedule.backward_prefetch = states_of(units);
}

// A backward that reaches the unit and brings nothing. Its end exchanges whatever is waiting.
void Unit::exchange_kept_gradients() const {
  if (state_->schedule.id == kNoGroup) return;
  const c10::InferenceMode inference(false);
  const at::Tensor leaf = at::zeros({}).requires_grad_();
  leaf.register_hook([state = state_](const at::Tensor& /*gradient*/) { state->gate([] {}); });
  leaf.backward();
}

void Unit::discard_kept_gradients() const {
  const Scheduler::Entry entry(*scheduler_);
  isoshard::discard_kept_gradients(*state_);
}

std::vector<std::size_t> Unit::kept_gradients() const {
  const Scheduler::Entry entry(*scheduler_);
  return parameters_with_kept_gradients(*state_);
}

void Unit::note_cleared_gradients(const std::vector<std::size_t>& parameters) const {
  const Scheduler::Entry entry(*scheduler_);
  isoshard::note_cleared_gradients(*state_, parameters);
}

void Unit::note_loaded() const {
  const Scheduler::Entry entry(*scheduler_);
  state_->schedule.replicas_compared_at.reset();
}

void Unit::let_go_of_shards() const {
  const Scheduler::Entry entry(*scheduler_);
  for (const auto& parameter : state_->parameters()) parameter->let_go_of_shard();
}

bool Unit::widen_lookup(const at::Tensor& rows) const {
  const Scheduler::Entry entry(*scheduler_);
  const auto nodes = internals::entries_of(rows, 0);
  return !nodes.empty() && state_->widen_lookups({rows}, nodes.front().sequence);
}

at::Tensor Unit::lookup_sink(const at::Tensor& table) const {
  const Scheduler::Entry entry(*scheduler_);
  for (const auto& parameter : state_->parameters()) {
    if (parameter->is_computed_with(table)) return parameter->lookup_sink();
  }
  return {};
}

Behaviour Unit::behaviour() const { return state_->behaviour(); }

void Unit::set_behaviour(const Behaviour& behaviour) const {
  const Scheduler::Entry entry(*scheduler_);
  state_->set_behaviour(behaviour);
}

const std::string& Unit::name() const { return state_->name; }
UnitStats Unit::stats() const { return state_->stats; }

}  // namespace isoshard
