#include "schedule/scheduler.h"

#include <ATen/core/grad_mode.h>
#include <c10/util/Exception.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "isoshard/error.h"

namespace isoshard {
namespace {

// Calls that no backward ever uses up would otherwise pile up. A forgotten call still has the hooks on its outputs.
constexpr std::size_t kMostCalls = 1 << 14;

}  // namespace

void Scheduler::Entry::require_idle_engine(const std::string& purpose) const {
  if (!interrupts()) return;
  throw Error("", purpose, " has interrupted the engine's own work, as a signal's handler can. Set a flag in the ",
              "handler, and act on it between steps.");
}

void Scheduler::before_forward(const GroupRef& unit, std::uintptr_t tag) {
  const bool records_graph = at::GradMode::is_enabled();
  const bool is_checkpointed = internals::in_custom_forward();
  const bool is_in_backward = internals::in_backward();
  if (!unit->device().is_cpu()) internals::keep_backwards_on_this_thread();
  const Entry entry(*this);
  entry.require_idle_engine("a forward");
  if (!is_in_backward) {
    // A thread that is outside every backward has left any that it began.
    const auto left =
        std::find_if(backwards_.begin(), backwards_.end(), [](auto& b) { return b->began_on_this_thread(); });
    if (left != backwards_.end()) abandon_backward(std::shared_ptr(*left));
  }
  auto forward = forward_around(unit);
  if (forward == forwards_.end()) {
    const GroupRef root = is_in_backward ? nullptr : unit;
    forward = forwards_.insert(forward, {ForwardPass(coordinator_, root, ++forwards_begun_)});
  }
  std::vector<Frame>& frames = forward->frames;
  try {
    if (is_in_backward) {
      backward().recompute(unit, records_graph);
      announce(backward().take_finished());
    } else {
      forward->pass.gather(unit, records_graph);
      unit->show_gathered();
      if (is_checkpointed && (frames.empty() || frames.front().records_graph)) ++unit->schedule.calls_to_recompute;
    }
  } catch (...) {
    abandon_if_over(forward);
    if (!is_in_backward && !unit->is_in_use()) unit->release();
    throw;
  }
  ++unit->schedule.running_calls;
  frames.push_back({unit, std::this_thread::get_id(), tag, internals::next_sequence(), records_graph, is_in_backward});
}

std::vector<at::Tensor> Scheduler::after_forward(const GroupRef& unit, std::vector<at::Tensor> outputs,
                                                 bool more_follows) {
  try {
    // The gathered memory is about to be used for something else. The copy is part of the user's graph.
    for (at::Tensor& output : outputs) {
      if (unit->shares_memory_with(output)) output = output.clone();
    }
  } catch (...) {
    abandon_forward(unit, 0);
    throw;
  }

  const Entry entry(*this);
  const auto [forward, frame] = pop_frame(unit);
  try {
    // In a backward, ranks need not reach a unit between the same two rounds, so they cannot compare their writes.
    if (frame.is_in_backward) {
      unit->store_writes(/*ends_forward=*/true);
    } else {
      coordinator_.store_writes(*unit, /*ends_forward=*/true);
    }
    for (const auto& parameter : unit->parameters()) parameter->follow_accumulator();
    if (unit->behaviour().widen_lookups) unit->widen_lookups(outputs, frame.begin);
    const bool made_nodes = frame.records_graph && internals::next_sequence() > frame.begin;
    const bool is_hooked = hook_outputs(frame, outputs);
    // With no output to hook, nothing might gather the unit again in time. A written copy cannot be gathered again.
    const bool backward_needs_this_copy = made_nodes && (!is_hooked || unit->has_written_parameter());
    settle(frame, more_follows || backward_needs_this_copy);
    if (forward->frames.empty()) forward->pass.finish();
  } catch (...) {
    abandon_if_over(forward);
    if (!unit->is_in_use()) unit->release();
    throw;
  }
  if (forward->frames.empty()) forwards_.erase(forward);
  return outputs;
}

void Scheduler::abandon_forward(const GroupRef& unit, std::uintptr_t tag) {
  const Entry entry(*this);
  const auto has_tag = [&](const Forward& forward) {
    return std::any_of(forward.frames.begin(), forward.frames.end(), [&](const Frame& f) { return f.tag == tag; });
  };
  if (tag != 0 && std::none_of(forwards_.begin(), forwards_.end(), has_tag)) return;
  abandon_if_over(pop_frame(unit).first);
  // Checkpointing ends a recomputation early by throwing, and the backward goes on using the unit.
  if (!unit->is_in_use()) unit->release();
}

// This thread's own, or else that of a root which may have handed the unit to this thread.
Scheduler::Forwards::iterator Scheduler::forward_around(const GroupRef& unit) {
  const auto own = std::find_if(forwards_.begin(), forwards_.end(), [](const Forward& forward) {
    return std::any_of(forward.frames.begin(), forward.frames.end(),
                       [](const Frame& frame) { return frame.thread == std::this_thread::get_id(); });
  });
  if (own != forwards_.end()) return own;
  return std::find_if(forwards_.begin(), forwards_.end(), [&](const Forward& forward) {
    if (forward.frames.empty() || forward.frames.front().is_in_backward) return false;
    const ParameterGroup& root = *forward.frames.front().unit;
    return root.schedule.has_nested_units && &root != unit.get() && root.schedule.model == unit->schedule.model;
  });
}

std::pair<Scheduler::Forwards::iterator, Scheduler::Frame> Scheduler::pop_frame(const GroupRef& unit) {
  for (auto forward = forwards_.begin(); forward != forwards_.end(); ++forward) {
    std::vector<Frame>& frames = forward->frames;
    const auto last = std::find_if(frames.rbegin(), frames.rend(),
                                   [](const Frame& frame) { return frame.thread == std::this_thread::get_id(); });
    if (last == frames.rend() || last->unit != unit) continue;
    Frame frame = std::move(*last);
    frames.erase(std::next(last).base());
    --unit->schedule.running_calls;
    return {forward, std::move(frame)};
  }
  throw Error("the forward of unit '", unit->name,
              "' ended without having begun. Pair each before_forward with one after_forward, on one thread.");
}

void Scheduler::abandon_if_over(Forwards::iterator forward) {
  if (!forward->frames.empty()) return;
  ForwardPass pass = std::move(forward->pass);
  forwards_.erase(forward);
  pass.abandon();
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
    BackwardPass& pass = self->backward();
    if (creates_graph) pass.note_creates_graph();
    pass.enter(unit, begin);
    self->announce(pass.take_finished());
  });
}

