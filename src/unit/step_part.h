// One parameter group's part in the step: which micro-batch is running, and how far its sum has come.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "isoshard/reduction_tree.h"
#include "isoshard/unit_options.h"
#include "unit/tree_progress.h"

namespace isoshard {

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
  // While it is set, backwards add to this rank's `HeldTerms` of that wave. A negative one drops their gradients.
  std::optional<std::int64_t> held_wave;
};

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
  bool follows_tree() const { return progress_ != nullptr; }
  TreeProgress* progress() const { return progress_.get(); }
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
