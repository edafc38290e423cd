#include "schedule/scheduler.h"

#include <ATen/core/grad_mode.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "isoshard/error.h"

namespace isoshard {

std::shared_ptr<Mesh> Scheduler::add_mesh(std::unique_ptr<Network> network) {
  const std::lock_guard lock(mutex_);
  return std::make_shared<Mesh>(std::move(network), meshes_++);
}

void Scheduler::before_forward(const ScheduledRef& group, std::uintptr_t tag) {
  const bool records_graph = at::GradMode::is_enabled();
  const bool is_checkpointed = internals::in_custom_forward();
  const bool is_in_backward = internals::in_backward();
  Mesh::Entry{*group->mesh()}.require_idle_engine("a forward");
  if (!is_in_backward) abandon_own_backwards();
  ForwardRef forward = forward_around(*group);
  if (!forward) {
    const std::lock_guard lock(mutex_);
    forward = forwards_.emplace_back(std::make_shared<Forward>(Forward{++forwards_begun_}));
  }
  auto failing = c10::make_scope_exit([&] { end_if_over(forward, /*has_failed=*/true); });
  const std::shared_ptr<BackwardPass> backward = is_in_backward ? backward_for(*group) : nullptr;
  const Mesh::Entry entry(*group->mesh());
  if (backward) {
    backward->recompute(group, records_graph);
    group->mesh()->announce_gradients();
  } else {
    try {
      pass_of(*forward, group).gather(group, records_graph);
      if (records_graph || is_checkpointed) require_trainable(*group);
      group->show_gathered();
      group->watch_copies(/*for_forward=*/true);
    } catch (...) {
      if (!group->is_in_use()) group->release();
      throw;
    }
  }
  const std::lock_guard lock(mutex_);
  std::vector<Frame>& frames = forward->frames;
  if (!backward && is_checkpointed && (frames.empty() || frames.front().records_graph)) group->expect_recomputation();
  group->begin_call();
  frames.push_back({group, std::this_thread::get_id(), tag, internals::next_sequence(), records_graph, is_in_backward});
  failing.release();
}

void Scheduler::after_forward(const ScheduledRef& group, const std::vector<at::Tensor>& outputs, bool more_follows) {
  ForwardRef forward;
  try {
    const Mesh::Entry entry(*group->mesh());
    Frame frame;
    std::tie(forward, frame) = pop_frame(group);
    // In a backward, ranks need not reach a group between the same two rounds, so they cannot compare their writes.
    if (frame.is_in_backward) {
      group->store_writes(/*ends_forward=*/true);
    } else {
      group->mesh()->coordinator().store_writes(*group, /*ends_forward=*/true);
    }
    for (const auto& parameter : group->parameters()) parameter->follow_accumulator();
    if (group->behaviour().widen_lookups) widen_lookups(*group, outputs, frame.begin);
    const bool made_nodes = frame.records_graph && internals::next_sequence() > frame.begin;
    const bool is_hooked = hook_outputs(frame, outputs);
    // With no output to hook, nothing might gather the group again in time. A written copy cannot be gathered again.
    const bool backward_needs_this_copy = made_nodes && (!is_hooked || group->has_written_parameter());
    settle(frame, more_follows || backward_needs_this_copy);
  } catch (...) {
    if (forward) end_if_over(forward, /*has_failed=*/true);
    if (forward) release_if_idle(*group);
    throw;
  }
  try {
    end_if_over(forward, /*has_failed=*/false);
  } catch (...) {
    release_if_idle(*group);
    throw;
  }
}

void Scheduler::abandon_forward(const ScheduledRef& group, std::uintptr_t tag) {
  const auto is_open = [&](const ForwardRef& forward) {
    return std::ranges::any_of(forward->frames,
                               [&](const Frame& frame) { return frame.tag == tag && frame.group == group; });
  };
  ForwardRef forward;
  {
    const Mesh::Entry entry(*group->mesh());
    const std::lock_guard lock(mutex_);
    if (tag != 0 && std::ranges::none_of(forwards_, is_open)) return;
    forward = pop_frame(group).first;
  }
  end_if_over(forward, /*has_failed=*/true);
  // Checkpointing ends a recomputation early by throwing, and the backward goes on using the group.
  release_if_idle(*group);
}

void Scheduler::release_if_idle(ScheduledGroup& group) {
  const Mesh::Entry entry(*group.mesh());
  if (!group.is_in_use()) group.release();
}

// This thread's own, or else that of a root which may have handed the group to this thread.
Scheduler::ForwardRef Scheduler::forward_around(const ScheduledGroup& group) {
  const std::lock_guard lock(mutex_);
  for (const ForwardRef& forward : forwards_) {
    for (const Frame& frame : forward->frames) {
      if (frame.thread == std::this_thread::get_id()) return forward;
    }
  }
  for (const ForwardRef& forward : forwards_) {
    if (forward->frames.empty() || forward->frames.front().is_in_backward) continue;
    const ScheduledGroup& root = *forward->frames.front().group;
    if (root.is_in_root() && !group.is_in_root() && root.is_related_to(group)) return forward;
  }
  return nullptr;
}

ForwardPass& Scheduler::pass_of(Forward& forward, const ScheduledRef& group) {
  const std::lock_guard lock(mutex_);
  const ScheduledGroup& outermost = forward.frames.empty() ? *group : *forward.frames.front().group;
  const bool is_under_root = group->is_in_root() || (outermost.is_in_root() && outermost.is_related_to(*group));
  const auto [entry, is_new] = forward.passes.try_emplace(group->mesh()->number(), group, forward.number,
                                                          is_under_root && group->has_siblings());
  if (is_new) forward.meshes.push_back(group->mesh());
  return entry->second;
}

std::pair<Scheduler::ForwardRef, Scheduler::Frame> Scheduler::pop_frame(const ScheduledRef& group) {
  const std::lock_guard lock(mutex_);
  for (const ForwardRef& forward : forwards_) {
    std::vector<Frame>& frames = forward->frames;
    const auto last = std::find_if(frames.rbegin(), frames.rend(),
                                   [](const Frame& frame) { return frame.thread == std::this_thread::get_id(); });
    if (last == frames.rend() || last->group != group) continue;
    Frame frame = std::move(*last);
    frames.erase(std::next(last).base());
    group->end_call();
    return {forward, std::move(frame)};
  }
  throw Error("the forward of unit '", group->name(),
              "' ended without having begun. Pair each before_forward with one after_forward, on one thread.");
}

// Every mesh holds its closing round, even after another's has thrown, since it may have other ranks.
void Scheduler::end_if_over(const ForwardRef& forward, bool has_failed) {
  {
    const std::lock_guard lock(mutex_);
    if (!forward->frames.empty() || std::erase(forwards_, forward) == 0) return;
  }
  std::exception_ptr failure;
  for (auto& [number, pass] : forward->passes) {
    const Mesh::Entry entry(pass.mesh());
    try {
      has_failed ? pass.abandon() : pass.finish();
    } catch (...) {
      if (!failure) failure = std::current_exception();
    }
  }
  if (failure && !has_failed) std::rethrow_exception(failure);
}

bool Scheduler::hook_outputs(const Frame& frame, const std::vector<at::Tensor>& outputs) {
  Call call{frame.group, internals::this_thread(), frame.begin, 0};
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
    frame.group->mesh()->note_call(call);
  }
  return !hooked.empty();
}

