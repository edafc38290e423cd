// One optimizer step of a model: which rank runs each micro-batch k, where its gradients enter the sum, and what its
// random numbers are seeded from.
//
//   Step step(engine, units, {.seed = 7, .number = n, .micro_batches = 12});
//   step.run([&](std::int64_t k) { loss_of(k).backward(); });
//
// A model that no Step tells of k counts for itself: each backward is a micro-batch, and clearing `.grad` ends the
// step. Threading is as in engine.h.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>
#include <vector>

#include "isoshard/reduction_tree.h"
#include "isoshard/unit.h"

namespace isoshard {

// A seed of 56 bits, unrelated to that of any other arguments. A run's bits depend on it, so it never changes.
std::uint64_t derive_seed(std::string_view purpose, const std::vector<std::uint64_t>& numbers);

struct StepOptions {
  std::uint64_t seed = 0;   // The run's.
  std::int64_t number = 0;  // How many steps came before.
  // Over all ranks. Unset for a loop that does not say, whose micro-batches are dealt round-robin.
  std::optional<std::int64_t> micro_batches;
  // Whole branches of this tree go to one rank or one host where they fit, which saves traffic and changes no bit. It
  // is the model's tree, or else the left fold, which deals round-robin. Unset, so is the deal, but the model
  // counts for itself, so it may go on from an earlier step's `.grad` or switch synchronisation off.
  std::optional<ReductionTree> dealt_by = ReductionTree();
  int shards = 1;  // As for `Deal`.
};

// A cheap value. What `begin` and `hold` set lasts in the units, until any Step of theirs changes it.
class Step {
 public:
  // Micro-batches go to the ranks of `engine`. Groups on another mesh, such as experts', number their own terms.
  Step(Engine engine, std::vector<Unit> model, const StepOptions& options);

  // From now on these units sum by rule 7 of docs/numerics.md, with this tree: the left fold is a tree too, switching
  // synchronisation off changes no bit, and all backwards until `end` belong to one micro-batch.
  static void make_reproducible(const std::vector<Unit>& model, const ReductionTree& tree);

  const StepOptions& options() const { return options_; }
  const Deal& deal() const { return deal_; }
  // The k of this rank's micro-batch with that index. All ranks have `deal().turns()` of them.
  std::int64_t micro_batch(std::int64_t index) const { return deal_.micro_batch(engine_.rank(), index); }
  // A rank that has no micro-batch left still has to take part in the others' transfers.
  bool is_filler(std::int64_t k) const { return options_.micro_batches && k >= *options_.micro_batches; }
  std::uint64_t seed_for(std::int64_t k, std::string_view purpose) const;

  // Collective. Calls `body` for each of this rank's micro-batches, with torch's generators seeded by its k, and then
  // puts them back. A filler gets a real k again, and its gradients are dropped.
  void run(const std::function<void(std::int64_t k)>& body) const;

  // What `run` is made of. The backwards between the two are those of micro-batch k.
  void begin(std::int64_t k, bool is_filler) const;
  // Collective. Call it before `end`, unless the micro-batch has failed. If a branch ends here, this exchanges what the
  // last backwards have left of it, since earlier micro-batches may have had more backwards, or reached other models.
  void finish(std::int64_t k) const;
  void end() const;

  // For a pipeline, whose micro-batches overlap and are dealt round-robin. After `hold(k)`, backwards add to a sum on
  // this rank, and nothing is exchanged. A negative k drops their gradients, and none goes back to exchanging.
  // `submit(k)` gives that sum to the next exchange. Each is folded in its own place, whatever the order of these
  // calls.
  void hold(std::optional<std::int64_t> k) const;
  void submit(std::int64_t k) const;
  // Submits a unit's whole gradients, by position, that you computed yourself. Undefined ones are absent. If the unit's
  // meshes differ in size, call it for each `group`, with the k of that mesh.
  static void submit(std::int64_t k, const Unit& unit, const std::vector<at::Tensor>& gradients);

  // Collective. Takes this rank's part in a backward that the others run, with no gradients. A rank that `has_joined`
  // is out of inputs and takes no more steps, so its `.grad` is cleared if the others' has been.
  void stand_by(bool has_joined) const;

  // Adds a micro-batch's loss to the step's, unless it is a filler's. The CPU does not wait.
  void add_loss(const at::Tensor& loss);
  // Collective. The exact sum of what all ranks have added, the same on any number of them.
  double total_loss() const;

 private:
  template <typename Change>
  void tell(const Change& change) const;

  Engine engine_;
  std::vector<Unit> model_;
  StepOptions options_;
  Deal deal_;
  std::vector<at::Tensor> losses_;
};

}  // namespace isoshard
