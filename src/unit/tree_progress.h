// How far a step has come in its reduction tree, and the sums that `.grad` does not show.
//
// `.grad` shows what the total would be if the step ended now. That is not always a sum that the step can go on from:
// a branch may be open, or `.grad` may be rounded. The hidden sums are good only while `.grad` is as the engine left
// it.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "isoshard/parameter_store.h"
#include "tree/partial_sums.h"

namespace isoshard {

// The sums for the piece of one parameter that this rank folds.
struct HiddenSums {
  at::Tensor closed;  // The step's first `.grad` and all finished branches. Undefined if there are none.
  PartialSums open;
};

// One parameter's. The backwards of a micro-batch are numbered from 0, and those of each number have a sum of their
// own.
struct ParameterSums {
  std::map<int, HiddenSums> by_backward;
  int shown_backward = 0;  // While nothing is hidden, `.grad` is the sum of the backwards with this number.
};

// An exchange has the micro-batches from `first` up to `end`, and this one of their backwards.
struct FoldPlace {
  std::int64_t first = 0;
  std::int64_t end = 0;
  int backward = 0;
};

// One parameter group's.
class TreeState {
 public:
  explicit TreeState(std::shared_ptr<ParameterStore> store) : store_(std::move(store)) {}

  bool was_last_fold(const FoldPlace& place) const;
  // By parameter.
  std::vector<ParameterSums>& begin_fold(const FoldPlace& place, std::size_t parameters);
  // Call it once `.grad` has the result. On an accelerator, looking at values would make the host wait.
  void end_fold(bool is_within_tree, bool watches_values);

  bool hides_any() const;
  bool was_gradient_changed() const;
  // Forgets the hidden sums if it was.
  void follow_user();
  void forget();

 private:
  struct Snapshot {
    std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> memory;  // It keeps the addresses from being used again.
    std::uint64_t hash = 0;
    bool has_values = false;
  };

  Snapshot look(bool at_values) const;

  std::shared_ptr<ParameterStore> store_;
  std::vector<ParameterSums> hidden_;
  FoldPlace folded_;
  std::optional<Snapshot> snapshot_;
};

// A model's, on one mesh. It counts the whole model's backwards, so a unit that no rank used in one keeps its place.
class TreeProgress {
 public:
  // In one micro-batch. Each may need memory for a sum of its own.
  static constexpr int kMostBackwards = 1024;

  // Unless micro-batches are marked, each backward is one.
  TreeProgress(ReductionTree tree, bool are_micro_batches_marked)
      : tree_(std::move(tree)), are_micro_batches_marked_(are_micro_batches_marked) {}

  const ReductionTree& tree() const { return tree_; }
  void include(const std::shared_ptr<TreeState>& state) { states_.push_back(state); }

  // The k that rank 0 has in its next backward, and that backward's number in the micro-batch.
  std::int64_t position() const { return position_; }
  int backward() const { return backward_; }

  void reach(std::int64_t position) { position_ = std::max(position_, position); }
  // `next_position` is where the micro-batch after this one begins.
  void end_backward(std::int64_t next_position);
  void end_micro_batch();

  // Before a backward: starts a new tree if the user has cleared or changed any `.grad`.
  void follow_user();
  void restart();

 private:
  ReductionTree tree_;
  std::vector<std::weak_ptr<TreeState>> states_;
  bool are_micro_batches_marked_;
  std::int64_t position_ = 0;
  std::int64_t next_position_ = 0;
  int backward_ = 0;
};

}  // namespace isoshard
