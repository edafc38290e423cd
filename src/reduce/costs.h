// What one unit's gathers and exchanges send and hold, on each route.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "isoshard/plan.h"
#include "layout/layout.h"

namespace isoshard {

// In bytes.
struct Cost {
  // By all ranks together.
  double within_hosts = 0;
  double between_hosts = 0;
  // By rank 0.
  std::int64_t sent = 0;
  std::int64_t sent_to_spread = 0;  // Folded pieces, which `Traffic` counts as a gather.
  std::int64_t buffers = 0;
  std::int64_t hidden_sums = 0;
  int hops = 0;
};

// One unit, as a strategy cuts it.
struct PlannedUnit {
  using DtypeOf = std::function<c10::ScalarType(const PlannedParameter&)>;

  PlannedUnit(std::vector<PlannedParameter> uncut, int shards, bool is_replicated);
  Layout layout(const DtypeOf& dtype_of) const;

  std::vector<PlannedParameter> parameters;  // With the dimension that is cut first.
  int shards;
  bool is_replicated;
};

c10::ScalarType planned_sum_dtype(const PlannedParameter& parameter);

// One gather in each group of `layout.ranks()` ranks that are `stride` apart.
Cost cost_of_gather(const Layout& layout, int stride, const PlannedJob& job, bool may_use_ring);
// The same bytes around rings, which is also a ring reduce-scatter's cost.
double ring_bytes_between_hosts(double bytes, int count, int stride, const PlannedJob& job);

// For all of a step's turns. `sent` is for one exchange.
Cost cost_of_reductions(const PlannedUnit& unit, const PlannedJob& job, const std::vector<Turn>& turns);

}  // namespace isoshard
