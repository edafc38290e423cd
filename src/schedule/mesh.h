// All that a rank keeps for one set of ranks that it trains with. A unit may have parameter groups on several.
//
// Threading: each has a lock of its own, which is held while it waits. So threads on different meshes never stop each
// other.
#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "autograd/torch_internals.h"
#include "reduce/reducer.h"
#include "schedule/backward_progress.h"
#include "schedule/coordinator.h"

namespace isoshard {

class Mesh {
 public:
  // Every entry into the engine holds one of these. A front end's callbacks may enter again.
  class Entry {
   public:
    explicit Entry(Mesh& mesh) : lock_(mesh.mutex_), depth_(mesh.depth_) { ++depth_; }
    ~Entry() { --depth_; }

    // The engine was in the middle of something when this thread came in again, as a signal's handler does.
    bool interrupts() const { return depth_ > 1; }
    // Throws if it does.
    void require_idle_engine(const std::string& purpose) const;

   private:
    std::lock_guard<std::recursive_mutex> lock_;
    int& depth_;
    internals::QuietScope quiet_;
  };

  // Ranks make their meshes in one order, since each is made together. Work on several follows `number`.
  Mesh(std::unique_ptr<Network> network, int number);

  int number() const { return number_; }
  Network& network() const { return *network_; }
  Coordinator& coordinator() { return coordinator_; }
  Reducer& reducer() { return reducer_; }
  std::deque<Call>& calls() { return calls_; }

  void note_call(const Call& call);
  Work start_all_gather(ParameterGroup& group, std::optional<Waiter> waiter = {}) {
    return group.start_all_gather(*network_, gather_stream_, waiter.value_or(group.waiter()));
  }
  void wait_on_cpu_for_gathers() { gather_stream_.synchronize(network_->device()); }

  // For exchanges that have outlived their backward. The first lets them run, and the second waits for them.
  void leave_exchanges_running();
  void finish_exchanges();

  // Runs users' hooks for the gradients that have become final. They may call the engine.
  void announce_gradients();

 private:
  std::recursive_mutex mutex_;
  int depth_ = 0;
  int number_;
  std::unique_ptr<Network> network_;
  Coordinator coordinator_;
  Reducer reducer_;
  bool has_running_exchanges_ = false;
  SideStream gather_stream_;
  std::deque<Call> calls_;
};

// Calls `visit(group)` on each, under its mesh's lock.
template <typename Visit>
void for_each_locked(const std::vector<ScheduledRef>& groups, const Visit& visit) {
  for (const ScheduledRef& group : groups) {
    const Mesh::Entry entry(*group->mesh());
    visit(*group);
  }
}

}  // namespace isoshard