void Scheduler::hook_node(internals::Node& node, const Call& call) {
  internals::run_before(node, [self = shared_from_this(), group = call.group.lock(), begin = call.begin] {
    const bool creates_graph = at::GradMode::is_enabled();
    const std::shared_ptr<BackwardPass> pass = self->backward_for(*group);
    const Mesh::Entry entry(*group->mesh());
    if (creates_graph) pass->note_creates_graph();
    pass->enter(group, begin);
    group->mesh()->announce_gradients();
  });
}

void Scheduler::settle(const Frame& frame, bool must_stay) {
  ScheduledGroup& group = *frame.group;
  if (frame.is_in_backward || group.is_in_use()) return;
  if (group.is_replicated()) {
    group.show_stored();
    if (!frame.records_graph && !must_stay) group.release();
  } else if (group.behaviour().reshard_after_forward && !must_stay) {
    group.release();
  } else {
    group.show_outside_calls();
  }
}

void Scheduler::gather(const ScheduledRef& group, bool waits) {
  // A backward has prefetched it if it could, so there the call always waits.
  if (internals::in_backward()) {
    const std::shared_ptr<BackwardPass> pass = backward_for(*group);
    const Mesh::Entry entry(*group->mesh());
    return pass->recompute(group, /*records_graph=*/false);
  }
  const ForwardRef forward = forward_around(*group);
  const Mesh::Entry entry(*group->mesh());
  entry.require_idle_engine("a gather");
  ForwardPass alone(*group->mesh());
  ForwardPass& pass = forward ? pass_of(*forward, group) : alone;
  if (!waits) {
    pass.start_gather(group, /*records_graph=*/false);
    // Ranks may wait for it at different times, and none must then depend on another.
    group->mesh()->coordinator().carry_out({.purpose = Purpose::Gather, .subject = group->name()},
                                           [&] { group->mesh()->network().meter().catch_up(); });
    if (group->residence() == Residence::Gathering && !group->is_replicated()) group->watch_values();
    return group->hold(true);
  }
  pass.gather(group, /*records_graph=*/false);
  group->show_gathered();
  if (!group->is_replicated()) group->watch_values();
  group->hold(true);
  if (group->is_in_use()) return;
  group->show_outside_calls();
  group->watch_copies();
}

