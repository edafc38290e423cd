#include "schedule/forward_pass.h"

#include <algorithm>
#include <utility>

#include "schedule/prefetch.h"

namespace isoshard {

namespace {

void require_same_replicas(const ParameterGroup& unit, const std::vector<Request>& requests) {
  for (std::size_t rank = unit.owners(); rank < requests.size(); ++rank) {
    const std::vector<std::uint64_t>& first = requests[rank % unit.owners()].shards;
    const std::vector<std::uint64_t>& other = requests[rank].shards;
    if (first == other || first.size() != other.size()) continue;
    const auto index = std::mismatch(first.begin(), first.end(), other.begin()).first - first.begin();
    throw Error("replicas start from different weights. In unit '", unit.name, "', '", unit.parameters()[index]->name(),
                "' differs between rank ", rank % unit.owners(), " and rank ", rank,
                ". Build the model with the same seed on every rank, or load the same weights on all.");
  }
}

}  // namespace

void ForwardPass::finish() {
  const GroupRef root = root_;
  if (last_gathered_) last_gathered_->schedule.successor.reset();
  end();
  // Without this round, a rank that skipped the last unit would leave the others waiting for it.
  if (root && ranks_met_at_root_ && root->schedule.has_nested_units) {
    coordinator_.meet({.purpose = Purpose::EndForward, .subject = root->name, .needed = {root->schedule.id}});
  }
}

void ForwardPass::abandon() {
  if (ranks_met_at_root_) coordinator_.forget_uses();
  end();
}

void ForwardPass::end() {
  drop_prefetch();
  root_.reset();
  last_gathered_.reset();
}

bool ForwardPass::is_fresh(const ParameterGroup& unit) const {
  if (unit.residence() != Residence::Gathered) return false;
  // Between its calls a replicated unit shows plain parameters, whose `.data` hides writes, and casting again is cheap.
  const bool is_reusable = !unit.is_replicated() || unit.has_written_parameter();
  return unit.schedule.is_held || (is_reusable && root_ && unit.schedule.gathered_in_forward == number_);
}

void ForwardPass::gather(const GroupRef& unit, bool records_graph) {
  if (unit->schedule.running_calls > 0) return;
  // A backward on another thread is computing with this very memory.
  if (unit->is_in_use() && unit->residence() != Residence::Sharded) {
    coordinator_.wait_for({.purpose = Purpose::Gather, .subject = unit->name}, [&] { unit->finish_gather(); });
    return;
  }
  coordinator_.store_writes(*unit);
  if (unit->residence() == Residence::Gathered && !is_fresh(*unit)) unit->release();
  const bool was_prefetched = unit->residence() == Residence::Gathering;
  const bool was_on_trial = root_ && std::exchange(unit->schedule.watched_in_forward, 0) == number_;
  // Describing an assembled parameter quantizes it anew, which is too dear to do twice.
  if (was_prefetched && unit->has_assembled_parameter()) {
    unit->follow_freezing();
  } else {
    unit->refresh();
  }
  const bool was_watched = was_prefetched || was_on_trial;
  const bool is_stale = (was_watched || unit->residence() == Residence::Gathered) && unit->is_stale();
  if (is_stale) unit->release();
  if (unit == root_) begin_trials();
  if (unit->residence() == Residence::Gathered) return;

  if (unit->schedule.id == kNoGroup) coordinator_.enrol({unit});
  if (unit->is_replicated()) {
    unit->start_gather(coordinator_.start_all_gather(*unit));
    unit->finish_gather();
  } else {
    gather_shards(unit, records_graph, was_watched, /*was_stale=*/was_watched && is_stale);
  }
  unit->schedule.gathered_in_forward = number_;
}

// A first forward has no order to prefetch by, and holds a round for each unit anyway. So it serves as their trial.
void ForwardPass::begin_trials() {
  if (!root_->schedule.has_nested_units || root_->schedule.prefetching != Prefetching::Untried) return;
  root_->schedule.prefetching = Prefetching::OnTrial;
  for (const GroupRef& unit : coordinator_.units()) {
    if (unit == root_ || unit->schedule.model != root_->schedule.model || unit->is_replicated()) continue;
    if (unit->residence() != Residence::Sharded || unit->schedule.prefetching != Prefetching::Untried) continue;
    unit->schedule.prefetching = Prefetching::OnTrial;
    unit->schedule.watched_in_forward = number_;
    unit->watch_values();
  }
}

std::vector<GatherRequest> ForwardPass::choose_prefetch(const GroupRef& unit) {
  std::vector<GatherRequest> requests;
  const auto ask_for = [&](const GroupRef& next) {
    if (!next || next == unit || next->is_replicated() || next->schedule.model != root_->schedule.model) return false;
    if (is_fresh(*next) || next->is_in_use() || next->residence() == Residence::Gathering) return false;
    if (next->schedule.prefetching == Prefetching::Never) return false;
    if (std::any_of(requests.begin(), requests.end(),
                    [&](const GatherRequest& w) { return w.unit == next->schedule.id; }))
      return false;
    coordinator_.store_writes(*next);
    next->release();
    next->refresh();
    requests.push_back(gather_request_for(*next));
    return true;
  };
  if (!root_) return {};
  const Schedule& schedule = unit->schedule;
  for (const auto& named : schedule.forward_prefetch) ask_for(named.lock());
  Lookahead lookahead(coordinator_.transport());
  GroupRef next = schedule.forward_prefetch.empty() ? schedule.successor.lock() : nullptr;
  while (next && lookahead.takes(*next) && ask_for(next)) next = next->schedule.successor.lock();
  return requests;
}

// The ranks agreed on the unit when they prefetched it. A later round is sure to come, and checks the order.
bool ForwardPass::needs_no_round(const GroupRef& unit) const {
  const bool is_plain = unit->schedule.forward_prefetch.empty() && unit->behaviour().team_after_forward == 0;
  const bool more_are_fetched = prefetched_.size() > 1;
  const bool is_trusted = unit->schedule.prefetching == Prefetching::Trusted && !must_compare_replicas(*unit);
  return ranks_met_at_root_ && is_plain && more_are_fetched && is_trusted && unit->residence() == Residence::Gathering;
}

// Not in a gather outside a forward, which may come before the weights are initialised.
bool ForwardPass::must_compare_replicas(const ParameterGroup& unit) const {
  return root_ && unit.replicas() > 1 && unit.schedule.replicas_compared_at != unit.count_replacements();
}

void ForwardPass::gather_shards(const GroupRef& unit, bool records_graph, bool was_watched, bool was_stale) {
  if (root_ && last_gathered_) last_gathered_->schedule.successor = unit;
  if (root_) last_gathered_ = unit;
  // After a wrong guess, what else was fetched is probably of no use either.
  if (!prefetched_.contains(unit)) drop_prefetch();
  prefetched_.insert(unit);  // So that a failed round drops it.
  if (needs_no_round(unit)) {
    coordinator_.note_use(unit->schedule.id);
    coordinator_.wait_for({.purpose = Purpose::Gather, .subject = unit->name}, [&] { unit->finish_gather(); });
    prefetched_.erase(unit);
    return;
  }
  const bool compares_replicas = must_compare_replicas(*unit);
  const Request request{.purpose = Purpose::Gather,
                        .subject = unit->name,
                        .needed = gather_request_for(*unit),
                        .is_on_its_way = unit->residence() == Residence::Gathering,
                        .was_watched = was_watched,
                        .was_stale = was_stale,
                        .records_graph = records_graph,
                        .prefetch = choose_prefetch(unit),
                        .shards = compares_replicas ? unit->fingerprint_shards() : std::vector<std::uint64_t>()};
  const std::vector<Request> requests = coordinator_.meet(request);
  if (!all_need_the_same(requests)) coordinator_.explain_mismatch(*unit, request);
  require_same_replicas(*unit, requests);
  if (compares_replicas) unit->schedule.replicas_compared_at = unit->count_replacements();
  ranks_met_at_root_ = ranks_met_at_root_ || unit == root_;

  Communicator& transport = coordinator_.transport();
  const auto all = [&](bool Request::*flag) {
    return std::all_of(requests.begin(), requests.end(), std::mem_fn(flag));
  };
  if (std::any_of(requests.begin(), requests.end(), std::mem_fn(&Request::was_stale))) {
    unit->schedule.prefetching = Prefetching::Never;
  } else if (all(&Request::was_watched) && unit->schedule.prefetching != Prefetching::Never) {
    unit->schedule.prefetching = Prefetching::Trusted;
  }
  const auto start = [&](const GroupRef& wanted) {
    wanted->drop_team_copy();
    wanted->start_gather(coordinator_.start_all_gather(*wanted));
    prefetched_.insert(wanted);
  };
  coordinator_.carry_out(request, [&] {
    if (!all(&Request::is_on_its_way)) start(unit);
    for (const GroupId id : agreed_prefetch(requests)) {
      start(coordinator_.unit(id));
      coordinator_.unit(id)->watch_values();
    }
  });
  coordinator_.wait_for(request, [&] {
    const bool has_teams = unit->behaviour().team_after_forward > 0 && transport.works_in_background();
    unit->finish_gather(/*keeps_team_copy=*/has_teams && all(&Request::records_graph));
    prefetched_.erase(unit);
  });
}

void ForwardPass::drop_prefetch() {
  for (const GroupRef& unit : std::exchange(prefetched_, {})) {
    if (unit->residence() == Residence::Gathering) unit->release();
  }
}

}  // namespace isoshard
