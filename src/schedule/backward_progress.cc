#include "schedule/backward_progress.h"

#include <algorithm>
#include <bit>
#include <tuple>
#include <unordered_set>

#include "kernels/hash.h"
#include "schedule/tree_places.h"
#include "unit/gradients.h"

namespace isoshard {

using internals::GraphTask;

BackwardProgress::BackwardProgress(std::deque<Call>& calls,
                                   const std::function<void(internals::Node&, const Call&)>& hook) {
  update();
  const std::vector<GraphTask::Entry> nodes = task_.nodes();
  const auto precedes_end = [](const GraphTask::Entry& node, const Call& call) {
    return std::tie(node.thread, node.sequence) < std::tie(call.thread, call.end);
  };
  std::erase_if(calls, [&](const Call& call) {
    const ScheduledRef group = call.group.lock();
    if (!group) return true;
    const auto past = std::lower_bound(nodes.begin(), nodes.end(), call, precedes_end);
    if (past == nodes.begin()) return false;
    const GraphTask::Entry& first = *std::prev(past);
    if (first.thread != call.thread || first.sequence < call.begin) return false;

    need_until(group, call.begin);
    boundaries_.push_back({call.begin, group->id(), 0});
    boundaries_.push_back({std::min(first.sequence, position_), group->id(), 1});
    if (first.sequence < position_) {
      visits_.push_back({first.sequence, group});
      if (first.sequence != call.hooked) hook(*first.node, call);
    } else if (call.begin <= position_) {
      entered_at_start_.push_back(group);
    }
    return !task_.keeps_graph();
  });
  std::sort(visits_.begin(), visits_.end(), [](const Visit& a, const Visit& b) { return a.first_node < b.first_node; });
}

// A nested backward numbers its nodes later than all of the outer one's, and runs within one of them.
void BackwardProgress::update() {
  if (task_.is_current()) position_ = std::min(position_, GraphTask::running());
}

void BackwardProgress::need_until(const ScheduledRef& group, internals::Sequence sequence) {
  const auto entry = needed_until_.try_emplace(group.get(), sequence).first;
  entry->second = std::min({entry->second, sequence, position_});
}

bool BackwardProgress::has_passed(const ParameterGroup& group) const {
  const auto entry = needed_until_.find(&group);
  return (entry == needed_until_.end() || position_ < entry->second) && !awaits_gradients(group, task_);
}

void BackwardProgress::look_ahead(const ParameterGroup* current,
                                  const std::function<bool(const ScheduledRef&)>& visit) {
  while (!visits_.empty() && (visits_.back().first_node > position_ || visits_.back().group.get() == current)) {
    visits_.pop_back();
  }
  auto next = visits_.rbegin();
  while (next != visits_.rend() && visit(next->group)) ++next;
}

BackwardOutlook::BackwardOutlook(BackwardProgress& progress, const std::vector<ScheduledRef>& groups) {
  const internals::GraphTask::Feeds feeds = progress.task().feeds();
  std::vector<BackwardProgress::CallBoundary> boundaries = progress.take_boundaries();
  std::unordered_set<const Model*> models;
  std::unordered_set<GroupId> called;
  for (const auto& boundary : boundaries) called.insert(boundary.group);
  for (const ScheduledRef& group : groups) {
    internals::Sequence last_to_run = internals::kUnordered;
    const bool has_gradients = has_gradients_to_exchange(*group) || has_branch_to_end(*group);
    for (const auto& parameter : group->parameters()) {
      const GradientTaps::Outlook outlook = parameter->taps().outlook(progress.task(), feeds);
      const KeptGradient& kept = parameter->kept;
      if (outlook.ways == 0 && !has_gradients) continue;
      // Rounded up, so that batches of different lengths look alike.
      const std::uint64_t lookups = outlook.lookup_rows == 0 ? 0 : std::bit_ceil<std::uint64_t>(outlook.lookup_rows);
      if (outlook.ways != 0) lookups_[parameter.get()] = static_cast<std::int64_t>(lookups);
      last_to_run = std::min(last_to_run, outlook.last_to_run);
      for (const std::uint64_t word : std::initializer_list<std::uint64_t>{
               std::uint64_t(group->id()), std::uint64_t(&parameter - group->parameters().data()), outlook.ways,
               lookups, kept.has_local_sum(), kept.for_replicas.defined(), parameter->has_assigned_gradient(),
               kept.count_submitted()}) {
        add(word);
      }
      for (const auto& [backward, branch] : kept.branches) {
        if (!branch.sums.empty()) add(backward);
      }
    }
    if (last_to_run != internals::kUnordered) boundaries.push_back({last_to_run, group->id(), 2});
    if (has_gradients || last_to_run != internals::kUnordered || called.contains(group->id()) ||
        group->calls_to_recompute() > 0 || group->step().has_joined()) {
      models.insert(&group->model());
    }
  }
  for (const ScheduledRef& group : groups) {
    if (models.contains(&group->model())) add_settings(*group);
  }
  std::sort(boundaries.begin(), boundaries.end());
  for (const auto& boundary : boundaries) add(boundary.group * 3 + boundary.kind);
}

void BackwardOutlook::add(std::uint64_t word) { signature_ = mix_into(signature_, word); }

void BackwardOutlook::add_settings(ScheduledGroup& group) {
  const Behaviour& behaviour = group.behaviour();
  for (const bool flag : {behaviour.reshard_after_backward, behaviour.gather_in_backward, behaviour.sync_gradients,
                          group.is_asked_to_wait(), group.step().is_filler(), group.step().has_joined(),
                          group.has_post_forward_shard(), group.is_running(), group.step().micro_batch().flushes_branch,
                          group.arrivals().is_trusted(), group.arrivals().are_nested()}) {
    add(flag ? 1 : 0);
  }
  if (group.step().progress() != nullptr) {
    const TreePlace place = tree_place_of(group, kLastWave);
    for (const std::int64_t word : {place.first, place.branch, std::int64_t{place.team}, std::int64_t{place.backward}})
      add(word);
    add(place.ends_branch ? 1 : 0);
  }
  add(group.id());
  add(group.signature());
  add(static_cast<std::uint64_t>(group.residence()));
  add(group.calls_to_recompute());
  if (behaviour.sync_gradients) add(foresee_existing(group));
  for (const auto& named : group.order().in_backward) {
    if (const ScheduledRef next = named.lock()) add(next->id());
  }
}

}  // namespace isoshard