void Scheduler::release(const ScheduledRef& group) {
  const Mesh::Entry entry(*group->mesh());
  // A backward may be about to compute with it, and lets it go in any case.
  if (entry.interrupts() || group->is_in_use()) return;
  group->mesh()->coordinator().store_writes(*group);
  group->release();
}

GradientTaps::Gate Scheduler::gate_for(const ScheduledRef& group) {
  return [weak_self = weak_from_this(), weak_group = std::weak_ptr(group)](const std::function<void()>& accept) {
    const auto self = weak_self.lock();
    const ScheduledRef group = weak_group.lock();
    if (!self || !group) return;
    const bool creates_graph = at::GradMode::is_enabled();
    const std::shared_ptr<BackwardPass> pass = self->backward_for(*group);
    const Mesh::Entry entry(*group->mesh());
    if (creates_graph) pass->note_creates_graph();
    pass->receive(group);
    if (!group->step().is_filler()) accept();
  };
}

void Scheduler::leave_exchanges_running(const Model& model) {
  for (const std::shared_ptr<Mesh>& mesh : model.meshes) backward_on(mesh)->leave_exchanges_running();
}

Round Scheduler::share(const std::shared_ptr<Mesh>& mesh, Request request, Tally* tally) {
  Mesh::Entry{*mesh}.require_idle_engine(request.subject);
  const std::shared_ptr<BackwardPass> pass = internals::in_backward() ? backward_on(mesh) : nullptr;
  const Mesh::Entry entry(*mesh);
  // In a backward, ranks may come to it in different rounds. The one after they all have is for this alone.
  if (pass) pass->wait_for_all_in(request.subject);
  return mesh->coordinator().meet(std::move(request), {}, tally);
}

bool Scheduler::Backward::claims_this_thread() {
  if (std::ranges::find(threads, std::this_thread::get_id()) != threads.end()) return true;
  if (task.is_current()) threads.push_back(std::this_thread::get_id());
  return task.is_current();
}

// All of a model's meshes take part, since other ranks may use groups there that this one does not.
std::shared_ptr<BackwardPass> Scheduler::backward_for(const ScheduledGroup& group) {
  std::shared_ptr<BackwardPass> own;
  for (const std::shared_ptr<Mesh>& mesh : group.model().meshes) {
    const std::shared_ptr<BackwardPass> pass = backward_on(mesh);
    if (mesh == group.mesh()) {
      own = pass;
    } else {
      const Mesh::Entry entry(*mesh);
      pass->include(group.model());
    }
  }
  return own;
}

