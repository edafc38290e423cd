// Which micro-batch is running, how far its step has come in the reduction tree, and the sums that `.grad` hides.
//
// `.grad` shows what the total would be if the step ended now. That is not always a sum that the step can go on from:
// a branch may be open, or `.grad` may be rounded. The hidden sums are good only while `.grad` is as the engine left
// it.
#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "isoshard/parameter_store.h"
#include "isoshard/reduction_tree.h"
#include "isoshard/unit_options.h"
#include "step/terms.h"

namespace isoshard {

// A backward's own gradients come after any that were held for a wave.
inline constexpr std::int64_t kLastWave = std::numeric_limits<std::int64_t>::max();

// The sums for the piece of one parameter that this rank folds. The backwards of a micro-batch are numbered from 0, and
// those of each number add up by themselves: first one closed sum of the top level, if the step began with a `.grad` or
// has finished a branch, and then the open branches.
struct HiddenSums {
  std::map<int, Terms> by_backward;
  int shown_backward = 0;  // While nothing is hidden, `.grad` is the sum of the backwards with this number.
  // Set if that sum is no more than one open branch, which then needs no copy: its first k, and its terms' level.
  std::optional<std::pair<std::int64_t, int>> shown_branch;
};

// An exchange has the micro-batches from `first` up to `end`, and this one of their backwards.
struct FoldPlace {
  std::int64_t first = 0;
  std::int64_t end = 0;
  int backward = 0;

  bool operator==(const FoldPlace&) const = default;
};

// One parameter group's hidden sums.
class TreeState {
 public:
  explicit TreeState(std::shared_ptr<ParameterStore> store) : store_(std::move(store)) {}

  bool was_last_fold(const FoldPlace& place) const { return place == folded_; }
  // By parameter.
  std::vector<HiddenSums>& begin_fold(const FoldPlace& place, std::size_t parameters);
  // Call it once `.grad` has the result. On an accelerator, looking at values would make the CPU wait.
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
  std::vector<HiddenSums> hidden_;
  FoldPlace folded_;
  std::optional<Snapshot> snapshot_;
};

// A model's place in its step, on one mesh. It counts the whole model's backwards, so an unused unit keeps its place.
class TreeProgress {
 public:
  // Each backward of a micro-batch may need memory for a sum of its own.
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
  // `next_position` is where the micro-batch after this one begins, or else the branch that it is part of.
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

// What a `Step` has said of the backwards that come next.
struct MicroBatch {
  enum class Role : std::uint8_t {
    Own,
    Filler,  // Its gradients count as absent, not as zeros.
    Joined,  // This rank is out of inputs, and has no gradients.
  };
  Role role = Role::Own;
  // Unset, the j-th backward on rank r is micro-batch j * W + r.
  std::optional<Turn> turn;
  // While it is set, backwards add to this rank's held term of that wave. A negative one drops their gradients.
  std::optional<std::int64_t> held_wave;
  bool flushes_branch = false;  // The backwards are empty, and come only to exchange what is left of the branch.
};

// One parameter group's part in the step.
class StepPart {
 public:
  const MicroBatch& micro_batch() const { return micro_batch_; }
  const std::optional<Turn>& turn() const { return micro_batch_.turn; }
  bool is_filler() const { return micro_batch_.role == MicroBatch::Role::Filler; }
  bool has_joined() const { return micro_batch_.role == MicroBatch::Role::Joined; }

  // In this turn, a branch is dealt to this rank alone. It may also be one that goes on in the next.
  bool folds_own_branch() const { return turn() && turn()->team == 1 && turn()->branch > 1; }
  bool defers_exchange() const { return folds_own_branch() && !turn()->ends_branch; }

  // Rule 7 of docs/numerics.md. `ParameterGroup::set_tree` must follow.
  void make_reproducible() { is_reproducible_ = true; }
  bool is_reproducible() const { return is_reproducible_; }

  // In reproducible mode, the left fold is a tree too. Otherwise it needs no count, and its progress is null.
  bool has_declared_tree() const { return tree_state_ != nullptr; }
  bool follows_tree() const { return progress_ != nullptr; }
  TreeProgress* progress() const { return progress_.get(); }
  // The running backward's number in its micro-batch.
  int backward() const { return progress_ ? progress_->backward() : 0; }
  TreeState& tree_state() const { return *tree_state_; }
  const ReductionTree& tree() const {
    static const ReductionTree kLeftFold;
    return progress_ ? progress_->tree() : kLeftFold;
  }

  std::vector<TermFingerprints> term_fingerprints;

 private:
  friend class ParameterGroup;  // These change its behaviour and its signature.

  MicroBatch micro_batch_;
  bool is_reproducible_ = false;
  std::shared_ptr<TreeProgress> progress_;
  std::shared_ptr<TreeState> tree_state_;
};

}  // namespace isoshard
