// Gathers units outside a backward, where all ranks must need the same unit at the same time.
#pragma once

#include <cstdint>

#include "engine/coordinator.h"

namespace isoshard {

class ForwardPass {
 public:
  explicit ForwardPass(Coordinator& coordinator) : coordinator_(coordinator) {}

  // These bracket an outermost forward. Only inside one is it safe to prefetch, or to reuse a gathered copy: after
  // it, the optimizer may step at any time.
  void begin(const UnitRef& root);
  void finish();
  void abandon();

  void gather(const UnitRef& unit);

 private:
  bool is_fresh(const UnitState& unit) const;
  UnitRef choose_prefetch(const UnitRef& unit);
  void gather_shards(const UnitRef& unit);
  void drop_prefetch();

  Coordinator& coordinator_;
  std::uint64_t number_ = 0;
  UnitRef root_;
  bool ranks_met_at_root_ = false;
  UnitRef last_gathered_;
  UnitRef prefetched_;
};

}  // namespace isoshard
