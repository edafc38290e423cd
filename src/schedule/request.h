// What a rank tells the others when it needs something from them.
//
// Ranks move in rounds. In a round each sends one request, and then all work out the same transfers from the same
// requests. No transfer starts any other way, so ranks that disagree get an error, never a hang or mixed-up data.
// A pass that repeats takes its rounds from a recording, and sends nothing: see replayer.h.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <string>
#include <tuple>
#include <vector>

#include "comm/by_rank.h"
#include "reduce/ready_gradients.h"

namespace isoshard {

enum class Purpose : std::uint8_t { Enrol, Gather, EndForward, Backward, Share };

enum class BackwardStage : std::uint8_t {
  Running,
  Sharing,   // Waiting in `Engine::share`.
  Draining,  // Autograd has finished, but some gradients are still to be offered.
  Done,
};

struct Request {
  Purpose purpose = Purpose::Share;
  std::string subject;  // A unit's name, or what a share is for.

  GatherRequest needed;
  bool is_on_its_way = false;  // `needed` was prefetched.
  bool was_watched = false;    // That, or it is on trial.
  bool was_stale = false;      // Its shards have changed since.
  bool wants_post_forward_shard = false;
  std::vector<GatherRequest> prefetch;
  std::vector<std::uint64_t> shards;  // Under HSDP, the fingerprints of `needed`'s, if they are new.

  BackwardStage stage = BackwardStage::Running;
  std::uint32_t earlier_rounds = 0;  // In this backward.
  std::vector<ReadyGradients> ready;

  std::string message;
  std::string failure;  // Of this rank's part in a step that all take together.
  std::vector<GroupId> used_before;

  bool operator==(const Request&) const = default;
  auto fields() {
    return std::tie(purpose, subject, needed, is_on_its_way, was_watched, was_stale, wants_post_forward_shard, prefetch,
                    shards, stage, earlier_rounds, ready, message, failure, used_before);
  }
};

using Requests = ByRank<Request>;
using Round = std::shared_ptr<const Requests>;

// What the rank is doing, for an error: "gathering unit 'blocks.2' for a forward".
inline std::string activity_of(const Request& request) {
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

inline std::vector<std::string> messages_of(const Requests& requests) {
  std::vector<std::string> messages;
  for (const auto& [first, end, request] : requests.runs())
    messages.insert(messages.end(), end - first, request.message);
  return messages;
}

inline bool all_need_the_same(const Requests& requests) {
  return requests.all([&](const Request& request) { return request.needed == requests.front().needed; });
}

// The groups that every rank wants prefetched.
inline std::vector<GroupId> agreed_prefetch(const Requests& requests) {
  std::vector<GroupId> groups;
  for (const GatherRequest& wanted : requests.front().prefetch) {
    const auto wants = [&](const Request& r) { return std::ranges::count(r.prefetch, wanted) > 0; };
    if (requests.all(wants)) groups.push_back(wanted.id);
  }
  return groups;
}

}  // namespace isoshard
