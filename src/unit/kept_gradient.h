// What one rank has added up for one parameter while synchronisation was off, and how that stands to `.grad`.
//
// A replicated parameter shows the sum in `.grad`, as under DDP, and whatever the user then does to `.grad` counts. A
// shard has no room to show it, and the sum lasts until `.grad` is cleared.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>

#include "autograd/torch_internals.h"
#include "step/terms.h"

namespace isoshard {

// What a rank has added up so far of a branch that was dealt to it, or its part of one that was dealt to its host.
struct OpenBranch {
  Terms sums;
  std::int64_t last_term = -1;  // This rank's k when one last came.
  // Set while every term may have been a -0 for an absent one. It tells once all of them have arrived.
  std::function<bool()> is_absent;
  bool has_terms = false;

  // Some rank of some host had a term in this turn. `are_absent` is unset if it was surely a real one.
  void note_terms(const std::function<bool()>& are_absent);
};

class KeptGradient {
 public:
  bool is_empty() const { return !sum_.defined() && !for_replicas.defined() && !is_shown_ && held.empty(); }
  bool has_local_sum() const { return sum_.defined() || is_shown_; }

  // Under HSDP: this replica's sum, while it is not shared with the others.
  at::Tensor for_replicas;

  // Whole micro-batches that keep their own places in the fold, each in `cut_shape`.
  Terms held;
  std::size_t count_submitted() const { return std::ranges::count(held, false, &PartialSum::is_held); }

  // A dealt branch keeps the fixed order too, but `is_empty` does not count it. The backwards of each number in their
  // micro-batches add up by themselves.
  std::map<int, OpenBranch> branches;
  // The last micro-batch that this rank ran in it, with a gradient or not.
  std::optional<std::int64_t> last_in_branch;
  bool has_branch_sums() const {
    return std::ranges::any_of(branches, [](const auto& entry) { return !entry.second.sums.empty(); });
  }
  bool has_open_branch() const { return last_in_branch || has_branch_sums(); }

  // `term` is not changed, then or later.
  void add(const at::Tensor& term);
  at::Tensor take() { return std::exchange(sum_, {}); }
  void forget();

  // Remembers `grad`, which may be undefined, as what the engine left there.
  void note(const at::Tensor& grad);
  // It holds only zeros.
  void note_cleared(const at::Tensor& grad);

  // For a shard: forgets the sums if `grad` was cleared since `note`.
  void follow_clearing(const at::Tensor& grad);

  // For a replicated parameter. `show` adds `term` to what `grad` shows, and `hide` takes the whole local sum out of it
  // again. `follow` must precede both, and takes up what the user has done. `grad` is written to in place.
  void follow(const at::Tensor& grad, bool is_mean, const std::string& name);
  void show(const at::Tensor& term, const at::Tensor& grad, bool is_new);
  // Returns whether `grad` held more than zeros before the sum.
  bool hide(const at::Tensor& grad);
  // Whether `.grad` was undefined before it showed the sum.
  bool is_shown_in_new_grad() const { return is_shown_in_new_grad_; }

  // Equal on two ranks if their `grad` is.
  std::uint64_t signature_of(const at::Tensor& grad) const;
  // Tells what that will be after `hide`.
  std::uint64_t foresee_signature(const at::Tensor& grad) const;

 private:
  struct GradientSnapshot {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    std::int64_t version;
    bool is_zero;
  };

  bool is_as_noted(const at::Tensor& grad) const;
  at::Tensor to_show(const at::Tensor& grad) const;

  at::Tensor sum_;
  std::optional<GradientSnapshot> noted_;

  // While it is shown and `sum_` is undefined, `.grad` is itself the sum.
  bool is_shown_ = false;
  at::Tensor earlier_;  // What `.grad` held before, from all ranks.
  bool is_shown_in_new_grad_ = false;
  bool earlier_was_as_noted_ = false;
};

// -0, which changes no number that it is added to.
void fill_negative_zero(const at::Tensor& gradient);

}  // namespace isoshard
