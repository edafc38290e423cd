#include "engine/forward_pass.h"

#include <algorithm>
#include <utility>

namespace isoshard {

void ForwardPass::begin(const UnitRef& root) {
  ++number_;
  root_ = root;
  ranks_met_at_root_ = false;
}

void ForwardPass::finish() {
  const UnitRef root = root_;
  if (last_gathered_) last_gathered_->schedule.successor.reset();
  abandon();
  // Without this round, a rank that skipped the last unit would leave the others waiting for it.
  if (ranks_met_at_root_ && root->schedule.has_nested_units) {
    coordinator_.meet({.purpose = Purpose::EndForward, .subject = root->name, .needed = {root->schedule.id}});
  }
}

void ForwardPass::abandon() {
  drop_prefetch();
  root_.reset();
  last_gathered_.reset();
}

bool ForwardPass::is_fresh(const UnitState& unit) const {
  return unit.residence() == Residence::Gathered &&
         (unit.schedule.is_held || (root_ && unit.schedule.gathered_in_forward == number_));
}

void ForwardPass::gather(const UnitRef& unit) {
  unit->require_unwritten();
  if (unit->schedule.running_calls > 0) return;
  if (unit->residence() == Residence::Gathered && !is_fresh(*unit)) unit->release();
  if (unit->residence() != Residence::Gathering) unit->refresh();
  if (unit->residence() == Residence::Gathered) return;

  if (unit->schedule.id == kNoUnit) coordinator_.enrol({unit});
  if (unit->is_replicated()) {
    unit->start_gather(unit->publish(coordinator_.transport()));
    unit->finish_gather();
  } else {
    gather_shards(unit);
  }
  unit->schedule.gathered_in_forward = root_ ? number_ : 0;
}

UnitRef ForwardPass::choose_prefetch(const UnitRef& unit) {
  if (!root_ || !coordinator_.transport().works_in_background()) return nullptr;
  if (last_gathered_) last_gathered_->schedule.successor = unit;
  last_gathered_ = unit;

  UnitRef next = unit->schedule.successor.lock();
  if (!next || next == unit || next->schedule.model != root_->schedule.model || is_fresh(*next)) return nullptr;
  next->require_unwritten();
  next->release();
  next->refresh();
  return next;
}

void ForwardPass::gather_shards(const UnitRef& unit) {
  if (prefetched_ != unit) drop_prefetch();
  prefetched_.reset();
  const UnitRef next = choose_prefetch(unit);

  const Request request{.purpose = Purpose::Gather,
                        .subject = unit->name,
                        .needed = wish_for(*unit),
                        .is_on_its_way = unit->residence() == Residence::Gathering,
                        .prefetch = next ? wish_for(*next) : Wish{}};
  prefetched_ = unit;  // So that a failed round drops it.
  const std::vector<Request> requests = coordinator_.meet(request);
  if (!all_need_the_same(requests)) coordinator_.explain_mismatch(*unit, request);
  ranks_met_at_root_ = ranks_met_at_root_ || unit == root_;

  coordinator_.carry_out(request, [&] {
    if (!std::all_of(requests.begin(), requests.end(), std::mem_fn(&Request::is_on_its_way))) {
      unit->start_gather(unit->publish(coordinator_.transport()));
    }
    prefetched_ = agreed_prefetch(requests) == kNoUnit ? nullptr : next;
    if (prefetched_) prefetched_->start_gather(prefetched_->publish(coordinator_.transport()));
    unit->finish_gather();
  });
}

void ForwardPass::drop_prefetch() {
  const UnitRef unit = std::exchange(prefetched_, nullptr);
  if (unit && unit->residence() == Residence::Gathering) unit->release();
}

}  // namespace isoshard
