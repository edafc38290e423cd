#include "isoshard/clipping.h"

#include <ATen/core/grad_mode.h>

#include <cmath>

#include "device/fold.h"
#include "device/sums.h"
#include "isoshard/error.h"

namespace isoshard {
namespace {

double norm_of(const std::vector<Gradients>& gradients, double norm_type) {
  PowerSum total(norm_type);
  for (const Gradients& group : gradients) {
    if (!group.sharded_over) {
      total.add(group.tensors);
      continue;
    }
    total.add(group.sharded_over->add_up(c10::str("clipping by the ", norm_type, "-norm"), [&] {
      PowerSum own(norm_type);
      own.add(group.tensors);
      return own.counts(group.sharded_over->device());
    }));
  }
  return total.norm();
}

}  // namespace

Clipping clip_gradient_norm(const std::vector<Gradients>& gradients, const ClipOptions& options) {
  if (!(options.norm_type > 0)) throw Error("norm_type is ", options.norm_type, ". Use a positive number or infinity.");
  if (!(options.max_norm >= 0)) throw Error("max_norm is ", options.max_norm, ". Use a number that is not negative.");
  const at::NoGradGuard no_grad;
  const double norm = norm_of(gradients, options.norm_type);
  if (options.error_if_nonfinite && !std::isfinite(norm)) {
    throw Error("the gradient norm is non-finite (", norm,
                "), so it cannot be clipped. Skip this step, or pass "
                "error_if_nonfinite=False.");
  }
  const double scale = options.max_norm / (norm + 1e-6);
  if (scale >= 1) return {norm, 1};
  if (!options.in_place) return {norm, scale};
  // Backwards: the last gradients are still in cache from the norm, and the optimizer will want the first ones next.
  for (auto group = gradients.rbegin(); group != gradients.rend(); ++group) {
    for (auto tensor = group->tensors.rbegin(); tensor != group->tensors.rend(); ++tensor)
      scale_in_place(*tensor, scale);
    for (const at::Tensor& copy : group->copies) scale_in_place(copy, scale);
  }
  return {norm, scale};
}

}  // namespace isoshard
