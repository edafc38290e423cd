// What a rank says of its gradients before they are exchanged.
#pragma once

#include <cstdint>
#include <tuple>
#include <vector>

#include "unit/parameter_group.h"

namespace isoshard {

struct GatherRequest {
  GroupId id = kNoGroup;
  std::uint64_t signature = 0;

  bool operator==(const GatherRequest&) const = default;
  auto fields() { return std::tie(id, signature); }
};

inline GatherRequest gather_request_for(ParameterGroup& unit) { return {unit.id(), unit.signature()}; }

// A table whose gradient travels as in direct.h.
struct PackedTable {
  std::uint32_t parameter = 0;
  std::int64_t row_capacity = 0;

  bool operator==(const PackedTable&) const = default;
  auto fields() { return std::tie(parameter, row_capacity); }
};

// Where an exchange lies in the tree. `branch`, `team` and `ends_branch` are as in `Turn`.
struct TreePlace {
  std::int64_t first = 0;  // The k of rank 0's branch, counted from the start of the tree's period.
  std::int64_t branch = 1;
  int team = 1;
  bool ends_branch = true;
  int backward = 0;  // Its number in the micro-batch.

  bool operator==(const TreePlace&) const = default;
  auto fields() { return std::tie(first, branch, team, ends_branch, backward); }
};

// "I am done with this unit in this backward, and these are my gradients."
struct ReadyGradients {
  GatherRequest group;
  // Rank r's term is that of micro-batch `wave * ranks + r`.
  std::int64_t wave = kLastWave;
  bool is_withheld = false;             // Synchronisation is off on this rank.
  std::vector<c10::ScalarType> dtypes;  // By parameter; `kUnused` for one that this rank did not use.

  std::vector<PackedTable> packed;

  bool creates_graph = false;
  // A hash of a replicated unit's existing `.grad`. It must match on all ranks, since each updates one slice for all.
  std::uint64_t existing = 0;
  bool may_clear_existing = false;  // This rank has joined, and so missed any `zero_grad`.

  TreePlace place;
  // By parameter, if this exchange takes what the rank's host or replica has added up before: its dtype, or `kUnused`.
  std::vector<c10::ScalarType> earlier_dtypes;
  // Under HSDP, this replica is adding up its own gradients, or has done so.
  bool has_replica_sums = false;

  bool has_term_or_earlier_sum(std::size_t parameter) const {
    return dtypes[parameter] != kUnused || (!earlier_dtypes.empty() && earlier_dtypes[parameter] != kUnused);
  }

  // Zero for a gradient that travels whole.
  std::int64_t row_capacity_of(std::size_t parameter) const {
    for (const PackedTable& table : packed) {
      if (table.parameter == parameter) return table.row_capacity;
    }
    return 0;
  }

  bool operator==(const ReadyGradients&) const = default;
  auto fields() {
    return std::tie(group, wave, is_withheld, dtypes, packed, creates_graph, existing, may_clear_existing, place,
                    earlier_dtypes, has_replica_sums);
  }
};

}  // namespace isoshard
