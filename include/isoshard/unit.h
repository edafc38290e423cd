// A unit: parameters that are gathered together, and whose gradients are exchanged together.
//
// A front end makes one call before the unit's forward and one after. The backward needs none: the unit hooks into
// autograd. Threading is as in engine.h.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "isoshard/engine.h"
#include "isoshard/parameter_store.h"
#include "isoshard/precision.h"
#include "isoshard/unit_options.h"

namespace isoshard {

// Some of a unit's parameters, and the mesh that they lie on. A mixture of experts has one for its dense layers and one
// for its experts.
struct GroupOptions {
  Engine engine;
  std::shared_ptr<ParameterStore> store;
  Strategy strategy = Strategy::Shard;
  Precision precision;
  Placement placement;
};

class ScheduledGroup;

// A cheap handle. The unit lives while a handle or an autograd graph needs it.
class Unit {
 public:
  // The engines must share a scheduler: see `Engine::on_mesh`. Where a call below goes by a parameter's position, it
  // counts through the groups in this order.
  Unit(const std::string& name, std::vector<GroupOptions> groups);

  // Says that these units, with these names, form one model whose root is the first. If any is new to the engine,
  // this is collective, and checks that all ranks wrapped the same thing.
  static void link(const std::vector<std::pair<std::string, Unit>>& model);

  // Declares the order of these units' sums, and starts a new tree. Give all of a model's units in one call, between
  // steps, and the same tree on every rank.
  static void set_reduction_tree(const std::vector<Unit>& units, const ReductionTree& tree);
  const ReductionTree& reduction_tree() const;
  bool has_declared_tree() const;  // The left fold may have been declared too.
  // Divides a replicated unit's parameters, given by their bytes, into runs that each make a group. Such a bucket is
  // exchanged once its own gradients are in, while the backward goes on. Returns each parameter's, counted from 0.
  static std::vector<int> choose_buckets(const Engine& engine, const std::vector<std::int64_t>& bytes);
  // The most pieces that any of them cuts a parameter into.
  static int most_shards(const std::vector<Unit>& units);

  // Whether `Step::make_reproducible` has been called.
  bool is_reproducible() const;
  // What a `Step` has said of the next backward: its k, if it has said that, and whether it is a filler.
  std::optional<std::int64_t> micro_batch() const;
  bool runs_filler() const;
  // Whether it is in a branch that is dealt whole, whose sum `.grad` shows only after the step's last backward.

  // Collective for a sharded unit. If it returns, `after_forward` or `abandon_forward` must follow. A `tag` is for a
  // caller that a signal can interrupt anywhere, and so cannot know whether its forward began or ended.
  void before_forward(std::uintptr_t tag = 0) const;

  // Takes every tensor that the forward returns, and gives back those to return in their place.
  // With `more_follows`, another part of this unit's forward is still to run, so it stays gathered.
  std::vector<at::Tensor> after_forward(std::vector<at::Tensor> outputs, bool more_follows = false) const;

  // For a forward that threw. With a `tag`, it does nothing unless the forward with that tag is still open.
  void abandon_forward(std::uintptr_t tag = 0) const;

  // Collective for a sharded unit. Gathers it, and leaves it so until a forward, a backward or `release` lets it go.
  // What the user writes to a gathered parameter reaches the stored one at any of those.
  void gather() const;
  void release() const;

  // Collective for a sharded unit. Starts the transfer, and returns.
  void start_gather() const;
  // Whether the next call would return at once.
  bool has_arrived() const;
  // Waits for it, and leaves the unit as `gather` does. False if a forward or `release` has already let it go.
  bool finish_gather() const;

  // Names the units to start gathering when this one's forward, or its backward, begins. With none, the engine
  // takes the next one.
  void set_forward_prefetch(const std::vector<Unit>& units) const;
  void set_backward_prefetch(const std::vector<Unit>& units) const;

  // Collective. The first starts to exchange all that waits in this unit's model. `.grad` has the result after the
  // second, or once the next backward has begun.
  void start_reduce() const;
  void finish_reduce() const;

  // Drops what has added up while synchronisation was off.
  void discard_kept_gradients() const;

  // The parameters, by position, whose gradients wait for an exchange. In a sharded unit, `.grad` does not show them.
  std::vector<std::size_t> kept_gradients() const;

  // Those since the last call, under `Behaviour::fingerprints_terms`. If the unit has several groups, ask each.
  std::vector<TermFingerprints> take_term_fingerprints() const;

  // Whether any kept gradients wait for the rest of a branch that was dealt whole. No `.grad` shows them.
  bool has_open_branch() const;

  // The user has cleared these parameters' `.grad`, so what was kept for them goes too.
  void note_cleared_gradients(const std::vector<std::size_t>& parameters) const;

  // The user has loaded other values into the parameters. Under HSDP the next forward compares the replicas again.
  void note_loaded() const;

  // Call it before and after an optimizer's step. Replicas are compared after any change that is not between the two.
  void note_step(bool has_ended) const;

  // Drops the references that autograd's nodes hold to the shards, until the next forward.
  void let_go_of_shards() const;

  // Sends the gradient of an embedding lookup in one of the unit's tables to that table's fp32 sum. `after_forward`
  // does this for all the lookups that it can see. Returns false if the table is not this unit's.
  bool widen_lookup(const at::Tensor& rows) const;

  // A tensor of zeros, shaped like the table, whose gradient joins the table's fp32 sum. It takes no memory.
  // It is for compiled code, where the engine cannot see lookups. Undefined unless `table` is a trainable,
  // gathered parameter of this unit.
  at::Tensor lookup_sink(const at::Tensor& table) const;

  // The first reads the first group's, and the second sets every group's.
  Behaviour behaviour() const;
  void set_behaviour(const Behaviour& behaviour) const;

  // One group alone, for a behaviour or figures of its own.
  Unit group(std::size_t index) const;

  const std::string& name() const;
  UnitStats stats() const;

 private:
  friend class Step;
  using Groups = std::vector<std::shared_ptr<ScheduledGroup>>;

  Unit(std::shared_ptr<Scheduler> scheduler, Groups groups);
  void reach_in_backward(bool leaves_exchanges_running) const;
  std::vector<std::vector<std::weak_ptr<ScheduledGroup>>> groups_to_prefetch(const std::vector<Unit>& units) const;

  std::shared_ptr<Scheduler> scheduler_;
  Groups groups_;
};

// Whether a backward from these tensors reaches a unit, or a parameter of one.
bool reaches_a_unit(const std::vector<at::Tensor>& outputs);

// For a gathered copy or a view of one, an alias that keeps the memory after the unit's release. Otherwise undefined.
at::Tensor lasting_alias(const at::Tensor& tensor);

// Whether a user has hooked the autograd node that adds to this leaf's `.grad`.
bool has_accumulator_hooks(const at::Tensor& leaf);

}  // namespace isoshard