std::shared_ptr<BackwardPass> Scheduler::backward_on(const std::shared_ptr<Mesh>& mesh) {
  const auto find = [&]() -> std::shared_ptr<BackwardPass> {
    const std::lock_guard lock(mutex_);
    for (const BackwardRef& backward : backwards_) {
      const auto pass = backward->passes.find(mesh->number());
      if (pass == backward->passes.end()) continue;
      if (backward->claims_this_thread()) return pass->second;
      if (mesh->network().ranks() == 1) continue;
      throw Error("two threads are running backwards on the same ranks at once, and other ranks could take them in ",
                  "another order. Let them take turns, or give each thread's model a process group of its own.");
    }
    return nullptr;
  };
  if (std::shared_ptr<BackwardPass> pass = find()) return pass;
  const Mesh::Entry entry(*mesh);
  if (std::shared_ptr<BackwardPass> pass = find()) return pass;
  mesh->finish_exchanges();
  auto pass = std::make_shared<BackwardPass>(
      mesh,
      BackwardProgress(mesh->calls(), [this](internals::Node& node, const Call& call) { hook_node(node, call); }));
  const std::lock_guard lock(mutex_);
  // A pass must not outlive the task whose graph it reads, so one that begins in a nested backward ends with that.
  const auto current = std::ranges::find_if(backwards_, [](auto& b) { return b->task.is_current(); });
  return (current == backwards_.end() ? begin_backward() : *current)->passes[mesh->number()] = pass;
}

Scheduler::BackwardRef Scheduler::begin_backward() {
  const std::weak_ptr<Backward> backward = backwards_.emplace_back(std::make_shared<Backward>());
  // Autograd says nothing when a backward throws, but it does destroy the callback, and with it this guard.
  const auto clean_up = [self = shared_from_this(), backward](void* /*nothing*/) {
    self->abandon_backward(backward.lock());
  };
  internals::GraphTask::at_end(
      [this, backward, guard = std::shared_ptr<void>(nullptr, clean_up)] { finish_backward(backward.lock()); });
  return backwards_.back();
}

void Scheduler::finish_backward(const BackwardRef& backward) {
  if (!backward) return;
  std::vector<std::shared_ptr<BackwardPass>> finished;
  while (!backward->passes.empty()) {
    const std::shared_ptr<BackwardPass> pass = backward->passes.begin()->second;
    const Mesh::Entry entry(pass->mesh());
    run_on(pass->stream(), [&] { pass->finish(); });
    finished.push_back(pass);
    const std::lock_guard lock(mutex_);
    backward->passes.erase(pass->mesh().number());
    if (backward->passes.empty()) std::erase(backwards_, backward);
  }
  for (const std::shared_ptr<BackwardPass>& pass : finished) {
    const Mesh::Entry entry(pass->mesh());
    pass->mesh().announce_gradients();
  }
}

void Scheduler::abandon_backward(const BackwardRef& backward) {
  {
    const std::lock_guard lock(mutex_);
    if (std::erase(backwards_, backward) == 0) return;
  }
  for (auto& [number, pass] : backward->passes) {
    const std::shared_ptr<BackwardPass> held = std::move(pass);
    const Mesh::Entry entry(held->mesh());
    try {
      held->abandon();
    } catch (...) {
      const std::lock_guard lock(mutex_);
      abandoning_failure_ = std::current_exception();
    }
  }
}

// A thread that is outside every backward has left any that it began.
void Scheduler::abandon_own_backwards() {
  std::unique_lock lock(mutex_);
  std::list<BackwardRef> own = backwards_;
  own.remove_if([](const BackwardRef& backward) { return backward->threads.front() != std::this_thread::get_id(); });
  lock.unlock();
  for (const BackwardRef& backward : own) abandon_backward(backward);
  lock.lock();
  if (abandoning_failure_) std::rethrow_exception(std::exchange(abandoning_failure_, {}));
}

}  // namespace isoshard
