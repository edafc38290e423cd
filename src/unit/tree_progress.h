// How far a step has come in its reduction tree, and the sums that `.grad` does not show.
//
// `.grad` shows what the total would be if the step ended now. That is not always a sum that the step can go on from:
// a branch may be open, or `.grad` may be rounded. The hidden sums are good only while `.grad` is as the engine left
// it.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "isoshard/parameter_store.h"
#include "tree/partial_sums.h"

namespace isoshard {

// Of the piece of one parameter that this rank folds.
struct HiddenSums {
  at::Tensor closed;  // The step's first `.grad` and all finished branches. Undefined if there are none.
  PartialSums open;
};

// One parameter group's.
class TreeState {
 public:
  explicit TreeState(std::shared_ptr<ParameterStore> store) : store_(std::move(store)) {}

  // By parameter, for an exchange of the micro-batches from `first` up to `end`. Unset where `.grad` is the whole sum.
  std::vector<std::optional<HiddenSums>>& begin_fold(std::int64_t first, std::int64_t end, std::size_t parameters);
  // Call it once `.grad` has the result. On an accelerator, looking at values would make the host wait.
  void end_fold(bool is_within_tree, bool watches_values);

  bool hides_any() const;
  bool was_gradient_changed() const;
  // Forgets the hidden sums if it was.
  void follow_user();
  void forget();

 private:
  struct Sighting {
    std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> memory;  // It keeps the addresses from being used again.
    std::uint64_t hash = 0;
    bool has_values = false;
  };

  Sighting look(bool at_values) const;

  std::shared_ptr<ParameterStore> store_;
  std::vector<std::optional<HiddenSums>> hidden_;
  std::int64_t folded_until_ = 0;
  std::optional<Sighting> sighting_;
};

// A model's, on one mesh. It counts the whole model's backwards, so a unit that no rank used in one keeps its place.
class TreeProgress {
 public:
  explicit TreeProgress(ReductionTree tree) : tree_(std::move(tree)) {}

  const ReductionTree& tree() const { return tree_; }
  void include(const std::shared_ptr<TreeState>& state) { states_.push_back(state); }

  // The k that rank 0 has next.
  std::int64_t position() const { return position_; }
  void reach(std::int64_t position) { position_ = std::max(position_, position); }

  // Before a backward: starts a new tree if the user has cleared or changed any `.grad`.
  void follow_user();
  void restart();

 private:
  ReductionTree tree_;
  std::vector<std::weak_ptr<TreeState>> states_;
  std::int64_t position_ = 0;
};

}  // namespace isoshard
