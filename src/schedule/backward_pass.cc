#include "schedule/backward_pass.h"

#include <ATen/core/functional.h>
#include <ATen/ops/empty.h>
#include <c10/util/StringUtil.h>

#include <algorithm>

#include "isoshard/error.h"
#include "kernels/hash.h"
#include "reduce/direct.h"
#include "schedule/tree_places.h"

namespace isoshard {
namespace {

bool all_at(const Requests& requests, BackwardStage stage) {
  return requests.all([&](const Request& request) { return request.stage == stage; });
}

void require_all_can_share(const Requests& requests) {
  const auto* sharer = requests.find([](const Request& r) { return r.stage == BackwardStage::Sharing; });
  if (sharer == nullptr) return;
  const auto* other = requests.find([&](const Request& r) {
    return r.stage != BackwardStage::Running &&
           (r.stage != BackwardStage::Sharing || r.subject != sharer->value.subject);
  });
  if (other == nullptr) return;
  throw Error("ranks are out of step. Rank ", sharer->first, " is in ", sharer->value.subject,
              " during a backward, and rank ", other->first, " has gone past it. Call it on every rank.");
}

// Without this, a rank that tries a failed backward again would join what is left of the others' first try.
void require_same_backward(const Requests& requests) {
  const auto [behind, ahead] = std::ranges::minmax_element(
      requests.runs(), [](auto& a, auto& b) { return a.value.earlier_rounds < b.value.earlier_rounds; });
  if (behind->value.earlier_rounds == ahead->value.earlier_rounds) return;
  throw Error("ranks are out of step. Rank ", behind->first, " has begun a new backward, and rank ", ahead->first,
              " is part way through one, so a backward failed on some ranks only. ",
              "Call zero_grad on every rank, and repeat the step on all of them.");
}

}  // namespace

BackwardPass::BackwardPass(std::shared_ptr<Mesh> mesh, BackwardProgress progress)
    : mesh_(std::move(mesh)),
      coordinator_(mesh_->coordinator()),
      progress_(std::move(progress)),
      outlook_(progress_, with_trees_up_to_date(coordinator_.groups())),
      returns_gradients_(progress_.task().returns_gradients()) {}

void BackwardPass::take_up(const ScheduledRef& group) {
  if (group->backward() == this) return;
  if (group->backward() != nullptr) {
    throw Error("two threads are running backwards through unit '", group->name(), "' at once. Let them take turns.");
  }
  require_same_branch(*group);
  require_room_for_backward(*group);
  touched_.try_emplace(group->id(), group);
  include(group->model());
  group->set_backward(this);
  group->follow_freezing();
}

void BackwardPass::end() {
  for (const auto& [id, group] : touched_) group->set_backward(nullptr);
}

void BackwardPass::touch(const ScheduledRef& group) {
  if (group->id() == kNoGroup) coordinator_.enrol({group});
  if (!stream_ && !group->device().is_cpu()) stream_ = current_stream(group->device());
  take_up(group);
  open_.try_emplace(group->id(), group);
  has_nested_ = has_nested_ || !progress_.is_current();
}

// Autograd counts a gradient as given only after this call, so the bucket before is the one that may now be full.
void BackwardPass::receive(const ScheduledRef& group) {
  touch(group);
  if (!group->is_bucket()) return;
  if (!progress_.is_current()) group->arrivals().note_nested();
  if (has_all_gradients(*group)) group->arrivals().note_repeat();
  const ScheduledRef bucket = std::exchange(last_bucket_, group);
  const bool is_newly_full = bucket && has_all_gradients(*bucket) && full_buckets_.insert(bucket->id()).second;
  if (!is_newly_full || !bucket->arrivals().is_trusted() || creates_graph_ || returns_gradients_) return;
  if (offer(bucket)) open_.erase(bucket->id());
  if (unsent_bytes_ > 0) hold_round({.purpose = Purpose::Backward, .subject = bucket->name()});
}

bool BackwardPass::has_all_gradients(ScheduledGroup& bucket) const {
  const auto lacks = [](const auto& p) { return p->stored().requires_grad && p->gradient().is_empty(); };
  return bucket.calls_to_recompute() == 0 && !awaits_gradients(bucket, progress_.task()) &&
         !(bucket.arrivals().are_nested() && std::ranges::any_of(bucket.parameters(), lacks));
}

void BackwardPass::enter(const ScheduledRef& group, internals::Sequence begin) {
  progress_.update();
  progress_.need_until(group, begin);
  for (const ScheduledRef& entered : progress_.take_entered_at_start()) gather(entered, /*needs_values=*/true);
  gather(group, group->behaviour().gather_in_backward || begin == internals::kUnordered);
}

void BackwardPass::recompute(const ScheduledRef& group, bool records_graph) {
  if (records_graph) group->note_recomputation();
  if (!touched_.contains(group->id()) && group->residence() == Residence::Sharded) group->refresh();
  enter(group, internals::kUnordered);
}

void BackwardPass::gather(const ScheduledRef& group, bool needs_values) {
  touch(group);
  group->store_writes();
  make_offers();
  Request request{.purpose = Purpose::Backward, .subject = group->name(), .prefetch = choose_prefetch(group)};
  if (group->residence() == Residence::Sharded && group->is_replicated()) {
    group->start_gather(mesh_->start_all_gather(*group));
  } else if (group->residence() == Residence::Sharded && needs_values) {
    request.needed = gather_request_for(*group);
  }
  const bool is_bucket_full = unsent_bytes_ >= bucket_bytes(mesh_->network());
  if (request.needed.id != kNoGroup || !request.prefetch.empty() || is_bucket_full) hold_round(request);
  coordinator_.wait_for(request, [&] { group->finish_gather(); });
  if (group->residence() == Residence::Gathered) group->show_gathered();
}

std::vector<GatherRequest> BackwardPass::choose_prefetch(const ScheduledRef& group) {
  std::vector<GatherRequest> requests;
  const auto ask_for = [&](const ScheduledRef& next) {
    if (!next || next == group || next->is_replicated() || next->residence() != Residence::Sharded) return;
    const bool is_asked_for = std::ranges::count(requests, gather_request_for(*next)) > 0;
    if (!is_asked_for && next->behaviour().gather_in_backward && !progress_.has_passed(*next)) {
      requests.push_back(gather_request_for(*next));
    }
  };
  for (const auto& named : group->order().in_backward) ask_for(named.lock());
  if (!group->order().in_backward.empty()) return requests;
  Lookahead lookahead(mesh_->network());
  progress_.look_ahead(group.get(), [&](const ScheduledRef& next) {
    // The last bucket has not run out.
    if (next->residence() == Residence::Gathering || !lookahead.takes(*next)) return false;
    ask_for(next);
    return true;
  });
  return requests;
}

void BackwardPass::wait_for_all_in(const std::string& purpose) {
  const Request request{.purpose = Purpose::Backward, .subject = purpose, .stage = BackwardStage::Sharing};
  while (!all_at(*hold_round(request), BackwardStage::Sharing)) continue;
}

void BackwardPass::finish() {
  autograd_is_done_ = true;
  // A group that this rank's loss did not depend on must also show its shards again, and may hold kept gradients.
  const std::vector<ScheduledRef> groups = groups_of_reached_models();
  for (const ScheduledRef& group : groups) open_.try_emplace(group->id(), group);
  Request request{.purpose = Purpose::Backward};
  const bool is_local = needs_no_other_rank(groups);
  if (is_local) make_offers();
  for (bool is_over = is_local; !is_over;) {
    make_offers();
    request.stage = open_.empty() ? BackwardStage::Done : BackwardStage::Draining;
    is_over = all_at(*hold_round(request), BackwardStage::Done) && book_.is_empty() && unsent_.empty();
  }
  if (!leaves_exchanges_running_ && !is_local) coordinator_.carry_out(request, [&] { mesh_->reducer().finish(); });
  const auto could_have_come = [&](const Parameter* parameter) { return has_nested_ || outlook_.reaches(*parameter); };
  if (!is_local) {
    coordinator_.end_backward(pass_,
                              is_repeatable_ && !creates_graph_ && std::ranges::none_of(missing_, could_have_come));
  }
  if (leaves_exchanges_running_) mesh_->leave_exchanges_running();
  // Every rank served the same groups, whichever of them it ran.
  for (const ScheduledRef& group : served_) group->drop_post_forward_shard();
  for (const ScheduledRef& group : groups) {
    group->forget_recomputations();
    if (full_buckets_.contains(group->id())) group->arrivals().end_backward();
    // With no step due, a copy that the user asked to keep is still good.
    group->hold(!group->behaviour().reshard_after_backward && !may_precede_step(*group));
    keep_gradients(*group, creates_graph_);
  }
  // One that gave a model no gradient on any rank, as when the model is frozen, is none of its micro-batches.
  const auto was_fed = [&](const ScheduledRef& group) { return fed_.contains(group->step().progress()); };
  if (!leaves_exchanges_running_) pass_wave(c10::filter(groups, was_fed));
  end();
}

void BackwardPass::abandon() {
  end();
  coordinator_.abandon(pass_);
  mesh_->reducer().abandon();
  const std::vector<ScheduledRef> groups = groups_of_reached_models();
  for (const ScheduledRef& group : groups) {
    group->forget_recomputations();
    for (const auto& parameter : group->parameters()) parameter->gradient().discard();
    if (TreeProgress* progress = group->step().progress()) progress->restart();
  }
  // Last, since it may throw, and no gradient of this backward must reach the next.
  for (const ScheduledRef& group : groups) {
    if (!group->is_running()) group->release();
  }
}

std::vector<ScheduledRef> BackwardPass::groups_of_reached_models() const {
  std::vector<ScheduledRef> groups = coordinator_.groups();
  std::erase_if(groups, [&](const ScheduledRef& group) {
    const bool is_elsewhere = group->backward() != nullptr && group->backward() != this;
    return is_elsewhere || !(models_.contains(&group->model()) || touched_.contains(group->id()));
  });
  return groups;
}

// The back end's own sum spans all replicas, so while they are to be left apart, each rank keeps its gradients.
bool BackwardPass::synchronises(const ScheduledGroup& group) const {
  const bool replicas_wait = group.replicas() > 1 && !group.behaviour().sync_replicas;
  // The turn's own backward is still to come, and it ends the branch.
  if (returns_gradients_ && group.step().turn()) return false;
  return group.behaviour().sync_gradients && !group.step().defers_exchange() &&
         !(replicas_wait && mesh_->network().sums_natively());
}

// A pipeline exchanges each wave in reproducible mode, and has asked for no synchronisation until its last.
bool BackwardPass::may_precede_step(const ScheduledGroup& group) const {
  return synchronises(group) && !(leaves_exchanges_running_ && group.is_asked_to_wait());
}

// As under DDP, ranks may then run different numbers of backwards.
bool BackwardPass::needs_no_other_rank(const std::vector<ScheduledRef>& groups) const {
  const auto keeps_its_own = [](const ScheduledRef& g) { return g->is_replicated() && !g->behaviour().sync_gradients; };
  return rounds_ == 0 && !groups.empty() && std::ranges::all_of(groups, keeps_its_own);
}

bool BackwardPass::is_done_with(const ScheduledGroup& group) const {
  return autograd_is_done_ || (group.calls_to_recompute() == 0 && progress_.has_passed(group));
}

bool BackwardPass::is_exchanging(const ScheduledGroup& group) const {
  return offered_.contains(group.id()) || mesh_->reducer().is_reducing(group);
}

void BackwardPass::let_go(ScheduledGroup& group) const {
  if (group.is_running()) return;
  const bool stays = creates_graph_ || !group.behaviour().reshard_after_backward;
  if (!stays || group.residence() == Residence::Gathering) {
    group.release();
  } else if (group.is_replicated() || may_precede_step(group)) {
    group.show_stored();  // Their gradients are about to be looked for.
  }
}

void BackwardPass::make_offers() {
  std::erase_if(open_, [&](const auto& entry) {
    ScheduledGroup& group = *entry.second;
    if (autograd_is_done_ || progress_.has_passed(group)) let_go(group);
    return is_done_with(group) && offer(entry.second);
  });
  for (const GroupId id : book_.awaiting(mesh_->network().rank())) {
    const ScheduledRef group = coordinator_.group(id);
    if (is_exchanging(*group) || !is_done_with(*group)) continue;
    // This rank may never have run the group since it was last changed.
    if (group->is_replicated() && group->residence() == Residence::Sharded) group->refresh();
    take_up(group);
    let_go(*group);
    make_offer(group, first_wave(*group));
  }
  // A group may have had only a branch's earlier sums when it was passed, before anything showed that this one counts.
  for (const ScheduledRef& group : autograd_is_done_ ? groups_of_reached_models() : std::vector<ScheduledRef>()) {
    if (!ever_offered_.contains(group->id()) && ends_branch_of(*group) && synchronises(*group)) {
      make_offer(group, kLastWave);
    }
  }
}

// A backward that gives a model nothing is none of its micro-batch's, and leaves the branch to the next.
bool BackwardPass::ends_branch_of(const ScheduledGroup& group) const {
  return (fed_.contains(group.step().progress()) || group.step().micro_batch().flushes_branch) &&
         has_branch_to_end(group);
}

// Returns whether the group has nothing left to offer.
bool BackwardPass::offer(const ScheduledRef& group) {
  if (group->step().defers_exchange()) {
    prepare_terms(*group);
    if (has_gradients_to_exchange(*group)) fed_.insert(group->step().progress());
    add_to_own_branch(*group);
  }
  if (!synchronises(*group)) return true;
  const bool is_first_offer = !ever_offered_.contains(group->id());
  const bool has_terms = has_gradients_to_exchange(*group) ||
                         (is_first_offer && (ends_branch_of(*group) || foreseen_offer(*group) != nullptr));
  if (has_terms && is_exchanging(*group)) return false;
  // Whether or not this rank has gradients, so that ranks on the same path hold their rounds at the same groups.
  unsent_bytes_ += group->is_trained() ? group->compute_bytes() : 0;
  if (is_first_offer) note_missing_gradients(*group);
  const std::int64_t wave = first_wave(*group);
  if (has_terms) make_offer(group, wave);
  return wave == kLastWave;
}

void BackwardPass::note_missing_gradients(const ScheduledGroup& group) {
  if (group.step().is_filler()) return;
  for (const auto& parameter : group.parameters()) {
    if (parameter->stored().requires_grad && parameter->gradient().is_empty()) missing_.push_back(parameter.get());
  }
}

// Null unless the replay has this rank send terms of the group in its next round.
const ReadyGradients* BackwardPass::foreseen_offer(const ScheduledGroup& group) const {
  const Request* const request = coordinator_.foreseen_request(pass_);
  if (request == nullptr) return nullptr;
  const auto offer = std::ranges::find_if(request->ready, [&](const ReadyGradients& ready) {
    return ready.group.id == group.id() && ready.dtypes.size() == group.parameters().size() &&
           std::ranges::count(ready.dtypes, kUnused) < std::ssize(ready.dtypes);
  });
  return offer == request->ready.end() ? nullptr : &*offer;
}

// A gradient that the graph promised has not come, and the other ranks have gone ahead. So -0 takes its place, which
// changes no bit. If that is so on every rank, `.grad` must stay as it is. Each rank increments a counter in the store
// before sending, so a receiver can tell whether all ranks lacked this gradient.
void BackwardPass::zero_absent_terms(const ScheduledGroup& group, const ReadyGradients& foreseen, OwnTerms& own) {
  const RollCall& roll_call = mesh_->network().roll_call();
  std::map<std::size_t, std::string> names;
  for (std::size_t index = 0; index < own.by_parameter.size(); ++index) {
    at::Tensor& term = own.by_parameter[index];
    if (term.defined() || foreseen.dtypes[index] == kUnused || foreseen.row_capacity_of(index) > 0) continue;
    term = at::empty(group.parameters()[index]->cut_shape(),
                     at::TensorOptions(foreseen.dtypes[index]).device(group.device()));
    fill_negative_zero(term);
    names[index] = c10::str("absent/", opened_in_round_, "/", group.id(), "/", index);
    coordinator_.wait_for({.purpose = Purpose::Backward, .subject = group.name()},
                          [&] { roll_call.sign(names[index]); });
  }
  if (names.empty()) return;
  is_repeatable_ = false;
  own.is_absent_everywhere = [&roll_call, names](std::size_t index, int senders) {
    return names.contains(index) && (roll_call.is_alone() || roll_call.count(names.at(index)) == senders);
  };
}

void BackwardPass::make_offer(const ScheduledRef& group, std::int64_t wave) {
  const Network& network = mesh_->network();
  // In shared memory, looking for the rows takes as long as copying them. On a GPU it would stall the CPU.
  const bool packs = network.works_in_background() && !network.is_dry_run() && !network.sums_natively() &&
                     group->device().is_cpu() && !group->step().folds_own_branch() &&
                     can_send_touched_rows(*group, network);
  take_up(group);
  fed_.insert(group->step().progress());
  const bool is_first = ever_offered_.insert(group->id()).second;
  if (!is_first || wave != kLastWave) is_repeatable_ = false;
  ReadyGradients ready{.group = gather_request_for(*group),
                       .wave = wave,
                       .is_withheld = !synchronises(*group) || group->is_asked_to_wait(),
                       .creates_graph = creates_graph_,
                       .existing = prepare_terms(*group),
                       .may_clear_existing = is_first && group->step().has_joined(),
                       .place = tree_place_of(*group, wave)};
  describe_earlier_sums(*group, ready);
  std::vector<std::int64_t> lookups;
  for (const auto& parameter : group->parameters()) {
    const bool may_pack =
        packs && parameter->kept.is_empty() && wave == kLastWave && parameter->gradient().is_from_lookups_alone();
    lookups.push_back(may_pack ? outlook_.lookups_of(*parameter) : 0);
  }
  OwnTerms& own = offered_[group->id()] = {take_terms(*group, wave)};
  place_in_step(*group, wave, own);
  if (const ReadyGradients* foreseen = foreseen_offer(*group)) zero_absent_terms(*group, *foreseen, own);
  for (std::uint32_t index = 0; index < lookups.size(); ++index) {
    const at::Tensor& term = own.by_parameter[index];
    const std::int64_t rows = lookups[index] > 0 ? row_capacity_for(term, lookups[index], group->owners()) : 0;
    if (rows > 0) ready.packed.push_back({index, rows});
    ready.dtypes.push_back(term.defined() ? term.scalar_type() : kUnused);
  }
  unsent_.push_back(std::move(ready));
}

Round BackwardPass::hold_round(Request request) {
  request.ready = std::exchange(unsent_, {});
  unsent_bytes_ = 0;
  request.earlier_rounds = rounds_++;
  const bool opens = request.earlier_rounds == 0;
  const Opening opening{mix_into(outlook_.signature(), (creates_graph_ ? 1 : 0) + (leaves_exchanges_running_ ? 2 : 0) +
                                                           (returns_gradients_ ? 4 : 0)),
                        true};
  Round round = coordinator_.meet(request, opens ? std::optional(opening) : std::nullopt);
  if (opens) {
    pass_ = coordinator_.current_pass();
    opened_in_round_ = mesh_->network().meter().traffic.rounds;
  }
  if (!round->all([](const Request& r) { return r.stage != BackwardStage::Sharing; })) is_repeatable_ = false;
  require_same_backward(*round);
  ReadyGroups complete = book_.enter(*round);
  require_agreement(complete, request);
  require_all_can_share(*round);
  offer_again_if_unlike(complete);
  for (auto& [id, ready] : complete) agree_on_place(*coordinator_.group(id), ready, offered_.at(id));

  Reducer& reducer = mesh_->reducer();
  coordinator_.carry_out(request, [&] {
    const std::size_t earlier = reducer.count_running();
    for (auto& [id, ready] : complete)
      reducer.reduce(coordinator_.group(id), offered_.extract(id).mapped(), std::move(ready));
    serve_gathers(*round);
    // Where transfers run in the background, each stage has until the next round. Elsewhere waiting gains nothing.
    mesh_->network().works_in_background() ? reducer.advance(earlier) : reducer.finish();
  });
  return round;
}

void BackwardPass::require_agreement(const ReadyGroups& groups, const Request& request) {
  for (const auto& [id, by_rank] : groups) {
    for (const auto& [rank, end, ready] : by_rank.runs()) {
      if (ready.group != by_rank.front().group) coordinator_.explain_mismatch(*coordinator_.group(id), request);
      if (coordinator_.group(id)->step().is_reproducible()) {
        if (ready.is_withheld == by_rank.front().is_withheld) continue;
        throw Error("gradient synchronisation for unit '", coordinator_.group(id)->name(), "' is off on rank ",
                    ready.is_withheld ? rank : 0, " and on on rank ", ready.is_withheld ? 0 : rank,
                    ". In reproducible mode, run the same number of backwards under no_sync on every rank.");
      }
      if (ready.is_withheld) {
        throw Error("gradient synchronisation for unit '", coordinator_.group(id)->name(), "' is off on rank ", rank,
                    " and on elsewhere. Switch it in the same way on every rank.");
      }
    }
  }
}

// Takes out the groups whose terms are of different waves, or whose `.grad` already differs between ranks.
void BackwardPass::offer_again_if_unlike(ReadyGroups& groups) {
  std::erase_if(groups, [&](const auto& entry) {
    const ByRank<ReadyGradients>& by_rank = entry.second;
    std::int64_t wave = kLastWave;
    for (const auto& run : by_rank.runs()) wave = std::min(wave, run.value.wave);
    const bool has_one_wave = by_rank.all([&](const ReadyGradients& ready) { return ready.wave == wave; });
    const bool has_one_grad =
        by_rank.all([&](const ReadyGradients& r) { return r.existing == by_rank.front().existing; });
    if (has_one_wave && has_one_grad) return false;
    const ScheduledRef group = coordinator_.group(entry.first);
    std::vector<at::Tensor> terms = std::move(offered_.extract(entry.first).mapped().by_parameter);
    if (wave != kLastWave) {
      put_back_terms(*group, by_rank[mesh_->network().rank()].wave,
                     std::exchange(terms, std::vector<at::Tensor>(terms.size())));
      open_.try_emplace(entry.first, group);
    }
    if (!has_one_grad) {
      const bool has_any_joined = by_rank.find(std::mem_fn(&ReadyGradients::may_clear_existing)) != nullptr;
      has_any_joined ? take_back_and_clear_if_joined(*group, terms) : take_back_with_existing(*group, terms);
    }
    make_offer(group, wave);
    return true;
  });
}

void BackwardPass::serve_gathers(const Requests& requests) {
  const auto serve = [&](GroupId id, bool is_wanted_here) {
    const ScheduledRef group = coordinator_.group(id);
    Work work = mesh_->start_all_gather(*group);
    served_.push_back(group);
    if (!is_wanted_here || group->residence() != Residence::Sharded) return;
    take_up(group);
    group->start_gather(std::move(work));
  };
  std::set<GroupId> needed;
  for (const auto& run : requests.runs()) {
    if (run.value.needed.id != kNoGroup) needed.insert(run.value.needed.id);
  }
  for (const GroupId id : needed) serve(id, id == requests[mesh_->network().rank()].needed.id);
  for (const GroupId id : agreed_prefetch(requests)) serve(id, true);
}

}  // namespace isoshard
