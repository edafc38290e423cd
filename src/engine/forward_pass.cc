#include "engine/forward_pass.h"

#include <algorithm>
#include <utility>

#include "engine/lookahead.h"

namespace isoshard {

void ForwardPass::begin(const UnitRef& root) {
  ++number_;
  root_ = root;
  ranks_met_at_root_ = false;
}

void ForwardPass::finish() {
  const UnitRef root = root_;
  if (last_gathered_) last_gathered_->schedule.successor.reset();
  end();
  // Without this round, a rank that skipped the last unit would leave the others waiting for it.
  if (ranks_met_at_root_ && root->schedule.has_nested_units) {
    coordinator_.meet({.purpose = Purpose::EndForward, .subject = root->name, .needed = {root->schedule.id}});
  }
}

void ForwardPass::abandon() {
  coordinator_.forget_uses();
  end();
}

void ForwardPass::end() {
  drop_prefetch();
  root_.reset();
  last_gathered_.reset();
}

bool ForwardPass::is_fresh(const UnitState& unit) const {
  return unit.residence() == Residence::Gathered &&
         (unit.schedule.is_held || (root_ && unit.schedule.gathered_in_forward == number_));
}

void ForwardPass::gather(const UnitRef& unit, bool records_graph) {
  unit->require_unwritten();
  if (unit->schedule.running_calls > 0) return;
  if (unit->residence() == Residence::Gathered && !is_fresh(*unit)) unit->release();
  if (unit->residence() != Residence::Gathering) unit->refresh();
  if (unit->residence() == Residence::Gathered) return;

  if (unit->schedule.id == kNoUnit) coordinator_.enrol({unit});
  if (unit->is_replicated()) {
    unit->start_gather(coordinator_.publish(*unit));
    unit->finish_gather();
  } else {
    gather_shards(unit, records_graph);
  }
  unit->schedule.gathered_in_forward = root_ ? number_ : 0;
}

std::vector<Wish> ForwardPass::choose_prefetch(const UnitRef& unit) {
  std::vector<Wish> wishes;
  const auto wish = [&](const UnitRef& next) {
    if (!next || next == unit || next->is_replicated() || next->schedule.model != root_->schedule.model) return false;
    if (is_fresh(*next) || next->residence() == Residence::Gathering) return false;
    if (std::any_of(wishes.begin(), wishes.end(), [&](const Wish& w) { return w.unit == next->schedule.id; }))
      return false;
    next->require_unwritten();
    next->release();
    next->refresh();
    wishes.push_back(wish_for(*next));
    return true;
  };
  if (!root_) return {};
  const Schedule& schedule = unit->schedule;
  for (const auto& named : schedule.forward_prefetch) wish(named.lock());
  Lookahead lookahead(coordinator_.transport());
  UnitRef next = schedule.forward_prefetch.empty() ? schedule.successor.lock() : nullptr;
  while (next && lookahead.takes(*next) && wish(next)) next = next->schedule.successor.lock();
  return wishes;
}

// The ranks agreed on the unit when they prefetched it. A later round is sure to come, and checks the order.
bool ForwardPass::needs_no_round(const UnitRef& unit) const {
  const bool is_plain = unit->schedule.forward_prefetch.empty() && unit->behaviour().team_after_forward == 0;
  const bool more_are_fetched = prefetched_.size() > 1;
  return ranks_met_at_root_ && is_plain && more_are_fetched && unit->residence() == Residence::Gathering;
}

void ForwardPass::gather_shards(const UnitRef& unit, bool records_graph) {
  if (root_ && last_gathered_) last_gathered_->schedule.successor = unit;
  if (root_) last_gathered_ = unit;
  // After a wrong guess, what else was fetched is probably of no use either.
  if (!prefetched_.contains(unit)) drop_prefetch();
  prefetched_.insert(unit);  // So that a failed round drops it.
  if (needs_no_round(unit)) {
    coordinator_.note_use(unit->schedule.id);
    coordinator_.carry_out({.purpose = Purpose::Gather, .subject = unit->name}, [&] { unit->finish_gather(); });
    prefetched_.erase(unit);
    return;
  }
  const Request request{.purpose = Purpose::Gather,
                        .subject = unit->name,
                        .needed = wish_for(*unit),
                        .is_on_its_way = unit->residence() == Residence::Gathering,
                        .records_graph = records_graph,
                        .prefetch = choose_prefetch(unit)};
  const std::vector<Request> requests = coordinator_.meet(request);
  if (!all_need_the_same(requests)) coordinator_.explain_mismatch(*unit, request);
  ranks_met_at_root_ = ranks_met_at_root_ || unit == root_;

  Transport& transport = coordinator_.transport();
  const auto all = [&](bool Request::*flag) {
    return std::all_of(requests.begin(), requests.end(), std::mem_fn(flag));
  };
  const auto start = [&](const UnitRef& wanted) {
    wanted->drop_team_copy();
    wanted->start_gather(coordinator_.publish(*wanted));
    prefetched_.insert(wanted);
  };
  coordinator_.carry_out(request, [&] {
    if (!all(&Request::is_on_its_way)) start(unit);
    for (const UnitId id : agreed_prefetch(requests)) start(coordinator_.unit(id));
    const bool has_teams = unit->behaviour().team_after_forward > 0 && transport.works_in_background();
    unit->finish_gather(/*keeps_team_copy=*/has_teams && all(&Request::records_graph));
    prefetched_.erase(unit);
  });
}

void ForwardPass::drop_prefetch() {
  for (const UnitRef& unit : std::exchange(prefetched_, {})) {
    if (unit->residence() == Residence::Gathering) unit->release();
  }
}

}  // namespace isoshard
