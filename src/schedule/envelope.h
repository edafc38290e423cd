// A request as it travels in a real round, with what concerns the replay, and the checks that all ranks then make.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "schedule/replayer.h"
#include "schedule/request.h"

namespace isoshard {

// Where a rank stands in a replayed backward that some rank has left. That takes a round of its own.
enum class Standing : std::uint8_t { NotAsked, Leaving, Following, Finished };

struct Envelope {
  Request request;
  std::vector<GatherRequest> written_before;  // Gathered copies that the user wrote to, each with a fingerprint.
  std::vector<GroupId> doubted;               // Groups whose replicas may have come apart.

  bool opens = false;
  std::int64_t recording = 0;  // That this rank would replay.
  bool is_repeatable = false;  // The forward that this round closes.

  // How far this rank followed the replay that it has just left.
  std::int64_t rounds_followed = 0;
  std::int64_t transfers_started = 0;
  bool was_abandoned = false;
  Standing standing = Standing::NotAsked;

  bool operator==(const Envelope&) const = default;
  auto fields() {
    return std::tie(request, written_before, doubted, opens, recording, is_repeatable, rounds_followed,
                    transfers_started, was_abandoned, standing);
  }
};

using Envelopes = ByRank<Envelope>;
using NameOf = std::function<std::string(GroupId)>;

// Each throws the same error on every rank, or on none.
void require_in_step(const Requests& requests, const NameOf& name_of);
// A rank that finds its prefetched copy stale asks for a round that the others do not expect.
void require_stale_on_all_or_none(const Requests& requests);
void require_same_writes(const Envelopes& envelopes, const NameOf& name_of);

// If ranks left a replayed forward at different places: the requests of the round in which the first of them did.
std::optional<Requests> first_parting(const Envelopes& envelopes, const Recording& recording);

// A group whose signature differs between the ranks, or `kNoGroup`.
GroupId mismatched_group(const Requests& requests);

// The error for ranks that left a replayed backward at different places, or nothing if they did not.
std::string explain_leaving(const Envelopes& envelopes);

}  // namespace isoshard
