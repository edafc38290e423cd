#include "engine/scheduler.h"

#include <ATen/core/grad_mode.h>
#include <c10/util/Exception.h>

#include <algorithm>

#include "isoshard/error.h"

namespace isoshard {
namespace {

// Calls that no backward ever uses up would otherwise pile up. A forgotten call still has the hooks on its outputs.
constexpr std::size_t kMostCalls = 1 << 14;

}  // namespace

void Scheduler::before_forward(const UnitRef& unit) {
  const bool records_graph = at::GradMode::is_enabled();
  const bool is_checkpointed = internals::in_custom_forward();
  const bool is_in_backward = internals::in_backward();
  if (!unit->device().is_cpu()) internals::keep_backwards_on_this_thread();
  const Entry entry(*this);
  if (is_in_backward) {
    backward().recompute(unit, records_graph);
    announce(backward_->take_finished());
  } else {
    abandon_backward();
    if (frames_.empty()) forward_.begin(unit);
    try {
      forward_.gather(unit, records_graph);
      unit->show_gathered();
    } catch (...) {
      if (frames_.empty()) forward_.abandon();
      throw;
    }
    if (is_checkpointed && (frames_.empty() || frames_.front().records_graph)) ++unit->schedule.calls_to_recompute;
  }
  ++unit->schedule.running_calls;
  frames_.push_back({unit, internals::next_sequence(), records_graph, is_in_backward});
}

std::vector<at::Tensor> Scheduler::after_forward(const UnitRef& unit, std::vector<at::Tensor> outputs,
                                                 bool more_follows) {
  try {
    // The gathered memory is about to be used for something else. The copy is part of the user's graph.
    for (at::Tensor& output : outputs) {
      if (unit->shares_memory_with(output)) output = output.clone();
    }
    const Entry entry(*this);
    unit->require_unwritten();
  } catch (...) {
    abandon_forward(unit);
    throw;
  }

  const Entry entry(*this);
  const Frame frame = pop_frame(unit);
  if (unit->behaviour().widen_lookups) unit->widen_lookups(outputs, frame.begin);
  const bool made_nodes = frame.records_graph && internals::next_sequence() > frame.begin;
  const bool is_hooked = hook_outputs(frame, outputs);
  // With no output to hook, nothing might gather the unit again in time. A written copy cannot be gathered again.
  const bool backward_needs_this_copy = made_nodes && (!is_hooked || unit->has_written_parameter());
  settle(frame, more_follows || backward_needs_this_copy);
  if (frames_.empty() && !frame.is_in_backward) forward_.finish();
  return outputs;
}

void Scheduler::abandon_forward(const UnitRef& unit) {
  const Entry entry(*this);
  const Frame frame = pop_frame(unit);
  // Checkpointing ends a recomputation early by throwing, and the backward goes on.
  if (frame.is_in_backward) return;
  if (unit->schedule.running_calls == 0) unit->release();
  if (frames_.empty()) forward_.abandon();
}

Scheduler::Frame Scheduler::pop_frame(const UnitRef& unit) {
  if (frames_.empty() || frames_.back().unit != unit) {
    throw Error("the forward of unit '", unit->name,
                "' ended without having begun. Pair each before_forward with one after_forward, on one thread.");
  }
  Frame frame = std::move(frames_.back());
  frames_.pop_back();
  --unit->schedule.running_calls;
  return frame;
}

bool Scheduler::hook_outputs(const Frame& frame, const std::vector<at::Tensor>& outputs) {
  Call call{frame.unit, internals::this_thread(), frame.begin, 0};
  std::set<internals::Node*> hooked;
  for (const at::Tensor& output : outputs) {
    for (const internals::GraphTask::Entry& node : internals::entries_of(output, frame.begin)) {
      if (!hooked.insert(node.node).second) continue;
      hook_node(*node.node, call);
      call.hooked = hooked.size() == 1 ? node.sequence : std::max(call.hooked, node.sequence);
    }
  }
  call.end = internals::next_sequence();
  if (call.end > call.begin && !frame.is_in_backward && (frame.records_graph || !hooked.empty())) {
    if (calls_.size() == kMostCalls) calls_.pop_front();
    calls_.push_back(call);
  }
  return !hooked.empty();
}

void Scheduler::hook_node(internals::Node& node, const Call& call) {
  internals::run_before(node, [self = shared_from_this(), unit = call.unit.lock(), begin = call.begin] {
    const bool creates_graph = at::GradMode::is_enabled();
    const Entry entry(*self);
    if (creates_graph) self->backward().keep_gathered();
    self->backward().enter(unit, begin);
    announce(self->backward_->take_finished());
  });
}

void Scheduler::settle(const Frame& frame, bool must_stay) {
  UnitState& unit = *frame.unit;
  if (frame.is_in_backward || unit.schedule.running_calls > 0) return;
  if (unit.is_replicated()) {
    unit.show_stored();
    if (!frame.records_graph && !must_stay) unit.release();
  } else if (unit.behaviour().reshard_after_forward && !must_stay) {
    unit.release();
  }
}

void Scheduler::gather(const UnitRef& unit) {
  const Entry entry(*this);
  if (internals::in_backward()) {
    backward().recompute(unit, /*records_graph=*/false);
    return;
  }
  forward_.gather(unit, /*records_graph=*/false);
  unit->show_gathered();
  unit->schedule.is_held = true;
}

void Scheduler::release(const UnitRef& unit) {
  const Entry entry(*this);
  if (unit->schedule.running_calls > 0) return;
  unit->require_unwritten();
  unit->release();
}

Parameter::GradientGate Scheduler::gate_for(const UnitRef& unit) {
  return [weak_self = weak_from_this(), weak_unit = std::weak_ptr(unit)](const std::function<void()>& accept) {
    const auto self = weak_self.lock();
    const UnitRef unit = weak_unit.lock();
    if (!self || !unit) return;
    const Entry entry(*self);
    self->backward().touch(unit);
    if (!unit->behaviour().runs_filler) accept();
  };
}

std::vector<std::string> Scheduler::share(const std::string& purpose, const std::string& message) {
  const Entry entry(*this);
  if (internals::in_backward()) return backward().share(purpose, message);
  return messages_of(coordinator_.meet({.purpose = Purpose::Share, .subject = purpose, .message = message}));
}

BackwardPass& Scheduler::backward() {
  if (backward_) return *backward_;
  backward_ = std::make_shared<BackwardPass>(
      coordinator_,
      BackwardProgress(calls_, [this](internals::Node& node, const Call& call) { hook_node(node, call); }));

  // Autograd says nothing when a backward throws, but it does destroy the callback, and with it this guard.
  const auto clean_up = [self = shared_from_this(), pass = std::weak_ptr(backward_)](void* /*nothing*/) {
    try {
      const Entry entry(*self);
      if (!pass.expired() && pass.lock() == self->backward_) self->abandon_backward();
    } catch (const std::exception& error) {
      TORCH_WARN("isoshard could not tidy up after a failed backward: ", error.what());
    }
  };
  internals::GraphTask::at_end([this, guard = std::shared_ptr<void>(nullptr, clean_up)] { finish_backward(); });
  return *backward_;
}

void Scheduler::finish_backward() {
  const Entry entry(*this);
  if (!backward_) return;
  backward_->finish();
  announce(std::exchange(backward_, nullptr)->take_finished());
}

void Scheduler::abandon_backward() {
  if (backward_) std::exchange(backward_, nullptr)->abandon();
}

void Scheduler::announce(const std::vector<UnitRef>& units) {
  for (const UnitRef& unit : units) unit->store().announce_gradients();
}

}  // namespace isoshard
