#include "unit/tree_progress.h"

#include <algorithm>

#include "autograd/torch_internals.h"
#include "device/formats.h"
#include "isoshard/fingerprint.h"
#include "kernels/hash.h"

namespace isoshard {

std::vector<std::optional<HiddenSums>>& TreeState::begin_fold(std::int64_t first, std::int64_t end,
                                                              std::size_t parameters) {
  if (first < folded_until_ || hidden_.size() != parameters) forget();
  hidden_.resize(parameters);
  folded_until_ = end;
  return hidden_;
}

void TreeState::end_fold(bool is_within_tree, bool watches_values) {
  sighting_.reset();
  if (is_within_tree || hides_any()) sighting_ = look(watches_values);
}

bool TreeState::hides_any() const {
  return std::any_of(hidden_.begin(), hidden_.end(), [](const auto& sums) { return sums.has_value(); });
}

bool TreeState::was_gradient_changed() const {
  return sighting_ && look(sighting_->has_values).hash != sighting_->hash;
}

void TreeState::follow_user() {
  if (hides_any() && was_gradient_changed()) forget();
}

void TreeState::forget() {
  hidden_.clear();
  folded_until_ = 0;
  sighting_.reset();
}

TreeState::Sighting TreeState::look(bool at_values) const {
  Sighting seen{.hash = mix_into(1, store_->count_gradient_writes()), .has_values = at_values};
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
  bool is_between_trees = position_ % tree_.period() == 0;
  for (const auto& weak : states_) {
    const std::shared_ptr<TreeState> state = weak.lock();
    if (state && state->was_gradient_changed()) return restart();
    if (state && state->hides_any()) is_between_trees = false;
  }
  if (is_between_trees) restart();
}

void TreeProgress::restart() {
  position_ = 0;
  for (const auto& weak : states_) {
    if (const std::shared_ptr<TreeState> state = weak.lock()) state->forget();
  }
}

}  // namespace isoshard
