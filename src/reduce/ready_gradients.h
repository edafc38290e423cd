// What a rank says of its gradients before they are exchanged.
#pragma once

#include <cstdint>
#include <limits>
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

// A table whose gradient travels as in touched_rows.h.
struct PackedTable {
  std::uint32_t parameter = 0;
  std::int64_t row_capacity = 0;

  bool operator==(const PackedTable&) const = default;
  auto fields() { return std::tie(parameter, row_capacity); }
};

// A backward's own gradients come after any that were accumulated with an index.
inline constexpr std::int64_t kLastWave = std::numeric_limits<std::int64_t>::max();

// "I am done with this unit in this backward, and these are my gradients."
struct ReadyGradients {
  GatherRequest group;
  // Rank r's term is that of micro-batch `wave * ranks + r`.
  std::int64_t wave = kLastWave;
  bool is_withheld = false;             // Synchronisation is off on this rank.
  std::vector<c10::ScalarType> dtypes;  // By parameter; `kUnused` for one that this rank did not use.

  std::vector<PackedTable> packed;

  bool creates_graph = false;
  // Of what a replicated unit's `.grad` holds already. Each rank adds to its own rows of that, for all.
  std::uint64_t existing = 0;

  // Zero for a gradient that travels whole.
  std::int64_t row_capacity_of(std::size_t parameter) const {
    for (const PackedTable& table : packed) {
      if (table.parameter == parameter) return table.row_capacity;
    }
    return 0;
  }

  bool operator==(const ReadyGradients&) const = default;
  auto fields() { return std::tie(group, wave, is_withheld, dtypes, packed, creates_graph, existing); }
};

}  // namespace isoshard
