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

#include "engine/unit_state.h"

namespace isoshard {

enum class Purpose : std::uint8_t { Enrol, Gather, EndForward, Backward, Share };

struct Wish {
  UnitId unit = kNoUnit;
  std::uint64_t signature = 0;

  bool operator==(const Wish&) const = default;
  auto fields() { return std::tie(unit, signature); }
};

inline Wish wish_for(UnitState& unit) { return {unit.schedule.id, unit.signature()}; }

// A table whose gradient travels as in touched_rows.h.
struct PackedTable {
  std::uint32_t parameter = 0;
  std::int64_t room = 0;

  bool operator==(const PackedTable&) const = default;
  auto fields() { return std::tie(parameter, room); }
};

// "I am done with this unit in this backward, and these are my gradients."
struct Offer {
  Wish unit;
  bool is_withheld = false;             // Synchronisation is off on this rank.
  std::vector<c10::ScalarType> dtypes;  // By parameter; `kUnused` for one that this rank did not use.

  std::vector<PackedTable> packed;

  bool creates_graph = false;
  // Of what a replicated unit's `.grad` holds already. Each rank adds to its own rows of that, for all.
  std::uint64_t existing = 0;

  // Zero for a gradient that travels whole.
  std::int64_t room_for(std::size_t parameter) const {
    for (const PackedTable& table : packed) {
      if (table.parameter == parameter) return table.room;
    }
    return 0;
  }

  auto fields() { return std::tie(unit, is_withheld, dtypes, packed, creates_graph, existing); }
};

enum class BackwardStage : std::uint8_t {
  Running,
  Sharing,   // Waiting in `Engine::share`.
  Draining,  // Autograd has finished, but some gradients are still to be offered.
  Done,
};

struct Request {
  Purpose purpose = Purpose::Share;
  std::string subject;  // A unit's name, or what a share is for.

  Wish needed;
  bool is_on_its_way = false;  // `needed` was prefetched.
  bool was_watched = false;    // That, or it is on trial.
  bool was_stale = false;      // Its shards have changed since.
  bool records_graph = false;
  std::vector<Wish> prefetch;
  std::vector<std::uint64_t> shards;  // Under HSDP, the fingerprints of `needed`'s, if they are new.

  BackwardStage stage = BackwardStage::Running;
  std::uint32_t earlier_rounds = 0;  // In this backward.
  std::vector<Offer> offers;

  std::string message;
  std::vector<UnitId> used_before;
  std::vector<Wish> written_before;  // Gathered copies that the user wrote to, each with a fingerprint of the result.

  auto fields() {
    return std::tie(purpose, subject, needed, is_on_its_way, was_watched, was_stale, records_graph, prefetch, shards,
                    stage, earlier_rounds, offers, message, used_before, written_before);
  }
};

}  // namespace isoshard
