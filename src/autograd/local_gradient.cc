#include "autograd/local_gradient.h"

#include <algorithm>
#include <utility>

#include "device/fold.h"

namespace isoshard {

// Autograd may have given the same tensor to another node, so only one that nothing else holds is changed in place.
at::Tensor add_widened(const at::Tensor& total, const at::Tensor& term) {
  if (!total.defined() || !term.defined()) return total.defined() ? total : term;
  const at::ScalarType wide = widened(c10::promoteTypes(total.scalar_type(), term.scalar_type()));
  const bool is_ours = total.use_count() == 1 && total.storage().use_count() == 1 && total.is_contiguous();
  return total.to(wide, /*non_blocking=*/false, /*copy=*/!is_ours).add_(term);
}

void LocalGradient::add(Source source, const at::Tensor& gradient) {
  if (gradient.requires_grad()) history_.push_back(gradient);
  at::Tensor plain = gradient.requires_grad() ? gradient.detach() : gradient;
  if (plain.layout() != at::kStrided) plain = plain.to_dense();
  if (plain.is_conj() || plain.is_neg() || plain._is_zerotensor()) plain = plain.clone();
  at::Tensor& part = parts_.at(static_cast<std::size_t>(source));
  part = add_widened(part, plain);
}

bool LocalGradient::is_empty() const { return std::ranges::none_of(parts_, std::mem_fn(&at::Tensor::defined)); }

bool LocalGradient::is_from_lookups_alone() const {
  return parts_[0].defined() && !parts_[1].defined() && !parts_[2].defined();
}

at::Tensor LocalGradient::take() {
  at::Tensor total;
  for (at::Tensor& part : parts_) total = add_widened(total, std::exchange(part, {}));
  return total;
}

}  // namespace isoshard
