#include "schedule/coordinator.h"

#include <algorithm>

#include "comm/wire.h"
#include "isoshard/error.h"

namespace isoshard {
namespace {

std::string activity_of(const Request& request) {
  const std::string unit = "unit '" + request.subject + "'";
  switch (request.purpose) {
    case Purpose::Enrol: return "setting up " + unit;
    case Purpose::Gather: return "gathering " + unit + " for a forward";
    case Purpose::EndForward: return "at the end of the forward of " + unit;
    case Purpose::Share: return "in " + request.subject;
    case Purpose::Backward: break;
  }
  if (request.stage == BackwardStage::Sharing) return "in " + request.subject + " during a backward";
  return request.subject.empty() ? "at the end of a backward" : "in the backward of " + unit;
}

// In a backward, ranks may need different things at the same time, and all are served.
bool go_together(const Request& a, const Request& b) {
  if (a.purpose != b.purpose) return false;
  if (a.purpose == Purpose::Share) return a.subject == b.subject;
  return a.purpose == Purpose::Backward || a.needed.unit == b.needed.unit;
}

// A rank that finds its prefetched copy stale asks for a round that the others do not expect.
void explain_staleness(const std::vector<Request>& requests) {
  const auto stale = std::find_if(requests.begin(), requests.end(), [](const Request& r) { return r.was_stale; });
  if (stale == requests.end() || std::all_of(requests.begin(), requests.end(), std::mem_fn(&Request::was_stale)))
    return;
  throw Error("rank ", stale - requests.begin(), " changed its shards of unit '", stale->subject,
              "' during a forward, and other ranks, which did not, have used the values from before. Change the ",
              "parameter itself, by the same call on every rank, or change it before the forward.");
}

}  // namespace

// A request stands for the uses that came before it, and then for itself.
Request Coordinator::step_of(const Request& request, std::size_t index) const {
  if (index == request.used_before.size()) return request;
  const GroupId id = request.used_before[index];
  return {.purpose = Purpose::Gather, .subject = unit(id)->name, .needed = {id}};
}

std::vector<Request> Coordinator::meet(Request request) {
  request.used_before = std::exchange(used_since_round_, {});
  request.written_before = std::exchange(written_since_round_, {});
  std::vector<Request> requests = wire::decode_each<Request>(share(request, wire::encode(request)));
  const std::vector<GroupId>& first = requests.front().used_before;
  for (std::size_t rank = 1; rank < requests.size(); ++rank) {
    const std::vector<GroupId>& other = requests[rank].used_before;
    if (first == other && go_together(requests.front(), requests[rank])) continue;
    explain_staleness(requests);
    const auto index = std::mismatch(first.begin(), first.end(), other.begin(), other.end()).first - first.begin();
    throw Error("ranks are out of step. Rank 0 is ", activity_of(step_of(requests.front(), index)), ", and rank ", rank,
                " is ", activity_of(step_of(requests[rank], index)),
                ". Every rank must run the same sharded units in the same order, and the same number of backwards. "
                "Put a part that only some ranks run inside a unit that all of them run.");
  }
  require_same_writes(requests);
  return requests;
}

void Coordinator::store_writes(ParameterGroup& unit, bool ends_forward) {
  if (const auto fingerprint = unit.store_writes(ends_forward))
    written_since_round_.push_back({unit.schedule.id, *fingerprint});
}

void Coordinator::require_same_writes(const std::vector<Request>& requests) const {
  const std::vector<GatherRequest>& first = requests.front().written_before;
  for (std::size_t rank = 1; rank < requests.size(); ++rank) {
    const std::vector<GatherRequest>& other = requests[rank].written_before;
    if (first == other) continue;
    const auto [in_first, in_other] = std::mismatch(first.begin(), first.end(), other.begin(), other.end());
    throw Error(
        "the parameters of unit '", unit((in_first == first.end() ? in_other : in_first)->unit)->name,
        "' were changed in place while they were gathered, in different ways on rank 0 and rank ", rank,
        ". Each rank has kept the change to its own rows. Make the same change on every rank, or change a clone.");
  }
}

// A message that was cut short leaves no place at which the ranks could agree to go on.
std::vector<std::string> Coordinator::share(const Request& request, const std::string& message) {
  std::vector<std::string> messages;
  guard(
      request, [&] { messages = transport_->share(message); }, [&] { return transport_->ranks() == 1; });
  return messages;
}

void Coordinator::carry_out(const Request& request, const std::function<void()>& transfers) {
  guard(request, transfers, [&] { return roll_call_.are_all_at(transport_->place()); });
}

void Coordinator::wait_for(const Request& request, const std::function<void()>& work) {
  guard(request, work, [] { return true; });
}

void Coordinator::guard(const Request& request, const std::function<void()>& work,
                        const std::function<bool()>& is_in_step) {
  if (!failure_.empty()) throw Error("the ranks lost touch earlier, ", failure_, ". Restart the job.");
  const auto fail = [&](const std::string& cause) {
    failure_ = "while rank " + std::to_string(transport_->rank()) + " was " + activity_of(request) + ": " + cause;
    transport_->give_up();
  };
  try {
    work();
  } catch (const CommunicationFailure& failure) {
    fail(failure.what());
    throw Error("", failure_, ". ", kAfterFailure);
  } catch (const std::exception& error) {
    if (!is_in_step()) fail(error.what());
    throw;
  }
}

void Coordinator::agree_on(const Description& description, Request request) {
  request.needed.signature = signature_of(description);
  if (!all_need_the_same(meet(request))) compare(description, request);
}

void Coordinator::enrol(const std::vector<GroupRef>& units) {
  Description description;
  for (std::size_t index = 0; index < units.size(); ++index) {
    units[index]->refresh();
    // The root's name is only that of its class.
    description.push_back({"Unit " + std::to_string(index) + " is", index == 0 ? "" : "'" + units[index]->name + "'"});
    const Description facts = units[index]->describe();
    description.insert(description.end(), facts.begin(), facts.end());
  }
  description.push_back({"Unit " + std::to_string(units.size()) + " is", "absent"});

  agree_on(description, {.purpose = Purpose::Enrol, .subject = units.front()->name});
  std::erase_if(units_, [](const auto& entry) { return entry.second.expired(); });
  for (const GroupRef& unit : units) {
    if (unit->schedule.id == kNoGroup) units_[unit->schedule.id = next_id_++] = unit;
  }
}

void Coordinator::explain_mismatch(const ParameterGroup& unit, const Request& request) {
  compare(unit.describe(), request);
  throw Error("ranks disagree about unit '", unit.name, "'. Change it in the same way on every rank.");
}

void Coordinator::compare(const Description& description, const Request& request) {
  require_same(wire::decode_each<Description>(share(request, wire::encode(description))));
}

GroupRef Coordinator::unit(GroupId id) const {
  const auto entry = units_.find(id);
  GroupRef unit = entry == units_.end() ? nullptr : entry->second.lock();
  if (!unit) throw Error("another rank is using a model that this rank has deleted. Keep it alive on every rank.");
  return unit;
}

std::vector<GroupRef> Coordinator::units() const {
  std::vector<GroupRef> alive;
  for (const auto& [id, weak] : units_) {
    if (GroupRef unit = weak.lock()) alive.push_back(std::move(unit));
  }
  return alive;
}

std::vector<std::string> messages_of(const std::vector<Request>& requests) {
  std::vector<std::string> messages;
  messages.reserve(requests.size());
  for (const Request& request : requests) messages.push_back(request.message);
  return messages;
}

bool all_need_the_same(const std::vector<Request>& requests) {
  return std::all_of(requests.begin(), requests.end(),
                     [&](const Request& r) { return r.needed == requests[0].needed; });
}

std::vector<GroupId> agreed_prefetch(const std::vector<Request>& requests) {
  std::vector<GroupId> units;
  for (const GatherRequest& wish : requests.front().prefetch) {
    const auto wants = [&](const Request& r) {
      return std::find(r.prefetch.begin(), r.prefetch.end(), wish) != r.prefetch.end();
    };
    if (std::all_of(requests.begin(), requests.end(), wants)) units.push_back(wish.unit);
  }
  return units;
}

}  // namespace isoshard
