// The engine behind the public handles. It takes events from front ends and from autograd, one at a time, and
// passes each to the forward pass or to the backward that is under way.
#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "engine/backward_pass.h"
#include "engine/call.h"
#include "engine/coordinator.h"
#include "engine/forward_pass.h"

namespace isoshard {

class Scheduler : public std::enable_shared_from_this<Scheduler> {
 public:
  // Every entry into the engine holds one of these. A front end's callbacks may enter again.
  class Entry {
   public:
    explicit Entry(Scheduler& scheduler) : lock_(scheduler.mutex_) {}

   private:
    std::lock_guard<std::recursive_mutex> lock_;
    internals::QuietScope quiet_;
  };

  explicit Scheduler(std::unique_ptr<Transport> transport)
      : coordinator_(std::move(transport)), forward_(coordinator_) {}

  Coordinator& coordinator() { return coordinator_; }

  void before_forward(const UnitRef& unit);
  std::vector<at::Tensor> after_forward(const UnitRef& unit, std::vector<at::Tensor> outputs, bool more_follows);
  void abandon_forward(const UnitRef& unit);

  void gather(const UnitRef& unit);
  void release(const UnitRef& unit);

  Parameter::GradientGate gate_for(const UnitRef& unit);

  std::vector<std::string> share(const std::string& purpose, const std::string& message);

 private:
  struct Frame {
    UnitRef unit;
    internals::Sequence begin;
    bool records_graph;
    bool is_in_backward;
  };

  Frame pop_frame(const UnitRef& unit);
  bool hook_outputs(const Frame& frame, const std::vector<at::Tensor>& outputs);
  void hook_node(internals::Node& node, const Call& call);
  void settle(const Frame& frame, bool must_stay);

  BackwardPass& backward();
  void finish_backward();
  void abandon_backward();
  static void announce(const std::vector<UnitRef>& units);

  std::recursive_mutex mutex_;
  Coordinator coordinator_;
  ForwardPass forward_;
  std::vector<Frame> frames_;
  std::deque<Call> calls_;
  std::shared_ptr<BackwardPass> backward_;
};

}  // namespace isoshard
