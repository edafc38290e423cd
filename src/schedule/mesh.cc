#include "schedule/mesh.h"

#include <c10/util/ScopeExit.h>

#include "isoshard/error.h"

namespace isoshard {

void Mesh::Entry::require_idle_engine(const std::string& purpose) const {
  if (!interrupts()) return;
  throw Error("", purpose, " has interrupted the engine's own work, as a signal's handler can. Set a flag in the ",
              "handler, and act on it between steps.");
}

Mesh::Mesh(std::unique_ptr<Network> network, int number)
    : number_(number),
      network_(std::move(network)),
      coordinator_(*network_),
      reducer_(*network_),
      gather_stream_(network_->works_in_background()) {}

void Mesh::note_call(const Call& call) {
  // Calls that no backward ever uses up would otherwise pile up. A forgotten call still has the hooks on its outputs.
  constexpr std::size_t kMostCalls = 1 << 14;
  if (calls_.size() == kMostCalls) calls_.pop_front();
  calls_.push_back(call);
}

// Ranks may wait for them at different times. Their transfers still start in one order: before any later round's.
void Mesh::leave_exchanges_running() {
  has_running_exchanges_ = true;
  coordinator_.defer([this] { reducer_.start_remaining_transfers(); });
}

void Mesh::finish_exchanges() {
  if (!std::exchange(has_running_exchanges_, false)) return;
  auto dropping = c10::make_scope_exit([&] { reducer_.abandon(); });
  coordinator_.carry_out({.purpose = Purpose::Backward}, [&] { reducer_.finish(); });
  dropping.release();
}

void Mesh::announce_gradients() {
  const std::vector<GroupRef> groups = reducer_.take_finished();
  if (groups.empty() || coordinator_.is_backward_spoiled()) return;
  const auto restore = c10::make_scope_exit([this, depth = std::exchange(depth_, 0)] { depth_ = depth; });
  for (const GroupRef& group : groups) {
    group->store().announce_gradients();
    // A hook may change the list.
    for (const auto& parameter : std::vector(group->parameters())) parameter->taps().announce_gradient();
  }
}

}  // namespace isoshard
