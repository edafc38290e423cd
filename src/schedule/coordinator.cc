#include "schedule/coordinator.h"

#include <c10/util/ScopeExit.h>
#include <c10/util/StringUtil.h>

#include "comm/wire.h"
#include "isoshard/error.h"
#include "reduce/exchange_plan.h"
#include "unit/description.h"

namespace isoshard {
namespace {

template <typename T>
ByRank<T> decoded(const Bundle& bundle) {
  return bundle.messages.map([](const std::string& message) { return wire::decode<T>(message); });
}

// Those that have finished may have used what a leaver would have to send them, so there is no way back.
void require_none_has_finished(const Envelopes& envelopes) {
  const auto* leaver = envelopes.find([](const Envelope& e) { return e.standing == Standing::Leaving; });
  const auto is_still_in_it = [](const Envelope& e) {
    return e.standing == Standing::Leaving || e.standing == Standing::Following;
  };
  if (leaver == nullptr || envelopes.all(is_still_in_it)) return;
  throw CommunicationFailure(
      c10::str("a backward failed on some ranks only: rank ", leaver->first, " left it, and others have gone on"));
}

}  // namespace

Coordinator::Coordinator(Network& network) : network_(network), replayer_(network) {
  network_.during_long_waits([this] { look_for_leavers(); });
}

Round Coordinator::meet(Request request, const std::optional<Opening>& opening, Tally* tally) {
  if (Round recorded = replay(request, opening)) return recorded;
  Envelope own{std::move(request)};
  return hold_round(own, opening, tally);
}

void Coordinator::close_forward(PassNumber pass, const ScheduledGroup& root, bool is_repeatable) {
  Envelope own{{.purpose = Purpose::EndForward, .subject = root.name(), .needed = {root.id()}}};
  replay(own.request, {});  // No recording has this round.
  own.is_repeatable = is_repeatable;
  hold_round(own, {}, nullptr, &is_repeatable);
  replayer_.end_forward(pass, root.id(), is_repeatable);
}

void Coordinator::end_backward(PassNumber pass, bool is_repeatable) {
  throw_if_spoiled();
  replayer_.end_backward(pass, is_repeatable);
}

const Request* Coordinator::foreseen_request(PassNumber pass) const {
  return pass != 0 && pass == current_pass() ? replayer_.next_request() : nullptr;
}

// If this gives null, no backward is being replayed any more.
Round Coordinator::replay(Request& request, const std::optional<Opening>& opening) {
  if (deferred_) carry_out(request, std::exchange(deferred_, {}));
  wait_for(request, [] {});  // It throws if the ranks have lost touch.
  request.used_before = std::exchange(used_since_round_, {});
  Round recorded = spoiled_.empty() ? replayer_.follow(request, opening) : nullptr;
  if (recorded || !replayer_.replayed() || !replayer_.replayed()->is_backward) return recorded;
  leave_backward(request);
  return replayer_.follow(request, opening);
}

void Coordinator::note_place(Envelope& own) const {
  own.rounds_followed = static_cast<std::int64_t>(replayer_.rounds_followed());
  own.transfers_started = static_cast<std::int64_t>(replayer_.transfers_started());
  own.was_abandoned = replayer_.was_abandoned();
}

void Coordinator::serve_remaining_transfers(const Request& request) {
  if (network_.roll_call().is_alone()) return;
  const std::vector<BlankTransfer>& transfers = replayer_.replayed()->transfers;
  while (replayer_.transfers_started() < transfers.size()) {
    carry_out(request, [&] { transfers[replayer_.transfers_started()]().wait(); });
  }
}

Round Coordinator::hold_round(Envelope& own, const std::optional<Opening>& opening, Tally* tally, bool* is_repeatable) {
  const RecordingRef left = replayer_.replayed();
  if (left) {
    note_place(own);
    replayer_.abandon(current_pass());  // In case serving fails part way.
    serve_remaining_transfers(own.request);
    const bool closes = own.request.purpose == Purpose::EndForward && !own.was_abandoned;
    replayer_.leave(/*ran_to_the_end=*/closes && replayer_.rounds_followed() == left->rounds.size());
  }
  own.written_before = std::exchange(written_since_round_, {});
  // These two rounds are never replayed, and come before any hook could update a parameter.
  if (own.request.purpose == Purpose::EndForward || (opening && opening->is_backward))
    own.doubted.assign(doubted_.begin(), doubted_.end());
  own.opens = opening.has_value();
  own.recording = opening ? replayer_.offer(*opening, own.request) : 0;

  Bundle bundle = share(own.request, wire::encode(own), tally != nullptr ? std::move(*tally) : Tally());
  if (tally != nullptr) *tally = std::move(bundle.tally);
  const Envelopes envelopes = decoded<Envelope>(bundle);
  wait_for(own.request, [&] { require_none_has_finished(envelopes); });
  watch_.reset();
  Round round = std::make_shared<Requests>(envelopes.map(std::mem_fn(&Envelope::request)));
  auto forgetting = c10::make_scope_exit([&] { replayer_.forget_forwards(); });
  check(envelopes, *round, left.get(), own.request);
  forgetting.release();

  const bool replays =
      own.recording != 0 && envelopes.all([&](const Envelope& e) { return e.recording == own.recording; });
  replayer_.note_round(round, envelopes.all(std::mem_fn(&Envelope::opens)) ? opening : std::nullopt, replays);
  if (const RecordingRef& begun = replayer_.replayed(); begun && begun->is_backward) {
    watch_ = {network_.meter().traffic.rounds, network_.meter().transfers_begun, std::ssize(begun->transfers)};
  }
  if (is_repeatable != nullptr) *is_repeatable = envelopes.all(std::mem_fn(&Envelope::is_repeatable));
  throw_first_failure(round->map(std::mem_fn(&Request::failure)));
  return round;
}

void Coordinator::check(const Envelopes& envelopes, const Requests& requests, const Recording* left,
                        const Request& own) {
  const NameOf name_of = [&](GroupId id) { return group(id)->name(); };
  if (const std::optional<Requests> parting = left != nullptr ? first_parting(envelopes, *left) : std::nullopt) {
    require_in_step(*parting, name_of);
    require_stale_on_all_or_none(*parting);
    if (const GroupId id = mismatched_group(*parting); id != kNoGroup) explain_mismatch(*group(id), own);
    throw Error("ranks are out of step. While ", activity_of(parting->front()), ", rank ", parting->runs().back().first,
                " and rank 0 had different units gathered or to prefetch. Call unshard, reshard and load alike on ",
                "every rank, and repeat the forward.");
  }
  require_in_step(requests, name_of);
  require_same_writes(envelopes, name_of);
  compare_replicas(envelopes, own);
}

void Coordinator::compare_replicas(const Envelopes& envelopes, const Request& own) {
  std::set<GroupId> ids;
  for (const auto& run : envelopes.runs()) ids.insert(run.value.doubted.begin(), run.value.doubted.end());
  for (const GroupId id : ids) {
    doubted_.erase(id);
    const auto entry = groups_.find(id);
    const ScheduledRef group = entry == groups_.end() ? nullptr : entry->second.lock();
    // A rank that has joined takes no more steps.
    const bool is_compared = group && !group->step().has_joined();
    const std::vector<std::uint64_t> shards = is_compared ? group->fingerprint_shards() : std::vector<std::uint64_t>();
    const ShardFingerprints all = decoded<std::vector<std::uint64_t>>(share(own, wire::encode(shards)));
    if (!group) continue;
    require_same_replicas(*group, all, "replicas have come apart.",
                          "Make every change to a parameter on all ranks, with the same values. Load or broadcast "
                          "the weights to go on.");
    group->doubt().settle();
  }
}

// A rank cannot make up its gradients, so it may serve the rest only once the others know that they will be wrong. They
// are waiting for a transfer, and look for its flag meanwhile.
void Coordinator::leave_backward(const Request& request) {
  const bool owes_transfers = replayer_.transfers_started() < replayer_.replayed()->transfers.size();
  if (owes_transfers && spoiled_.empty() && !network_.roll_call().is_alone()) {
    Envelope own{.request = {.purpose = request.purpose, .subject = request.subject}, .standing = Standing::Leaving};
    note_place(own);
    const auto announce = [&] {
      network_.meter().catch_up();
      network_.control().raise_flag(watch_->flag_at(own.transfers_started));
      hold_leaving_round(own);
    };
    guard(request, announce, [] { return false; });
  }
  if (!spoiled_.empty()) serve_remaining_transfers(request);
  throw_if_spoiled();
  if (owes_transfers) replayer_.cancel_expected();
  replayer_.leave(/*ran_to_the_end=*/false);
}

// Only a leaver that is behind this rank counts. One that is ahead may have met an error that this rank will meet too.
void Coordinator::look_for_leavers() {
  if (!watch_ || is_in_round_) return;
  const std::int64_t begun = std::min(network_.meter().transfers_begun - watch_->begun_before, watch_->transfers);
  if (network_.control().highest_flag() <= watch_->flag_at(begun)) return;
  const bool is_in_it = replayer_.replayed() && replayer_.replayed()->is_backward;
  hold_leaving_round({.standing = is_in_it ? Standing::Following : Standing::Finished});
}

void Coordinator::hold_leaving_round(const Envelope& own) {
  watch_.reset();
  const Envelopes envelopes = decoded<Envelope>(share_unguarded(wire::encode(own)));
  require_none_has_finished(envelopes);
  spoiled_ = explain_leaving(envelopes);
}

void Coordinator::throw_if_spoiled() {
  if (spoiled_.empty()) return;
  replayer_.forget_forwards();
  throw Error("", std::exchange(spoiled_, {}));
}

void Coordinator::store_writes(ParameterGroup& group, bool ends_forward) {
  if (const auto fingerprint = group.store_writes(ends_forward))
    written_since_round_.push_back({group.id(), *fingerprint});
}

Bundle Coordinator::share_unguarded(std::string message, Tally tally) {
  is_in_round_ = true;
  const auto end = c10::make_scope_exit([&] { is_in_round_ = false; });
  return network_.share(std::move(message), std::move(tally));
}

// A message that was cut short leaves no place at which the ranks could agree to go on.
Bundle Coordinator::share(const Request& request, std::string message, Tally tally) {
  Bundle bundle;
  const auto hold = [&] {
    network_.meter().catch_up();
    bundle = share_unguarded(std::move(message), std::move(tally));
  };
  guard(request, hold, [&] { return network_.ranks() == 1; });
  return bundle;
}

void Coordinator::carry_out(const Request& request, const std::function<void()>& transfers) {
  guard(request, transfers, [&] { return network_.roll_call().are_all_at(network_.place()); });
}

void Coordinator::wait_for(const Request& request, const std::function<void()>& work) {
  guard(request, work, [] { return true; });
}

void Coordinator::guard(const Request& request, const std::function<void()>& work,
                        const std::function<bool()>& is_in_step) {
  if (!failure_.empty()) throw Error("the ranks lost touch earlier, ", failure_, ". Restart the job.");
  const auto fail = [&](const char* cause, bool is_own_fault) {
    const std::string blame = network_.give_up(is_own_fault);
    failure_ =
        c10::str("while rank ", network_.rank(), " was ", activity_of(request), ": ", is_own_fault ? "" : blame, cause);
  };
  try {
    work();
  } catch (const CommunicationFailure& failure) {
    fail(failure.what(), /*is_own_fault=*/false);
    throw Error("", failure_, ". ", kAfterFailure);
  } catch (const std::exception& error) {
    if (!is_in_step()) fail(error.what(), /*is_own_fault=*/true);
    throw;
  }
}

void Coordinator::agree_on(const Description& description, Request request) {
  request.needed.signature = signature_of(description);
  if (!all_need_the_same(*meet(request))) compare(description, request);
}

void Coordinator::enrol(const std::vector<ScheduledRef>& groups) {
  Description description;
  for (std::size_t index = 0; index < groups.size(); ++index) {
    groups[index]->refresh();
    // The root's name is only that of its class.
    description.push_back({c10::str("Unit ", index, " is"), index == 0 ? "" : "'" + groups[index]->name() + "'"});
    const Description facts = describe(*groups[index]);
    description.insert(description.end(), facts.begin(), facts.end());
  }
  description.push_back({c10::str("Unit ", groups.size(), " is"), "absent"});

  const Request request{.purpose = Purpose::Enrol, .subject = groups.front()->name()};
  agree_on(description, request);
  carry_out(request, [&] {
    for (const ScheduledRef& group : groups) connect_route(*group, network_);
  });
  std::erase_if(groups_, [](const auto& entry) { return entry.second.expired(); });
  for (const ScheduledRef& group : groups) {
    if (group->id() != kNoGroup) continue;
    group->set_id(next_id_++);
    groups_[group->id()] = group;
  }
}

void Coordinator::explain_mismatch(const ParameterGroup& group, const Request& request) {
  compare(describe(group), request);
  throw Error("ranks disagree about unit '", group.name(), "'. Change it in the same way on every rank.");
}

// Every rank is here, after the same round, and before any transfer that a forecast might have begun.
void Coordinator::compare(const Description& description, const Request& request) {
  require_same(decoded<Description>(share(request, wire::encode(description))));
}

ScheduledRef Coordinator::group(GroupId id) const {
  const auto entry = groups_.find(id);
  ScheduledRef group = entry == groups_.end() ? nullptr : entry->second.lock();
  if (!group) throw Error("another rank is using a model that this rank has deleted. Keep it alive on every rank.");
  return group;
}

std::vector<ScheduledRef> Coordinator::groups() const {
  std::vector<ScheduledRef> alive;
  for (const auto& [id, weak] : groups_) {
    if (ScheduledRef group = weak.lock()) alive.push_back(std::move(group));
  }
  return alive;
}

}  // namespace isoshard
