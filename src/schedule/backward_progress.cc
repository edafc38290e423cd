#include "schedule/backward_progress.h"

#include <algorithm>
#include <tuple>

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

}  // namespace isoshard