void Scheduler::settle(const Frame& frame, bool must_stay) {
  ParameterGroup& unit = *frame.unit;
  if (frame.is_in_backward || unit.is_in_use()) return;
  if (unit.is_replicated()) {
    unit.show_stored();
    if (!frame.records_graph && !must_stay) unit.release();
  } else if (unit.behaviour().reshard_after_forward && !must_stay) {
    unit.release();
  }
}

void Scheduler::gather(const GroupRef& unit) {
  const Entry entry(*this);
  if (internals::in_backward()) {
    backward().recompute(unit, /*records_graph=*/false);
    return;
  }
  entry.require_idle_engine("a gather");
  ForwardPass alone(coordinator_);
  const auto forward = forward_around(unit);
  (forward == forwards_.end() ? alone : forward->pass).gather(unit, /*records_graph=*/false);
  unit->show_gathered();
  unit->schedule.is_held = true;
}

void Scheduler::release(const GroupRef& unit) {
  const Entry entry(*this);
  // A backward may be about to compute with it, and lets it go in any case.
  if (entry.interrupts() || unit->is_in_use()) return;
  coordinator_.store_writes(*unit);
  unit->release();
}

GradientTaps::Gate Scheduler::gate_for(const GroupRef& unit) {
  return [weak_self = weak_from_this(), weak_unit = std::weak_ptr(unit)](const std::function<void()>& accept) {
    const auto self = weak_self.lock();
    const GroupRef unit = weak_unit.lock();
    if (!self || !unit) return;
    const bool creates_graph = at::GradMode::is_enabled();
    const Entry entry(*self);
    BackwardPass& pass = self->backward();
    if (creates_graph) pass.note_creates_graph();
    pass.touch(unit);
    if (!unit->behaviour().runs_filler) accept();
  };
}

std::vector<std::string> Scheduler::share(const std::string& purpose, const std::string& message) {
  const Entry entry(*this);
  entry.require_idle_engine(purpose);
  if (internals::in_backward()) return backward().share(purpose, message);
  return messages_of(coordinator_.meet({.purpose = Purpose::Share, .subject = purpose, .message = message}));
}

BackwardPass& Scheduler::backward() {
  for (const auto& pass : backwards_) {
    if (pass->claims_this_thread()) return *pass;
  }
  if (!backwards_.empty() && coordinator_.transport().ranks() > 1) {
    throw Error("two threads are running backwards on the same ranks at once, and other ranks could take them in ",
                "another order. Let them take turns, or give each thread's model a process group of its own.");
  }
  backwards_.push_back(std::make_shared<BackwardPass>(
      coordinator_,
      BackwardProgress(calls_, [this](internals::Node& node, const Call& call) { hook_node(node, call); })));

  // Autograd says nothing when a backward throws, but it does destroy the callback, and with it this guard.
  const std::weak_ptr<BackwardPass> pass = backwards_.back();
  const auto clean_up = [self = shared_from_this(), pass](void* /*nothing*/) {
    try {
      const Entry entry(*self);
      self->abandon_backward(pass.lock());
    } catch (const std::exception& error) {
      TORCH_WARN("isoshard could not tidy up after a failed backward: ", error.what());
    }
  };
  internals::GraphTask::at_end(
      [this, pass, guard = std::shared_ptr<void>(nullptr, clean_up)] { finish_backward(pass.lock()); });
  return *backwards_.back();
}

void Scheduler::finish_backward(const std::shared_ptr<BackwardPass>& pass) {
  const Entry entry(*this);
  if (!pass) return;
  pass->finish();
  std::erase(backwards_, pass);
  announce(pass->take_finished());
}

void Scheduler::abandon_backward(const std::shared_ptr<BackwardPass>& pass) {
  if (std::erase(backwards_, pass) > 0) pass->abandon();
}

// Users' hooks run here, and may call the engine, which is between two of its steps.
void Scheduler::announce(const std::vector<GroupRef>& units) {
  if (units.empty()) return;
  const auto restore = c10::make_scope_exit([this, depth = std::exchange(depth_, 0)] { depth_ = depth; });
  for (const GroupRef& unit : units) unit->store().announce_gradients();
}

}  // namespace isoshard
