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

class ParameterGroup;

// A cheap handle. The unit lives while a handle or an autograd graph needs it.
class Unit {
 public:
  Unit(const Engine& engine, std::string name, std::shared_ptr<ParameterStore> store, Strategy strategy,
       Precision precision, Placement placement = {});

  // Says that these units, with these names, form one model whose root is the first. If any is new to the engine,
  // this is collective, and checks that all ranks wrapped the same thing.
  static void link(const std::vector<std::pair<std::string, Unit>>& model);

  // Collective for a sharded unit. If it returns, `after_forward` or `abandon_forward` must follow.
  void before_forward() const;

  // For a caller that a signal can interrupt anywhere, and so cannot know whether its forward began or ended.
  // Abandoning does nothing unless a forward with this tag, which must not be zero, is still open.
  void before_tagged_forward(std::uintptr_t tag) const;
  void abandon_tagged_forward(std::uintptr_t tag) const;

  // Takes every tensor that the forward returns, and gives back those to return in their place.
  // With `more_follows`, another part of this unit's forward is still to run, so it stays gathered.
  std::vector<at::Tensor> after_forward(std::vector<at::Tensor> outputs, bool more_follows = false) const;

  // For a forward that threw.
  void abandon_forward() const;

  // Collective for a sharded unit. Gathers it, and leaves it so until a forward, a backward or `release` lets it go.
  // What the user writes to a gathered parameter reaches the stored one at any of those.
  void gather() const;
  void release() const;

  // Names the units to start gathering when this one's forward, or its backward, begins. With none, the engine
  // takes the next one.
  void set_forward_prefetch(const std::vector<Unit>& units) const;
  void set_backward_prefetch(const std::vector<Unit>& units) const;

  // Collective. Exchanges what this unit's model has added up while synchronisation was off, as a backward would.
  void exchange_kept_gradients() const;
  void discard_kept_gradients() const;

  // The parameters, by position, whose gradients wait for an exchange. In a sharded unit, `.grad` does not show them.
  std::vector<std::size_t> kept_gradients() const;

  // The user has cleared these parameters' `.grad`, so what was kept for them goes too.
  void note_cleared_gradients(const std::vector<std::size_t>& parameters) const;

  // The user has loaded other values into the parameters. Under HSDP the next forward compares the replicas again.
  void note_loaded() const;

  // Drops the references that autograd's nodes hold to the shards, until the next forward.
  void let_go_of_shards() const;

  // Sends the gradient of an embedding lookup in one of the unit's tables to that table's fp32 sum. `after_forward`
  // does this for all the lookups that it can see. Returns false if the table is not this unit's.
  bool widen_lookup(const at::Tensor& rows) const;

  // A tensor of zeros, shaped like the table, whose gradient joins the table's fp32 sum. It takes no memory.
  // It is for compiled code, where the engine cannot see lookups. Undefined unless `table` is a trainable,
  // gathered parameter of this unit.
  at::Tensor lookup_sink(const at::Tensor& table) const;

  Behaviour behaviour() const;
  void set_behaviour(const Behaviour& behaviour) const;

  const std::string& name() const;
  UnitStats stats() const;

 private:
  std::vector<std::weak_ptr<ParameterGroup>> states_of(const std::vector<Unit>& units) const;

  std::shared_ptr<Scheduler> scheduler_;
  std::shared_ptr<ParameterGroup> state_;
};

}  // namespace isoshard
