// What a rank tells the others when it needs something from them.
//
// Ranks move in rounds. In a round each sends one request, and then all work out the same transfers from the same
// requests. No transfer starts any other way, so ranks that disagree get an error, never a hang or mixed-up data.
#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

#include "reduce/ready_gradients.h"
#include "unit/parameter_group.h"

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
  bool records_graph = false;
  std::vector<GatherRequest> prefetch;
  std::vector<std::uint64_t> shards;  // Under HSDP, the fingerprints of `needed`'s, if they are new.

  BackwardStage stage = BackwardStage::Running;
  std::uint32_t earlier_rounds = 0;  // In this backward.
  std::vector<ReadyGradients> offers;

  std::string message;
  std::vector<GroupId> used_before;
  std::vector<GatherRequest>
      written_before;  // Gathered copies that the user wrote to, each with a fingerprint of the result.

  auto fields() {
    return std::tie(purpose, subject, needed, is_on_its_way, was_watched, was_stale, records_graph, prefetch, shards,
                    stage, earlier_rounds, offers, message, used_before, written_before);
  }
};

}  // namespace isoshard
