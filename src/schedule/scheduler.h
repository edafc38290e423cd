// The engine behind the public handles. It takes events from front ends and from autograd, one at a time, and
// passes each to the forward or the backward that its thread is running.
#pragma once

#include <deque>
#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "schedule/backward_pass.h"
#include "schedule/call.h"
#include "schedule/coordinator.h"
#include "schedule/forward_pass.h"

namespace isoshard {

class Scheduler : public std::enable_shared_from_this<Scheduler> {
 public:
  // Every entry into the engine holds one of these. A front end's callbacks may enter again.
  class Entry {
   public:
    explicit Entry(Scheduler& scheduler) : lock_(scheduler.mutex_), depth_(scheduler.depth_) { ++depth_; }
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

  explicit Scheduler(Connection connection) : coordinator_(std::move(connection)) {}

  Coordinator& coordinator() { return coordinator_; }

  // See `Unit::before_tagged_forward`. Zero is no tag.
  void before_forward(const GroupRef& unit, std::uintptr_t tag);
  std::vector<at::Tensor> after_forward(const GroupRef& unit, std::vector<at::Tensor> outputs, bool more_follows);
  void abandon_forward(const GroupRef& unit, std::uintptr_t tag);

  void gather(const GroupRef& unit);
  void release(const GroupRef& unit);

  GradientTaps::Gate gate_for(const GroupRef& unit);

  std::vector<std::string> share(const std::string& purpose, const std::string& message);

 private:
  struct Frame {
    GroupRef unit;
    std::thread::id thread;
    std::uintptr_t tag;
    internals::Sequence begin;
    bool records_graph;
    bool is_in_backward;
  };

  // An outermost forward and the calls that are open in it.
  struct Forward {
    ForwardPass pass;
    std::vector<Frame> frames;
  };
  using Forwards = std::list<Forward>;

  Forwards::iterator forward_around(const GroupRef& unit);
  std::pair<Forwards::iterator, Frame> pop_frame(const GroupRef& unit);
  void abandon_if_over(Forwards::iterator forward);
  bool hook_outputs(const Frame& frame, const std::vector<at::Tensor>& outputs);
  void hook_node(internals::Node& node, const Call& call);
  void settle(const Frame& frame, bool must_stay);

  BackwardPass& backward();
  void finish_backward(const std::shared_ptr<BackwardPass>& pass);
  void abandon_backward(const std::shared_ptr<BackwardPass>& pass);
  void announce(const std::vector<GroupRef>& units);

  std::recursive_mutex mutex_;
  int depth_ = 0;
  Coordinator coordinator_;
  Forwards forwards_;
  std::uint64_t forwards_begun_ = 0;
  std::deque<Call> calls_;
  std::vector<std::shared_ptr<BackwardPass>> backwards_;  // On several ranks, at most one.
};

}  // namespace isoshard
