#include "schedule/envelope.h"

#include <c10/util/StringUtil.h>

#include <algorithm>
#include <map>

#include "isoshard/error.h"

namespace isoshard {
namespace {

// In a backward, ranks may need different things at the same time, and all are served.
bool go_together(const Request& a, const Request& b) {
  if (a.purpose != b.purpose || a.used_before != b.used_before) return false;
  if (a.purpose == Purpose::Share) return a.subject == b.subject;
  return a.purpose == Purpose::Backward || a.needed.id == b.needed.id;
}

// A request stands for the uses that came before it, and then for itself.
std::string activity_at(const Request& request, std::size_t index, const NameOf& name_of) {
  if (index == request.used_before.size()) return activity_of(request);
  return activity_of({.purpose = Purpose::Gather, .subject = name_of(request.used_before[index])});
}

}  // namespace

void require_in_step(const Requests& requests, const NameOf& name_of) {
  const Request& first = requests.front();
  const auto* other = requests.find([&](const Request& request) { return !go_together(first, request); });
  if (other == nullptr) return;
  require_stale_on_all_or_none(requests);
  const std::vector<GroupId>& ours = first.used_before;
  const std::vector<GroupId>& theirs = other->value.used_before;
  const auto index = std::mismatch(ours.begin(), ours.end(), theirs.begin(), theirs.end()).first - ours.begin();
  throw Error("ranks are out of step. Rank 0 is ", activity_at(first, index, name_of), ", and rank ", other->first,
              " is ", activity_at(other->value, index, name_of),
              ". Every rank must run the same sharded units in the same order, and the same number of backwards. "
              "Put a part that only some ranks run inside a unit that all of them run.");
}

void require_stale_on_all_or_none(const Requests& requests) {
  const auto* stale = requests.find(std::mem_fn(&Request::was_stale));
  if (stale == nullptr || requests.all(std::mem_fn(&Request::was_stale))) return;
  throw Error("rank ", stale->first, " changed its shards of unit '", stale->value.subject,
              "' during a forward, and other ranks, which did not, have used the values from before. Change the ",
              "parameter itself, by the same call on every rank, or change it before the forward.");
}

void require_same_writes(const Envelopes& envelopes, const NameOf& name_of) {
  const std::vector<GatherRequest>& ours = envelopes.front().written_before;
  const auto* other = envelopes.find([&](const Envelope& envelope) { return envelope.written_before != ours; });
  if (other == nullptr) return;
  const std::vector<GatherRequest>& theirs = other->value.written_before;
  const auto [in_ours, in_theirs] = std::mismatch(ours.begin(), ours.end(), theirs.begin(), theirs.end());
  throw Error(
      "the parameters of unit '", name_of((in_ours == ours.end() ? in_theirs : in_ours)->id),
      "' were changed in place while they were gathered, in different ways on rank 0 and rank ", other->first,
      ". Each rank has kept the change to its own rows. Make the same change on every rank, or change a clone.");
}

std::optional<Requests> first_parting(const Envelopes& envelopes, const Recording& recording) {
  std::int64_t place = envelopes.front().rounds_followed;
  for (const auto& run : envelopes.runs()) place = std::min(place, run.value.rounds_followed);
  // A forward that failed everywhere has given no rank a result.
  if (envelopes.all([&](const Envelope& envelope) { return envelope.rounds_followed == place; }) ||
      envelopes.all(std::mem_fn(&Envelope::was_abandoned))) {
    return {};
  }
  Requests requests;
  for (const auto& [first, end, envelope] : envelopes.runs()) {
    requests.add(first, end,
                 envelope.rounds_followed == place ? envelope.request : (*recording.rounds.at(place))[first]);
  }
  return requests;
}

GroupId mismatched_group(const Requests& requests) {
  std::map<GroupId, std::uint64_t> signatures;
  for (const auto& run : requests.runs()) {
    std::vector<GatherRequest> named{run.value.needed};
    named.insert(named.end(), run.value.prefetch.begin(), run.value.prefetch.end());
    for (const auto& [id, signature] : named) {
      if (signatures.try_emplace(id, signature).first->second != signature) return id;
    }
  }
  return kNoGroup;
}

std::string explain_leaving(const Envelopes& envelopes) {
  const auto place_of = [](const Envelope& e) { return std::tie(e.standing, e.rounds_followed, e.transfers_started); };
  if (envelopes.all([&](const Envelope& envelope) { return place_of(envelope) == place_of(envelopes.front()); }))
    return {};
  const auto* leaver = &*std::ranges::min_element(
      envelopes.runs(), [&](auto& a, auto& b) { return place_of(a.value) < place_of(b.value); });
  const std::string cause =
      leaver->value.was_abandoned
          ? c10::str("Rank ", leaver->first, " stopped part way through one, so a backward failed on some ranks only.")
          : c10::str("Rank ", leaver->first, " is ", activity_of(leaver->value.request),
                     ", and has done something there ", "that its graph did not show, and that other ranks have not.");
  return "ranks are out of step. " + cause + " Call zero_grad on every rank, and repeat the step on all of them.";
}

}  // namespace isoshard
