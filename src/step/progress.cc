#include "step/progress.h"

#include <algorithm>

#include "autograd/torch_internals.h"
#include "device/formats.h"
#include "isoshard/fingerprint.h"
#include "kernels/hash.h"

namespace isoshard {

std::vector<HiddenSums>& TreeState::begin_fold(const FoldPlace& place, std::size_t parameters) {
  const bool goes_on =
      place.first >= folded_.end || (place.first == folded_.first && place.backward > folded_.backward);
  if (!goes_on || hidden_.size() != parameters) forget();
  hidden_.resize(parameters);
  folded_ = place;
  return hidden_;
}

void TreeState::end_fold(bool is_within_tree, bool watches_values) {
  snapshot_.reset();
  if (is_within_tree || hides_any()) snapshot_ = look(watches_values);
}

bool TreeState::hides_any() const {
  return std::ranges::any_of(hidden_, [](const HiddenSums& sums) {
    return !sums.by_backward.empty() || sums.shown_backward != 0 || sums.shown_branch;
  });
}

bool TreeState::was_gradient_changed() const {
  return snapshot_ && look(snapshot_->has_values).hash != snapshot_->hash;
}

void TreeState::follow_user() {
  if (hides_any() && was_gradient_changed()) forget();
}

void TreeState::forget() {
  hidden_.clear();
  folded_ = {};
  snapshot_.reset();
}

TreeState::Snapshot TreeState::look(bool at_values) const {
  Snapshot seen{.hash = mix_into(1, store_->count_gradient_writes()), .has_values = at_values};
  for (const at::Tensor& gradient : store_->gradients()) {
    const bool is_plain = gradient.defined() && gradient.layout() == at::kStrided && !is_subclass(gradient);
    seen.hash = mix_into(seen.hash, is_plain ? 1 : 0);
    if (!is_plain) continue;
    seen.memory.push_back(gradient.storage().getWeakStorageImpl());
    seen.hash = mix_into(seen.hash, reinterpret_cast<std::uintptr_t>(gradient.storage().unsafeGetStorageImpl()));
    seen.hash = mix_into(seen.hash, internals::Version(gradient).now());
    if (at_values) seen.hash = mix_into(seen.hash, fingerprint_of(gradient));
  }
  return seen;
}

void TreeProgress::follow_user() {
  bool is_between_trees = position_ % tree_.period() == 0 && backward_ == 0;
  for (const auto& weak : states_) {
    const std::shared_ptr<TreeState> state = weak.lock();
    if (state && state->was_gradient_changed()) return restart();
    if (state && state->hides_any()) is_between_trees = false;
  }
  if (is_between_trees) restart();
}

void TreeProgress::end_backward(std::int64_t next_position) {
  next_position_ = next_position;
  ++backward_;
  if (!are_micro_batches_marked_) end_micro_batch();
}

void TreeProgress::end_micro_batch() {
  if (std::exchange(backward_, 0) > 0) reach(next_position_);
}

// The backward keeps its number, since whether a change of `.grad` is noticed can depend on the number of ranks.
void TreeProgress::restart() {
  position_ = next_position_ = 0;
  for (const auto& weak : states_) {
    if (const std::shared_ptr<TreeState> state = weak.lock()) state->forget();
  }
}

}  // namespace isoshard
