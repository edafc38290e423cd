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
  ForwardPass(Coordinator& coordinator, GroupRef root, std::uint64_t number)
      : coordinator_(coordinator), number_(number), root_(std::move(root)) {}
  void finish();
  void abandon();

  void gather(const GroupRef& unit, bool records_graph);

 private:
  bool is_fresh(const ParameterGroup& unit) const;
  void begin_trials();
  std::vector<GatherRequest> choose_prefetch(const GroupRef& unit);
  void gather_shards(const GroupRef& unit, bool records_graph, bool was_watched, bool was_stale);
  bool needs_no_round(const GroupRef& unit) const;
  bool must_compare_replicas(const ParameterGroup& unit) const;
  void drop_prefetch();
  void end();

  Coordinator& coordinator_;
  std::uint64_t number_ = 0;
  GroupRef root_;
  bool ranks_met_at_root_ = false;
  GroupRef last_gathered_;
  std::set<GroupRef> prefetched_;
};

}  // namespace isoshard
