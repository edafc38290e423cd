#include "isoshard/unit.h"

#include <ATen/ops/zeros.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <numeric>

#include "isoshard/error.h"
#include "schedule/scheduler.h"

namespace isoshard {
namespace {

using GroupsByMesh = std::map<int, std::vector<ScheduledRef>>;

void join_in_one_model(const GroupsByMesh& by_mesh, const std::vector<ScheduledRef>& root) {
  const auto model = std::make_shared<Model>();
  for (const auto& [number, groups] : by_mesh) model->meshes.push_back(groups.front()->mesh());
  for (const auto& [number, groups] : by_mesh) {
    for (const ScheduledRef& group : groups) {
      group->join(model, std::ranges::count(root, group) > 0, /*has_siblings=*/groups.size() > 1);
    }
  }
}

}  // namespace

Unit::Unit(std::shared_ptr<Scheduler> scheduler, Groups groups)
    : scheduler_(std::move(scheduler)), groups_(std::move(groups)) {}

Unit::Unit(const std::string& name, std::vector<GroupOptions> groups) {
  if (groups.empty()) throw Error("unit '", name, "' has no parameter group. Give it one, even with no parameters.");
  scheduler_ = groups.front().engine.scheduler_;
  GroupsByMesh by_mesh;
  for (auto& [engine, store, strategy, precision, placement] : groups) {
    if (engine.scheduler_ != scheduler_) {
      throw Error("the groups of unit '", name, "' have unrelated engines. Make one from the other with on_mesh.");
    }
    const ScheduledRef group = groups_.emplace_back(
        std::make_shared<ScheduledGroup>(engine.mesh_, name, std::move(store), strategy, std::move(precision),
                                         placement, engine.rank(), engine.ranks()));
    const auto share = [weak_scheduler = std::weak_ptr(scheduler_), weak_mesh = std::weak_ptr(engine.mesh_)](
                           const std::string& purpose, const std::string& message) {
      const auto scheduler = weak_scheduler.lock();
      const auto mesh = weak_mesh.lock();
      if (!scheduler || !mesh)
        throw Error("", purpose, " needs its model, which has been deleted. Keep the model alive.");
      return messages_of(*scheduler->share(mesh, {.subject = purpose, .message = message}));
    };
    group->connect(scheduler_->gate_for(group), share);
    if (strategy == Strategy::Replicate && groups.size() > 1) group->make_bucket();
    by_mesh[engine.mesh_->number()].push_back(group);
  }
  join_in_one_model(by_mesh, groups_);
}

void Unit::link(const std::vector<std::pair<std::string, Unit>>& model) {
  // Units with unrelated engines run apart, and each scheduler sees a model of its own.
  std::vector<std::pair<Scheduler*, GroupsByMesh>> parts;
  for (const auto& [name, unit] : model) {
    Scheduler* const scheduler = unit.scheduler_.get();
    auto part = std::ranges::find_if(parts, [&](const auto& each) { return each.first == scheduler; });
    if (part == parts.end()) part = parts.insert(part, {scheduler, {}});
    for (const ScheduledRef& group : unit.groups_) {
      group->rename(name);
      part->second[group->mesh()->number()].push_back(group);
    }
  }
  for (const auto& [scheduler, by_mesh] : parts) {
    join_in_one_model(by_mesh, model.front().second.groups_);
    for (const auto& [number, groups] : by_mesh) {
      Mesh& mesh = *groups.front()->mesh();
      const Mesh::Entry entry(mesh);
      const auto is_new = [](const ScheduledRef& group) { return group->id() == kNoGroup; };
      if (std::ranges::any_of(groups, is_new)) mesh.coordinator().enrol(groups);
    }
  }
}

void Unit::set_reduction_tree(const std::vector<Unit>& units, const ReductionTree& tree) {
  for (const Unit& unit : units) {
    for_each_locked(unit.groups_, [&](ScheduledGroup& group) {
      if (group.mesh()->network().settings().native_reduction && !tree.is_left_fold()) {
        throw Error("ISOSHARD_REDUCTION is native, so the back end adds in its own order and cannot follow the ",
                    "reduction tree ", tree.text(), ". Unset one.");
      }
      group.mesh()->finish_exchanges();
      if (group.is_in_use() || unit.has_open_branch()) {
        throw Error("unit '", unit.name(), "' is in the middle of a step. Set the reduction tree between steps.");
      }
    });
  }
  std::map<const Mesh*, std::shared_ptr<TreeProgress>> by_mesh;
  for (const Unit& unit : units) {
    for_each_locked(unit.groups_, [&](ScheduledGroup& group) {
      std::shared_ptr<TreeProgress>& progress = by_mesh[group.mesh().get()];
      if (!progress && (!tree.is_left_fold() || group.step().is_reproducible())) {
        progress = std::make_shared<TreeProgress>(tree, /*are_micro_batches_marked=*/group.step().is_reproducible());
      }
      group.set_tree(progress);
    });
  }
}

const ReductionTree& Unit::reduction_tree() const { return groups_.front()->step().tree(); }

bool Unit::is_reproducible() const { return groups_.front()->step().is_reproducible(); }

std::optional<std::int64_t> Unit::micro_batch() const { return micro_batch_of(*groups_.front()); }

bool Unit::runs_filler() const { return groups_.front()->step().is_filler(); }

bool Unit::has_declared_tree() const { return groups_.front()->step().has_declared_tree(); }

// Smaller buckets would overlap more, but each costs a round and some launches.
std::vector<int> Unit::choose_buckets(const Engine& engine, const std::vector<std::int64_t>& bytes) {
  constexpr std::int64_t kMostBuckets = 64;
  const std::int64_t least = engine.mesh_->network().threshold(engine.device().is_cpu() ? 1 << 20 : 25 << 20);
  const std::int64_t size = std::max(least, std::reduce(bytes.begin(), bytes.end()) / kMostBuckets);
  std::vector<int> buckets;
  std::int64_t filled = 0;
  int bucket = 0;
  for (const std::int64_t each : bytes) {
    // A small parameter, such as a bias, stays with the weight before it.
    if (engine.ranks() > 1 && filled >= size && each >= size / kMostBuckets) {
      ++bucket;
      filled = 0;
    }
    filled += each;
    buckets.push_back(bucket);
  }
  return buckets;
}

int Unit::most_shards(const std::vector<Unit>& units) {
  int shards = 1;
  for (const Unit& unit : units) {
    for (const ScheduledRef& group : unit.groups_)
      shards = std::max(shards, group->is_replicated() ? 1 : group->owners());
  }
  return shards;
}

void Unit::before_forward(std::uintptr_t tag) const {
  std::size_t begun = 0;
  try {
    for (; begun < groups_.size(); ++begun) scheduler_->before_forward(groups_[begun], tag);
  } catch (...) {
    while (begun > 0) scheduler_->abandon_forward(groups_[--begun], 0);
    throw;
  }
}

std::vector<at::Tensor> Unit::after_forward(std::vector<at::Tensor> outputs, bool more_follows) const {
  std::size_t open = groups_.size();
  try {
    // The gathered memory is about to be used for something else. The copy is part of the user's graph.
    for (at::Tensor& output : outputs) {
      const auto lends = [&](const ScheduledRef& group) { return group->shares_memory_with(output); };
      if (std::ranges::any_of(groups_, lends)) output = output.clone();
    }
    while (open > 0) scheduler_->after_forward(groups_[--open], outputs, more_follows);
  } catch (...) {
    while (open > 0) scheduler_->abandon_forward(groups_[--open], 0);
    throw;
  }
  return outputs;
}

void Unit::abandon_forward(std::uintptr_t tag) const {
  for (std::size_t open = groups_.size(); open > 0;) scheduler_->abandon_forward(groups_[--open], tag);
}

void Unit::start_gather() const {
  for (const ScheduledRef& group : groups_) scheduler_->gather(group, /*waits=*/false);
}

bool Unit::has_arrived() const {
  bool have_all = true;
  for_each_locked(groups_, [&](ScheduledGroup& group) { have_all = have_all && group.has_arrived(); });
  return have_all;
}

bool Unit::finish_gather() const {
  bool is_held = true;
  for_each_locked(groups_, [&](ScheduledGroup& group) {
    is_held = is_held && group.is_held() && group.residence() != Residence::Sharded;
    if (!is_held) return;
    group.mesh()->coordinator().wait_for({.purpose = Purpose::Gather, .subject = name()},
                                         [&] { group.finish_gather(); });
    group.show_gathered();
    group.watch_values();
    if (group.is_in_use()) return;
    group.show_outside_calls();
    group.watch_copies();
  });
  return is_held;
}

void Unit::gather() const {
  for (const ScheduledRef& group : groups_) scheduler_->gather(group, /*waits=*/true);
}

void Unit::release() const {
  for (const ScheduledRef& group : groups_) Scheduler::release(group);
}

// By this unit's group: theirs that lie on its mesh.
std::vector<std::vector<std::weak_ptr<ScheduledGroup>>> Unit::groups_to_prefetch(const std::vector<Unit>& units) const {
  std::vector<std::vector<std::weak_ptr<ScheduledGroup>>> lists(groups_.size());
  for (const Unit& unit : units) {
    bool has_any = false;
    for (const ScheduledRef& theirs : unit.groups_) {
      const auto ours = std::ranges::find_if(groups_, [&](auto& g) { return g->mesh() == theirs->mesh(); });
      if (ours == groups_.end()) continue;
      lists[ours - groups_.begin()].push_back(theirs);
      has_any = true;
    }
    if (!has_any)
      throw Error("unit '", name(), "' cannot prefetch '", unit.name(), "', which is on other ranks. Leave it out.");
  }
  return lists;
}

void Unit::set_forward_prefetch(const std::vector<Unit>& units) const {
  const auto lists = groups_to_prefetch(units);
  auto list = lists.begin();
  for_each_locked(groups_, [&](ScheduledGroup& group) { group.order().in_forward = *list++; });
}

void Unit::set_backward_prefetch(const std::vector<Unit>& units) const {
  const auto lists = groups_to_prefetch(units);
  auto list = lists.begin();
  for_each_locked(groups_, [&](ScheduledGroup& group) { group.order().in_backward = *list++; });
}

void Unit::start_reduce() const { reach_in_backward(/*leaves_exchanges_running=*/true); }

// A backward that reaches the unit and brings nothing.
void Unit::reach_in_backward(bool leaves_exchanges_running) const {
  if (groups_.front()->id() == kNoGroup) return;
  const c10::InferenceMode inference(false);
  const at::Tensor leaf = at::zeros({}).requires_grad_();
  leaf.register_hook([this, leaves_exchanges_running](const at::Tensor& /*gradient*/) {
    groups_.front()->gate()([] {});
    if (leaves_exchanges_running) scheduler_->leave_exchanges_running(groups_.front()->model());
  });
  leaf.backward();
}

void Unit::finish_reduce() const {
  for (const std::shared_ptr<Mesh>& mesh : groups_.front()->model().meshes) {
    const Mesh::Entry entry(*mesh);
    mesh->finish_exchanges();
    mesh->announce_gradients();
  }
}

void Unit::discard_kept_gradients() const { for_each_locked(groups_, isoshard::discard_kept_gradients); }

std::vector<std::size_t> Unit::kept_gradients() const {
  std::vector<std::size_t> positions;
  std::size_t first = 0;
  for_each_locked(groups_, [&](ScheduledGroup& group) {
    for (const std::size_t index : parameters_with_kept_gradients(group)) positions.push_back(first + index);
    first += group.parameters().size();
  });
  return positions;
}

std::vector<TermFingerprints> Unit::take_term_fingerprints() const {
  std::vector<TermFingerprints> all;
  for_each_locked(groups_, [&](ScheduledGroup& group) {
    for (const TermFingerprints& each : std::exchange(group.step().term_fingerprints, {})) all.push_back(each);
  });
  return all;
}

bool Unit::has_open_branch() const {
  bool has_any = false;
  for_each_locked(groups_, [&](ScheduledGroup& group) {
    for (const auto& parameter : group.parameters()) has_any = has_any || parameter->kept.has_open_branch();
  });
  return has_any;
}

void Unit::note_cleared_gradients(const std::vector<std::size_t>& parameters) const {
  std::size_t first = 0;
  for_each_locked(groups_, [&](ScheduledGroup& group) {
    std::vector<std::size_t> indices;
    for (const std::size_t position : parameters) {
      if (position >= first) indices.push_back(position - first);
    }
    isoshard::note_cleared_gradients(group, indices);
    first += group.parameters().size();
  });
}

void Unit::note_loaded() const { for_each_locked(groups_, std::mem_fn(&ScheduledGroup::forget_replica_check)); }

void Unit::note_step(bool has_ended) const {
  for_each_locked(groups_, [&](ScheduledGroup& group) { group.note_changes(/*are_from_step=*/has_ended); });
}

void Unit::let_go_of_shards() const {
  for_each_locked(groups_, [](ScheduledGroup& group) {
    for (const auto& parameter : group.parameters()) parameter->let_go_of_shard();
  });
}

bool Unit::widen_lookup(const at::Tensor& rows) const {
  bool is_found = false;
  for_each_locked(groups_, [&](ScheduledGroup& group) {
    const auto nodes = internals::entries_of(rows, 0);
    is_found = is_found || (!nodes.empty() && widen_lookups(group, {rows}, nodes.front().sequence));
  });
  return is_found;
}

at::Tensor Unit::lookup_sink(const at::Tensor& table) const {
  at::Tensor sink;
  for_each_locked(groups_, [&](ScheduledGroup& group) {
    for (const auto& parameter : group.parameters()) {
      if (parameter->is_computed_with(table)) sink = parameter->lookup_sink();
    }
  });
  return sink;
}

Behaviour Unit::behaviour() const { return groups_.front()->asked_behaviour(); }

void Unit::set_behaviour(const Behaviour& behaviour) const {
  for_each_locked(groups_, [&](ScheduledGroup& group) { group.set_behaviour(behaviour); });
}

Unit Unit::group(std::size_t index) const {
  if (index >= groups_.size()) throw Error("unit '", name(), "' has no group ", index, ". Count from 0.");
  return {scheduler_, {groups_[index]}};
}

const std::string& Unit::name() const { return groups_.front()->name(); }

UnitStats Unit::stats() const {
  UnitStats total;
  for (const ScheduledRef& group : groups_) {
    const UnitStats& own = group->stats();
    total.gathers += own.gathers;
    total.exchanges += own.exchanges;
    total.gathered_bytes += own.gathered_bytes;
    total.whole_bytes += group->whole_bytes();
    total.gather_bytes += own.gather_bytes;
    total.exchange_bytes += own.exchange_bytes;
    total.seconds_waiting_for_gathers += own.seconds_waiting_for_gathers;
    total.seconds_waiting_for_exchanges += own.seconds_waiting_for_exchanges;
  }
  return total;
}

bool reaches_a_unit(const std::vector<at::Tensor>& outputs) { return internals::reaches_our_hooks(outputs); }

at::Tensor lasting_alias(const at::Tensor& tensor) { return internals::alias_of_attached_memory(tensor); }

bool has_accumulator_hooks(const at::Tensor& leaf) { return internals::has_accumulator_hooks(leaf); }

}  // namespace isoshard
