#include "schedule/backward_pass.h"

#include <algorithm>

#include "isoshard/error.h"
#include "reduce/touched_rows.h"
#include "schedule/prefetch.h"
#include "unit/gradients.h"

namespace isoshard {
namespace {

bool all_at(const std::vector<Request>& requests, BackwardStage stage) {
  return std::all_of(requests.begin(), requests.end(), [&](const Request& r) { return r.stage == stage; });
}

void require_all_can_share(const std::vector<Request>& requests) {
  const auto sharer = std::find_if(requests.begin(), requests.end(),
                                   [](const Request& r) { return r.stage == BackwardStage::Sharing; });
  if (sharer == requests.end()) return;
  for (std::size_t rank = 0; rank < requests.size(); ++rank) {
    const Request& other = requests[rank];
    if (other.stage == BackwardStage::Running) continue;
    if (other.stage == BackwardStage::Sharing && other.subject == sharer->subject) continue;
    throw Error("ranks are out of step. Rank ", sharer - requests.begin(), " is in ", sharer->subject,
                " during a backward, and rank ", rank, " has gone past it. Call it on every rank.");
  }
}

// Without this, a rank that tries a failed backward again would join what is left of the others' first try.
void require_same_backward(const std::vector<Request>& requests) {
  const auto [behind, ahead] = std::minmax_element(requests.begin(), requests.end(), [](const auto& a, const auto& b) {
    return a.earlier_rounds < b.earlier_rounds;
  });
  if (behind->earlier_rounds == ahead->earlier_rounds) return;
  throw Error("ranks are out of step. Rank ", behind - requests.begin(), " has begun a new backward, and rank ",
              ahead - requests.begin(), " is part way through one, so a backward failed on some ranks only. ",
              "Call zero_grad on every rank, and repeat the step on all of them.");
}

}  // namespace

BackwardPass::BackwardPass(Coordinator& coordinator, BackwardProgress progress)
    : coordinator_(coordinator), progress_(std::move(progress)) {}

bool BackwardPass::claims_this_thread() {
  if (std::find(threads_.begin(), threads_.end(), std::this_thread::get_id()) != threads_.end()) return true;
  if (progress_.is_current()) threads_.push_back(std::this_thread::get_id());
  return progress_.is_current();
}

void BackwardPass::take_up(const GroupRef& unit) {
  if (unit->schedule.backward == this) return;
  if (unit->schedule.backward != nullptr) {
    throw Error("two threads are running backwards through unit '", unit->name, "' at once. Let them take turns.");
  }
  touched_.try_emplace(unit->schedule.id, unit);
  unit->schedule.backward = this;
  unit->follow_freezing();
}

void BackwardPass::end() {
  for (const auto& [id, unit] : touched_) unit->schedule.backward = nullptr;
}

void BackwardPass::touch(const GroupRef& unit) {
  if (unit->schedule.id == kNoGroup) coordinator_.enrol({unit});
  take_up(unit);
  open_.try_emplace(unit->schedule.id, unit);
}

void BackwardPass::enter(const GroupRef& unit, internals::Sequence begin) {
  progress_.update();
  progress_.need_until(unit, begin);
  for (const GroupRef& entered : progress_.take_entered_at_start()) gather(entered, /*needs_values=*/true);
  gather(unit, unit->behaviour().gather_in_backward || begin == internals::kUnordered);
}

void BackwardPass::recompute(const GroupRef& unit, bool records_graph) {
  if (records_graph && unit->schedule.calls_to_recompute > 0) --unit->schedule.calls_to_recompute;
  if (!touched_.contains(unit->schedule.id) && unit->residence() == Residence::Sharded) unit->refresh();
  enter(unit, internals::kUnordered);
}

void BackwardPass::gather(const GroupRef& unit, bool needs_values) {
  touch(unit);
  unit->store_writes();
  make_offers();
  Request request{.purpose = Purpose::Backward, .subject = unit->name, .prefetch = choose_prefetch(unit)};
  if (unit->residence() == Residence::Sharded && unit->is_replicated()) {
    unit->start_gather(coordinator_.start_all_gather(*unit));
  } else if (unit->residence() == Residence::Sharded && needs_values) {
    request.needed = gather_request_for(*unit);
  }
  if (request.needed.unit != kNoGroup || !request.prefetch.empty() ||
      unsent_bytes_ >= coordinator_.transport().threshold(kBytesInRound))
    hold_round(request);
  coordinator_.wait_for(request, [&] { unit->finish_gather(); });
  if (unit->residence() == Residence::Gathered) unit->show_gathered();
}

std::vector<GatherRequest> BackwardPass::choose_prefetch(const GroupRef& unit) {
  std::vector<GatherRequest> requests;
  const auto ask_for = [&](const GroupRef& next) {
    if (!next || next == unit || next->is_replicated() || next->residence() != Residence::Sharded) return;
    const bool is_asked_for = std::find(requests.begin(), requests.end(), gather_request_for(*next)) != requests.end();
    if (!is_asked_for && next->behaviour().gather_in_backward && !progress_.has_passed(*next))
      requests.push_back(gather_request_for(*next));
  };
  for (const auto& named : unit->schedule.backward_prefetch) ask_for(named.lock());
  if (!unit->schedule.backward_prefetch.empty()) return requests;
  Lookahead lookahead(coordinator_.transport());
  progress_.look_ahead(unit.get(), [&](const GroupRef& next) {
    // The last batch has not run out.
    if (next->residence() == Residence::Gathering || !lookahead.takes(*next)) return false;
    ask_for(next);
    return true;
  });
  return requests;
}

std::vector<std::string> BackwardPass::share(const std::string& purpose, const std::string& message) {
  while (true) {
    const std::vector<Request> requests = hold_round(
        {.purpose = Purpose::Backward, .subject = purpose, .stage = BackwardStage::Sharing, .message = message});
    if (all_at(requests, BackwardStage::Sharing)) return messages_of(requests);
  }
}

void BackwardPass::finish() {
  autograd_is_done_ = true;
  // A unit that this rank's loss did not depend on must also show its shards again, and may hold kept gradients.
  const std::vector<GroupRef> units = units_of_touched_models();
  for (const GroupRef& unit : units) open_.try_emplace(unit->schedule.id, unit);
  while (true) {
    make_offers();
    Request request{.purpose = Purpose::Backward};
    request.stage = open_.empty() ? BackwardStage::Done : BackwardStage::Draining;
    const std::vector<Request> requests = hold_round(request);
    if (!all_at(requests, BackwardStage::Done) || !book_.is_empty() || !unsent_.empty()) continue;
    coordinator_.carry_out(request, [&] { advance_exchanges(exchanges_.size(), /*to_the_end=*/true); });
    break;
  }
  // Every rank served the same units, whichever of them it ran.
  for (const GroupRef& unit : served_) unit->drop_team_copy();
  for (const GroupRef& unit : units) {
    unit->schedule.calls_to_recompute = 0;
    // With nothing exchanged no step is due, so a copy that the user asked to keep is still good.
    unit->schedule.is_held = !unit->behaviour().reshard_after_backward && !synchronises(*unit);
    keep_gradients(*unit, creates_graph_);
  }
  end();
}

void BackwardPass::abandon() {
  end();
  for (const GroupRef& unit : units_of_touched_models()) {
    unit->schedule.calls_to_recompute = 0;
    for (const auto& parameter : unit->parameters()) parameter->gradient().discard();
    if (unit->schedule.running_calls == 0) unit->release();
  }
}

std::vector<GroupRef> BackwardPass::units_of_touched_models() const {
  std::set<const void*> models;
  for (const auto& [id, unit] : touched_) models.insert(unit->schedule.model.get());
  std::vector<GroupRef> units = coordinator_.units();
  std::erase_if(units, [&](const GroupRef& unit) {
    const bool is_elsewhere = unit->schedule.backward != nullptr && unit->schedule.backward != this;
    return is_elsewhere || !models.contains(unit->schedule.model.get());
  });
  return units;
}

// The back end's own sum spans all replicas, so while they are to be left apart, each rank keeps its gradients.
bool BackwardPass::synchronises(const ParameterGroup& unit) const {
  const bool replicas_wait = unit.replicas() > 1 && !unit.behaviour().sync_replicas;
  return unit.behaviour().sync_gradients && !(replicas_wait && coordinator_.transport().sums());
}

bool BackwardPass::is_done_with(const ParameterGroup& unit) const {
  return autograd_is_done_ || (unit.schedule.calls_to_recompute == 0 && progress_.has_passed(unit));
}

bool BackwardPass::is_exchanging(const ParameterGroup& unit) const {
  return offered_.contains(unit.schedule.id) ||
         std::any_of(exchanges_.begin(), exchanges_.end(), [&](const Exchange& e) { return e.unit().get() == &unit; });
}

void BackwardPass::let_go(ParameterGroup& unit) const {
  if (unit.schedule.running_calls > 0) return;
  const bool stays = creates_graph_ || !unit.behaviour().reshard_after_backward;
  if (!stays || unit.residence() == Residence::Gathering) {
    unit.release();
  } else if (unit.is_replicated() || synchronises(unit)) {
    unit.show_stored();  // Their gradients are about to be looked for.
  }
}

void BackwardPass::make_offers() {
  std::erase_if(open_, [&](const auto& entry) {
    ParameterGroup& unit = *entry.second;
    if (autograd_is_done_ || progress_.has_passed(unit)) let_go(unit);
    if (!is_done_with(unit)) return false;
    if (!synchronises(unit)) return true;
    if (has_gradients_to_exchange(unit) && is_exchanging(unit)) return false;
    // Whether or not this rank has gradients, so that ranks on the same path hold their rounds at the same units.
    unsent_bytes_ += unit.is_trained() ? unit.compute_bytes() : 0;
    if (has_gradients_to_exchange(unit)) make_offer(entry.second);
    return true;
  });
  for (const GroupId id : book_.awaiting(coordinator_.transport().rank())) {
    const GroupRef unit = coordinator_.unit(id);
    if (is_exchanging(*unit) || !is_done_with(*unit)) continue;
    // This rank may never have run the unit since it was last changed.
    if (unit->is_replicated() && unit->residence() == Residence::Sharded) unit->refresh();
    take_up(unit);
    let_go(*unit);
    make_offer(unit);
  }
}

void BackwardPass::make_offer(const GroupRef& unit) {
  const Communicator& transport = coordinator_.transport();
  // In shared memory, looking for the rows takes as long as copying them. On a GPU it would stall the host.
  const bool packs = transport.works_in_background() && !transport.sums() && unit->device().is_cpu();
  take_up(unit);
  ReadyGradients offer{.unit = gather_request_for(*unit),
                       .is_withheld = !synchronises(*unit),
                       .creates_graph = creates_graph_,
                       .existing = prepare_terms(*unit)};
  std::vector<at::Tensor>& terms = offered_[unit->schedule.id];
  for (const auto& parameter : unit->parameters()) {
    const bool may_pack = packs && !parameter->kept.has_local_sum() && parameter->gradient().is_from_lookups_alone();
    const at::Tensor& term = terms.emplace_back(parameter->take_term());
    if (const std::int64_t row_capacity = may_pack ? row_capacity_for(term, unit->owners()) : 0; row_capacity > 0) {
      offer.packed.push_back({static_cast<std::uint32_t>(offer.dtypes.size()), row_capacity});
    }
    offer.dtypes.push_back(term.defined() ? term.scalar_type() : kUnused);
  }
  unsent_.push_back(std::move(offer));
}

std::vector<Request> BackwardPass::hold_round(Request request) {
  request.offers = std::exchange(unsent_, {});
  unsent_bytes_ = 0;
  request.earlier_rounds = rounds_++;
  std::vector<Request> requests = coordinator_.meet(request);
  require_same_backward(requests);
  std::map<GroupId, std::vector<ReadyGradients>> complete = book_.enter(requests);
  require_agreement(complete, request);
  require_all_can_share(requests);
  offer_again_with_existing(complete);

  Communicator& transport = coordinator_.transport();
  coordinator_.carry_out(request, [&] {
    const std::size_t earlier = exchanges_.size();
    for (auto& [id, offers] : complete) {
      exchanges_.emplace_back(coordinator_.unit(id), offered_.extract(id).mapped(), std::move(offers), transport,
                              coordinator_.exchange_stream());
    }
    serve_gathers(requests);
    // Where transfers run in the background, each stage has until the next round. Elsewhere waiting gains nothing.
    const bool overlaps = transport.works_in_background();
    advance_exchanges(overlaps ? earlier : exchanges_.size(), /*to_the_end=*/!overlaps);
  });
  return requests;
}

void BackwardPass::require_agreement(const std::map<GroupId, std::vector<ReadyGradients>>& offers,
                                     const Request& request) {
  for (const auto& [id, by_rank] : offers) {
    for (std::size_t rank = 0; rank < by_rank.size(); ++rank) {
      if (by_rank[rank].unit != by_rank.front().unit) coordinator_.explain_mismatch(*coordinator_.unit(id), request);
      if (by_rank[rank].is_withheld) {
        throw Error("gradient synchronisation for unit '", coordinator_.unit(id)->name, "' is off on rank ", rank,
                    " and on elsewhere. Switch it in the same way on every rank.");
      }
    }
  }
}

// Takes out the units whose `.grad` already differs between ranks.
void BackwardPass::offer_again_with_existing(std::map<GroupId, std::vector<ReadyGradients>>& offers) {
  std::erase_if(offers, [&](const auto& entry) {
    const std::vector<ReadyGradients>& by_rank = entry.second;
    const auto is_like_first = [&](const ReadyGradients& offer) { return offer.existing == by_rank.front().existing; };
    if (std::all_of(by_rank.begin(), by_rank.end(), is_like_first)) return false;
    const GroupRef unit = coordinator_.unit(entry.first);
    take_back_with_existing(*unit, offered_.extract(entry.first).mapped());
    make_offer(unit);
    return true;
  });
}

void BackwardPass::serve_gathers(const std::vector<Request>& requests) {
  Communicator& transport = coordinator_.transport();
  const auto serve = [&](GroupId id, bool is_wanted_here) {
    const GroupRef unit = coordinator_.unit(id);
    Transfer transfer = coordinator_.start_all_gather(*unit);
    served_.push_back(unit);
    if (!is_wanted_here || unit->residence() != Residence::Sharded) return;
    take_up(unit);
    unit->start_gather(std::move(transfer));
  };
  std::set<GroupId> needed;
  for (const Request& request : requests) {
    if (request.needed.unit != kNoGroup) needed.insert(request.needed.unit);
  }
  for (const GroupId id : needed) serve(id, id == requests[transport.rank()].needed.unit);
  for (const GroupId id : agreed_prefetch(requests)) serve(id, true);
}

void BackwardPass::advance_exchanges(std::size_t count, bool to_the_end) {
  auto exchange = exchanges_.begin();
  for (; count > 0; --count) {
    do {
      exchange->advance();
    } while (to_the_end && !exchange->is_done());
    if (exchange->is_done()) finished_.push_back(exchange->unit());
    exchange = exchange->is_done() ? exchanges_.erase(exchange) : std::next(exchange);
  }
}

}  // namespace isoshard
