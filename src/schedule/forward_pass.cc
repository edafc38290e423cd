#include "schedule/forward_pass.h"

#include <algorithm>
#include <utility>

#include "kernels/hash.h"
#include "unit/description.h"

namespace isoshard {
namespace {

bool should_compare_replicas(ParameterGroup& group) {
  group.note_changes(/*are_from_step=*/false);
  return group.doubt().is_due(/*cpu_waits=*/!group.device().is_cpu());
}

}  // namespace

ForwardPass::ForwardPass(ScheduledRef first, std::uint64_t number, bool spans_groups) : ForwardPass(*first->mesh()) {
  number_ = number;
  first_ = std::move(first);
  spans_groups_ = spans_groups;
}

void ForwardPass::finish() {
  const ScheduledRef first = first_;
  note_successor(nullptr);
  if (opener_ && std::exchange(opener_->order().path, path_) != path_) is_repeatable_ = false;
  end();
  // Without this round, a rank that skipped the last group would leave the others waiting for it.
  try {
    if (opener_) coordinator_.close_forward(pass_, *first, is_repeatable_);
    check_uploads();
  } catch (...) {
    release_own_copies();
    throw;
  }
}

void ForwardPass::abandon() {
  if (opener_) {
    coordinator_.forget_uses();
    opener_->order().path = 0;
  }
  coordinator_.abandon(pass_);
  end();
  release_own_copies();
}

// A rank that left the replay has sent zeros, and an earlier forward's backward must not compute with those.
void ForwardPass::release_own_copies() const {
  for (const ScheduledRef& group : coordinator_.groups()) {
    if (pass_ == 0 || !group->was_gathered_in(number_) || group->is_in_use()) continue;
    group->release();
    group->drop_post_forward_shard();
  }
}

// The CPU waits for each upload only while it must expect a write to those shards before the pass ends.
Waiter ForwardPass::note_upload(const ScheduledRef& group) {
  if (!group->is_offloaded() || !spans_groups_) return group->waiter();
  const bool stays_unchanged = group->late_writes() == LateWrites::Absent && !group->trust().is_lost();
  if (!uploads_.contains(group) || !group->was_gathered_in(number_)) {
    uploads_[group] = {group->count_changes(), stays_unchanged ? Waiter::Stream : Waiter::Cpu};
  }
  return uploads_[group].waiter;
}

void ForwardPass::check_uploads() const {
  ScheduledRef spoiled;
  for (const auto& [group, upload] : uploads_) {
    const bool has_changed = group->count_changes() != upload.changes;
    if (group->late_writes() != LateWrites::Present) {
      group->late_writes() = has_changed ? LateWrites::Present : LateWrites::Absent;
    }
    if (has_changed && upload.waiter == Waiter::Stream && group->was_gathered_in(number_)) spoiled = group;
  }
  if (!spoiled) return;
  throw Error("the offloaded shards of unit '", spoiled->name(), "' changed during the model's forward, while the ",
              "device may still have been reading them. Change them after the forward, or from the first forward on.");
}

void ForwardPass::end() {
  drop_prefetch();
  if (!uploads_.empty()) mesh_.wait_on_cpu_for_gathers();
  first_.reset();
  last_gathered_.reset();
}

bool ForwardPass::is_fresh(const ScheduledGroup& group) const {
  if (group.residence() != Residence::Gathered) return false;
  // Between its calls a replicated unit shows plain parameters, whose `.data` hides writes, and casting again is cheap.
  const bool is_reusable = !group.is_replicated() || group.has_written_parameter();
  return group.is_held() || (is_reusable && first_ && group.was_gathered_in(number_));
}

void ForwardPass::gather(const ScheduledRef& group, bool records_graph) {
  start_gather(group, records_graph);
  const bool keeps_post_forward_shard = std::exchange(keeps_post_forward_shard_, false);
  if (group->residence() != Residence::Gathering) return;
  coordinator_.wait_for({.purpose = Purpose::Gather, .subject = group->name()},
                        [&] { group->finish_gather(keeps_post_forward_shard); });
  prefetched_.erase(group);
}

void ForwardPass::start_gather(const ScheduledRef& group, bool records_graph) {
  keeps_post_forward_shard_ = false;
  // A call, or a backward on another thread, is computing with this very memory.
  if (group->is_running() || (group->is_in_use() && group->residence() != Residence::Sharded)) return;
  coordinator_.store_writes(*group);
  if (group->residence() == Residence::Gathered && !is_fresh(*group)) group->release();
  const bool was_prefetched = group->residence() == Residence::Gathering;
  const bool was_on_trial = first_ && group->trust().end_watch(number_);
  // Describing an assembled parameter quantizes it anew, which is too dear to do twice.
  if (was_prefetched && group->has_assembled_parameter()) {
    group->follow_freezing();
  } else {
    group->refresh();
  }
  const bool was_watched = was_prefetched || was_on_trial;
  const bool is_stale = (was_watched || group->residence() == Residence::Gathered) && group->is_stale();
  if (is_stale) group->release();
  if (was_on_trial || is_stale) is_repeatable_ = false;
  if (group == first_) begin_trials();
  // One rank may evaluate a replicated model alone, with weights of its own.
  const bool is_collective = first_ && group->id() != kNoGroup && (records_graph || !group->is_replicated());
  if (is_collective && should_compare_replicas(*group)) coordinator_.note_doubt(group->id());
  if (group->residence() == Residence::Gathered) return;

  // One rank may evaluate a replicated model that the others have never run.
  if (group->id() == kNoGroup && (records_graph || !group->is_replicated())) coordinator_.enrol({group});
  if (group->is_replicated()) {
    group->start_gather(mesh_.start_all_gather(*group));
  } else {
    ask_for_shards(group, records_graph, was_watched, /*was_stale=*/was_watched && is_stale);
  }
  group->note_gathered_in(number_);
}

// A first forward has no order to prefetch by, and holds a round for each group anyway. So it serves as their trial.
void ForwardPass::begin_trials() {
  if (!spans_groups_ || !first_->trust().is_untried()) return;
  first_->trust().begin_trial(0);
  for (const ScheduledRef& group : coordinator_.groups()) {
    if (!group->is_related_to(*first_) || group->is_replicated()) continue;
    if (group->residence() != Residence::Sharded || !group->trust().is_untried()) continue;
    group->trust().begin_trial(number_);
    group->watch_values(/*may_wait=*/true);
  }
}

std::vector<GatherRequest> ForwardPass::choose_prefetch(const ScheduledRef& group) {
  std::vector<GatherRequest> requests;
  const auto ask_for = [&](const ScheduledRef& next) {
    if (!next || next == group || next->is_replicated() || !next->is_related_to(*first_)) return false;
    if (is_fresh(*next) || next->is_in_use() || next->residence() == Residence::Gathering) return false;
    const auto is_it = [&](const GatherRequest& request) { return request.id == next->id(); };
    if (next->trust().is_lost() || std::ranges::any_of(requests, is_it)) return false;
    coordinator_.store_writes(*next);
    next->release();
    next->refresh();
    requests.push_back(gather_request_for(*next));
    return true;
  };
  if (!first_) return {};
  const PrefetchOrder& order = group->order();
  for (const auto& named : order.in_forward) ask_for(named.lock());
  Lookahead lookahead(mesh_.network());
  ScheduledRef next = order.in_forward.empty() ? order.successor.lock() : nullptr;
  while (next && lookahead.takes(*next) && ask_for(next)) next = next->order().successor.lock();
  return requests;
}

// The ranks agreed on the group when they prefetched it. A later round is sure to come, and checks the order.
bool ForwardPass::needs_no_round(const ScheduledRef& group) const {
  const bool is_plain = group->order().in_forward.empty() && group->behaviour().shards_after_forward == 0;
  const bool more_are_fetched = prefetched_.size() > 1;
  const bool is_trusted = group->trust().is_trusted() && !must_compare_replicas(*group);
  return opener_ && is_plain && more_are_fetched && is_trusted && group->residence() == Residence::Gathering;
}

// Not in a gather outside a forward, which may come before the weights are initialised.
bool ForwardPass::must_compare_replicas(const ScheduledGroup& group) const {
  return first_ && group.replicas() > 1 && !group.were_replicas_compared();
}

void ForwardPass::note_successor(const ScheduledRef& group) {
  if (!first_ || group == last_gathered_) return;
  if (last_gathered_) last_gathered_->order().successor = group;
  last_gathered_ = group;
  path_ = mix_into(path_, group ? group->id() : kNoGroup);
}

void ForwardPass::ask_for_shards(const ScheduledRef& group, bool records_graph, bool was_watched, bool was_stale) {
  note_successor(group);
  // After a wrong guess, what else was fetched is probably of no use either.
  if (!prefetched_.contains(group)) drop_prefetch();
  if (first_) prefetched_.insert(group);  // So that a failed round drops it.
  if (needs_no_round(group)) return coordinator_.note_use(group->id());

  const bool compares_replicas = must_compare_replicas(*group);
  const bool reshards_in_part = group->behaviour().shards_after_forward > 0 && mesh_.network().works_in_background();
  const Request request{.purpose = Purpose::Gather,
                        .subject = group->name(),
                        .needed = gather_request_for(*group),
                        .is_on_its_way = group->residence() == Residence::Gathering,
                        .was_watched = was_watched,
                        .was_stale = was_stale,
                        .wants_post_forward_shard = reshards_in_part && records_graph,
                        .prefetch = choose_prefetch(group),
                        .shards = compares_replicas ? group->fingerprint_shards() : std::vector<std::uint64_t>()};
  const bool opens = spans_groups_ && !opener_;
  const Round round =
      coordinator_.meet(request, opens ? std::optional(Opening{std::uint64_t(group->id()) + 1}) : std::nullopt);
  if (opens) pass_ = coordinator_.current_pass();
  if (!all_need_the_same(*round)) coordinator_.explain_mismatch(*group, request);
  require_same_replicas(*group, round->map(std::mem_fn(&Request::shards)), "replicas start from different weights.",
                        "Build the model with the same seed on every rank, or load the same weights on all.");
  if (compares_replicas) group->note_replicas_compared();
  if (opens) opener_ = group;

  const auto all = [&](bool Request::*flag) { return round->all(std::mem_fn(flag)); };
  const bool was_stale_on_any = round->find(std::mem_fn(&Request::was_stale)) != nullptr;
  group->trust().judge(all(&Request::was_watched), was_stale_on_any);
  if (compares_replicas || round->runs().size() > 1) is_repeatable_ = false;
  keeps_post_forward_shard_ = all(&Request::wants_post_forward_shard);
  const auto start = [&](const ScheduledRef& wanted) {
    wanted->drop_post_forward_shard();
    wanted->start_gather(mesh_.start_all_gather(*wanted, note_upload(wanted)));
  };
  coordinator_.carry_out(request, [&] {
    if (!all(&Request::is_on_its_way)) start(group);
    for (const GroupId id : agreed_prefetch(*round)) {
      const ScheduledRef next = coordinator_.group(id);
      start(next);
      prefetched_.insert(next);
      next->watch_values();
    }
  });
}

void ForwardPass::drop_prefetch() {
  for (const ScheduledRef& group : std::exchange(prefetched_, {})) {
    if (group->residence() == Residence::Gathering) group->release();
  }
}

}  // namespace isoshard
