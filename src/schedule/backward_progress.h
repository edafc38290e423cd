// How far one rank's backward has come, and so which units it is done with.
//
// Autograd runs nodes in the reverse of the order in which the forward made them. A unit is therefore finished once
// the backward has passed the start of its earliest call. That needs no node on the group's inputs, which would change
// the order in which their gradients are summed, and it holds for frozen units and unused parameters alike.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <unordered_map>
#include <utility>
#include <vector>

#include "autograd/torch_internals.h"
#include "schedule/scheduled_group.h"

namespace isoshard {

// One forward of one unit, as the stretch of autograd nodes that it made.
struct Call {
  std::weak_ptr<ScheduledGroup> group;
  std::uint64_t thread = 0;
  internals::Sequence begin = 0;
  internals::Sequence end = 0;

  // The latest node that gathers the unit before it runs.
  internals::Sequence hooked = internals::kUnordered;
};

class BackwardProgress {
 public:
  // Finds which of the calls this backward goes through, and removes those that it uses up. Where it will enter a
  // call by a node that is not an output (a loss left on the module, say), `hook` is given that node.
  BackwardProgress(std::deque<Call>& calls, const std::function<void(internals::Node&, const Call&)>& hook);

  const internals::GraphTask& task() const { return task_; }

  // The points at which the backward enters and leaves each call, in no order.
  struct CallBoundary {
    internals::Sequence sequence;
    GroupId group;
    int kind;

    auto operator<=>(const CallBoundary&) const = default;  // NOLINT(modernize-use-nullptr): it has no pointer.
  };
  std::vector<CallBoundary> take_boundaries() { return std::exchange(boundaries_, {}); }

  // Notes the node that autograd is running.
  void update();

  // The unit is needed until the backward has passed both `sequence` and the node that is running.
  void need_until(const ScheduledRef& group, internals::Sequence sequence);

  // False in a nested backward.
  bool is_current() const { return task_.is_current(); }

  bool has_passed(const ParameterGroup& group) const;

  // Units whose calls the backward was already inside when this object was made.
  std::vector<ScheduledRef> take_entered_at_start() { return std::exchange(entered_at_start_, {}); }

  // Visits the units that the backward will reach after `current`, in order, for as long as `visit` returns true.
  void look_ahead(const ParameterGroup* current, const std::function<bool(const ScheduledRef&)>& visit);

 private:
  struct Visit {
    internals::Sequence first_node;
    ScheduledRef group;
  };

  internals::GraphTask task_;
  internals::Sequence position_ = internals::kUnordered;
  std::unordered_map<const ParameterGroup*, internals::Sequence> needed_until_;
  std::vector<Visit> visits_;  // The next is last.
  std::vector<CallBoundary> boundaries_;
  std::vector<ScheduledRef> entered_at_start_;
};

// What can be told of a backward from its graph, before any of it has run.
class BackwardOutlook {
 public:
  // `groups` are all of one mesh's.
  BackwardOutlook(BackwardProgress& progress, const std::vector<ScheduledRef>& groups);

  // Backwards with the same one send the same requests, unless something that the graph hides is different: a nested
  // backward, or a custom function that returns no gradient.
  std::uint64_t signature() const { return signature_; }

  bool reaches(const Parameter& parameter) const { return lookups_.contains(&parameter); }
  // At least as many as the rows that its lookups touch, or zero if that is not known.
  std::int64_t lookups_of(const Parameter& parameter) const { return reaches(parameter) ? lookups_.at(&parameter) : 0; }

 private:
  void add(std::uint64_t word);
  void add_settings(ScheduledGroup& group);

  std::uint64_t signature_ = 1;
  std::unordered_map<const Parameter*, std::int64_t> lookups_;
};

}  // namespace isoshard
