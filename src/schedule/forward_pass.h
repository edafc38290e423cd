// Gathers units outside a backward, where all ranks must need the same unit at the same time.
#pragma once

#include <cstdint>
#include <set>
#include <vector>

#include "schedule/coordinator.h"

namespace isoshard {

class ForwardPass {
 public:
  // For a gather outside any forward.
  explicit ForwardPass(Coordinator& coordinator) : coordinator_(coordinator) {}

  // For an outermost forward, whose number is not zero. Only inside one is it safe to prefetch, or to reuse a gathered
  // copy: after it, the optimizer may step at any time.
  ForwardPass(Coordinator& coordinator, UnitRef root, std::uint64_t number)
      : coordinator_(coordinator), number_(number), root_(std::move(root)) {}
  void finish();
  void abandon();

  void gather(const UnitRef& unit, bool records_graph);

 private:
  bool is_fresh(const UnitState& unit) const;
  void begin_trials();
  std::vector<Wish> choose_prefetch(const UnitRef& unit);
  void gather_shards(const UnitRef& unit, bool records_graph, bool was_watched, bool was_stale);
  bool needs_no_round(const UnitRef& unit) const;
  bool must_compare_replicas(const UnitState& unit) const;
  void drop_prefetch();
  void end();

  Coordinator& coordinator_;
  std::uint64_t number_ = 0;
  UnitRef root_;
  bool ranks_met_at_root_ = false;
  UnitRef last_gathered_;
  std::set<UnitRef> prefetched_;
};

}  // namespace isoshard
