// One rank's engine, behind the public handles. All of the rank's models and meshes share it. It takes events from
// front ends and from autograd, and passes each to the forward or the backward that its thread is running.
//
// Threading: its own lock guards only the lists of those, and is never held in a wait. The work is done under a mesh's.
#pragma once

#include <exception>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "schedule/backward_pass.h"
#include "schedule/forward_pass.h"
#include "schedule/mesh.h"

namespace isoshard {

class Scheduler : public std::enable_shared_from_this<Scheduler> {
 public:
  std::shared_ptr<Mesh> add_mesh(std::unique_ptr<Network> network);

  // See `Unit::before_forward`. Zero is no tag.
  void before_forward(const ScheduledRef& group, std::uintptr_t tag);
  void after_forward(const ScheduledRef& group, const std::vector<at::Tensor>& outputs, bool more_follows);
  void abandon_forward(const ScheduledRef& group, std::uintptr_t tag);

  // Unless it `waits`, the transfer is left on its way.
  void gather(const ScheduledRef& group, bool waits);
  static void release(const ScheduledRef& group);

  GradientTaps::Gate gate_for(const ScheduledRef& group);

  // The backward that this thread is running may end before the model's last exchanges have.
  void leave_exchanges_running(const Model& model);

  // A round for `request`, within this thread's backward if it is in one. `tally` becomes that of all ranks.
  Round share(const std::shared_ptr<Mesh>& mesh, Request request, Tally* tally = nullptr);

 private:
  struct Frame {
    ScheduledRef group;
    std::thread::id thread;
    std::uintptr_t tag;
    internals::Sequence begin;
    bool records_graph;
    bool is_in_backward;
  };

  // An outermost forward and the calls that are open in it. Its passes are by the mesh's number.
  struct Forward {
    std::uint64_t number;
    std::vector<Frame> frames;
    std::map<int, ForwardPass> passes;
    std::vector<std::shared_ptr<Mesh>> meshes;
  };
  using ForwardRef = std::shared_ptr<Forward>;

  struct Backward {
    internals::GraphTask task;
    std::vector<std::thread::id> threads{std::this_thread::get_id()};
    std::map<int, std::shared_ptr<BackwardPass>> passes;

    // Whether this thread is running this backward, or one that is nested in it.
    bool claims_this_thread();
  };
  using BackwardRef = std::shared_ptr<Backward>;

  ForwardRef forward_around(const ScheduledGroup& group);
  ForwardPass& pass_of(Forward& forward, const ScheduledRef& group);
  std::pair<ForwardRef, Frame> pop_frame(const ScheduledRef& group);
  void end_if_over(const ForwardRef& forward, bool has_failed);
  bool hook_outputs(const Frame& frame, const std::vector<at::Tensor>& outputs);
  void hook_node(internals::Node& node, const Call& call);
  static void release_if_idle(ScheduledGroup& group);
  static void settle(const Frame& frame, bool must_stay);

  std::shared_ptr<BackwardPass> backward_for(const ScheduledGroup& group);
  std::shared_ptr<BackwardPass> backward_on(const std::shared_ptr<Mesh>& mesh);
  BackwardRef begin_backward();
  void finish_backward(const BackwardRef& backward);
  void abandon_backward(const BackwardRef& backward);
  void abandon_own_backwards();

  std::recursive_mutex mutex_;
  int meshes_ = 0;
  std::list<ForwardRef> forwards_;
  std::uint64_t forwards_begun_ = 0;
  std::exception_ptr abandoning_failure_;  // A destructor met it, so the next forward throws it.
  std::list<BackwardRef> backwards_;       // On several ranks, at most one for each mesh.
};

}  // namespace isoshard
