#include "unit/kept_gradient.h"

#include "autograd/gradient_taps.h"
#include "device/bytes.h"
#include "device/fold.h"
#include "isoshard/error.h"
#include "isoshard/fingerprint.h"

namespace isoshard {
namespace {

bool is_all_zero(const at::Tensor& tensor) { return !tensor.any().item<bool>(); }

at::Tensor wide_copy(const at::Tensor& tensor) {
  return tensor.to(widened(tensor.scalar_type()), /*non_blocking=*/false, /*copy=*/true, at::MemoryFormat::Contiguous);
}

}  // namespace

void fill_negative_zero(const at::Tensor& gradient) { gradient.fill_(0.0).neg_(); }

void OpenBranch::note_terms(const std::function<bool()>& are_absent) {
  if (!std::exchange(has_terms, true) || !are_absent) {
    is_absent = are_absent;
  } else if (is_absent) {
    is_absent = [earlier = std::move(is_absent), are_absent] { return earlier() && are_absent(); };
  }
}

void KeptGradient::add(const at::Tensor& term) {
  if (term.defined()) sum_ = sum_.defined() ? add_widened(sum_, term) : wide_copy(term);
}

void KeptGradient::forget() {
  sum_.reset();
  for_replicas.reset();
  held = {};
  branches.clear();
  last_in_branch.reset();
  earlier_.reset();
  is_shown_ = false;
}

void KeptGradient::note(const at::Tensor& grad) {
  noted_.reset();
  if (grad.defined()) noted_ = {grad.storage().getWeakStorageImpl(), internals::count_writes(grad), false};
}

void KeptGradient::note_cleared(const at::Tensor& grad) {
  note(grad);
  if (noted_) noted_->is_zero = true;
}

bool KeptGradient::is_as_noted(const at::Tensor& grad) const {
  return noted_ && grad.defined() && noted_->storage._unsafe_get_target() == grad.storage().unsafeGetStorageImpl() &&
         noted_->version == internals::count_writes(grad);
}

// A placeholder holds -0, which `zero_` changes and scaling does not.
void KeptGradient::follow_clearing(const at::Tensor& grad) {
  if (is_empty() || is_as_noted(grad)) return;
  if (!grad.defined() || is_all_zero(bits_of(grad))) forget();
}

at::Tensor KeptGradient::to_show(const at::Tensor& grad) const {
  return (earlier_.defined() ? sum_.add(earlier_) : sum_).to(grad.scalar_type());
}

void KeptGradient::follow(const at::Tensor& grad, bool is_mean, const std::string& name) {
  if (!is_shown_) return;
  if (!grad.defined()) return forget();
  // Values decide, since a write through `.data` moves no version counter.
  if (!sum_.defined() || bits_of(grad).equal(bits_of(to_show(grad)))) return;
  const bool is_inseparable = !is_mean && earlier_.defined() && !is_all_zero(earlier_) && !is_all_zero(grad);
  earlier_.reset();
  sum_.reset();
  if (!is_inseparable) return;
  throw Error("the gradient of '", name, "' was changed while it held both a sum over all ranks and this rank's own ",
              "gradients from no_sync, and the two can no longer be told apart. Call zero_grad. Change gradients ",
              "after a backward with synchronisation on.");
}

void KeptGradient::show(const at::Tensor& term, const at::Tensor& grad, bool is_new) {
  if (!is_shown_) is_shown_in_new_grad_ = is_new;
  if (!std::exchange(is_shown_, true) && !is_new) {
    earlier_was_as_noted_ = is_as_noted(grad);
    if (!earlier_was_as_noted_ || !noted_->is_zero) earlier_ = grad.clone();
  }
  const bool grad_is_the_sum = !sum_.defined() && !earlier_.defined();
  if (grad_is_the_sum && c10::promoteTypes(widened(term.scalar_type()), grad.scalar_type()) == grad.scalar_type()) {
    is_new ? grad.copy_(term) : grad.add_(term);
    return;
  }
  if (grad_is_the_sum && !is_new) add(grad);
  add(term);
  grad.copy_(to_show(grad));
}

bool KeptGradient::hide(const at::Tensor& grad) {
  if (!std::exchange(is_shown_, false)) return true;
  if (!sum_.defined()) add(grad);
  if (!earlier_.defined()) {
    fill_negative_zero(grad);
    note_cleared(grad);
    return false;
  }
  grad.copy_(std::exchange(earlier_, {}));
  note(earlier_was_as_noted_ ? grad : at::Tensor());
  return true;
}

std::uint64_t KeptGradient::signature_of(const at::Tensor& grad) const {
  constexpr std::uint64_t kNothing = 0;
  constexpr std::uint64_t kFromAllRanks = 1;
  if (!grad.defined()) return kNothing;
  if (is_as_noted(grad)) return noted_->is_zero ? kNothing : kFromAllRanks;
  return is_all_zero(grad) ? kNothing : fingerprint_of(grad);
}

std::uint64_t KeptGradient::foresee_signature(const at::Tensor& grad) const {
  if (!is_shown_ || !grad.defined()) return signature_of(grad);
  return earlier_.defined() && !earlier_was_as_noted_ ? fingerprint_of(earlier_) : earlier_.defined() ? 1 : 0;
}

}  // namespace isoshard
