#include "isoshard/clipping.h"

#include <ATen/core/grad_mode.h>

#include <cmath>

#include "device/norm.h"
#include "isoshard/error.h"

namespace isoshard {
namespace {

PowerSum powers_of(const std::vector<Gradients>& gradients, double norm_type) {
  PowerSum total(norm_type);
  for (const Gradients& group : gradients) {
    if (!group.sharded_over) continue;
    total.add(group.sharded_over->add_up(c10::str("clipping by the ", norm_type, "-norm"), [&] {
      PowerSum own(norm_type);
      own.add(group.tensors);
      return own.counts(group.sharded_over->device());
    }));
  }
  // Last, so that a kernel can add to the integers that are there.
  for (const Gradients& group : gradients) {
    if (!group.sharded_over) total.add(group.tensors);
  }
  return total;
}

}  // namespace

QueuedClipping queue_clipping(const std::vector<Gradients>& gradients, const ClipOptions& options) {
  if (!(options.norm_type > 0)) throw Error("norm_type is ", options.norm_type, ". Use a positive number or infinity.");
  if (!(options.max_norm >= 0)) throw Error("max_norm is ", options.max_norm, ". Use a number that is not negative.");
  const at::NoGradGuard no_grad;
  PowerSum powers = powers_of(gradients, options.norm_type);
  if (const std::optional<Engine>& stages = options.stages) {
    const PowerSum own = std::exchange(powers, PowerSum(options.norm_type));
    powers.add(stages->add_up(c10::str("clipping a pipeline by the ", options.norm_type, "-norm"),
                              [&] { return own.counts(stages->device()); }));
  }
  const auto [norm, scale, narrow_norm] = powers.queue_norm(options.max_norm);
  if (options.error_if_nonfinite && !std::isfinite(norm.item<double>())) {
    throw Error("the gradient norm is non-finite (", norm.item<double>(),
                "), so it cannot be clipped. Skip this step, or pass error_if_nonfinite=False.");
  }
  if (options.in_place) {
    std::vector<at::Tensor> all;
    for (const Gradients& group : gradients) {
      all.insert(all.end(), group.copies.begin(), group.copies.end());
      all.insert(all.end(), group.tensors.begin(), group.tensors.end());
    }
    scale_all(all, scale);
    // As torch's clipping does, so that whoever watches `.grad` sees the write.
    for (const at::Tensor& tensor : all) {
      if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
    }
  }
  return {norm, scale, narrow_norm};
}

}  // namespace isoshard
