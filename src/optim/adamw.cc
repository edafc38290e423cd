#include "isoshard/adamw.h"

#include <ATen/core/grad_mode.h>

#include "device/adam.h"
#include "isoshard/error.h"

namespace isoshard {
namespace {

void validate(const AdamWTensors& t) {
  for (const at::Tensor* array : {&t.parameter, &t.gradient, &t.mean, &t.mean_square, &t.largest_mean_square}) {
    if (!array->defined()) continue;
    if (array->layout() != at::kStrided) throw Error("AdamW does not support sparse gradients. Use SparseAdam.");
    if (array->sizes() != t.parameter.sizes() || array->device() != t.parameter.device()) {
      throw Error("AdamW has a gradient or state of shape ", array->sizes(), " on ", array->device(),
                  " for a parameter of shape ", t.parameter.sizes(), " on ", t.parameter.device(),
                  ". To change the number of ranks, use isoshard.save and isoshard.load.");
    }
  }
  if (t.step.numel() != 1) throw Error("AdamW has a step count of shape ", t.step.sizes(), ". Give it one number.");
}

void validate(const AdamWOptions& options) {
  const at::Tensor& scale = options.further_scale;
  if (scale.defined() && (scale.dim() != 0 || scale.scalar_type() != at::kDouble)) {
    throw Error("AdamW's further_scale must be an fp64 scalar. Pass the one that `queue_clipping` gave.");
  }
  if (const at::Tensor& rate = options.learning_rate_tensor; rate.defined() && rate.numel() != 1) {
    throw Error("AdamW's learning rate has shape ", rate.sizes(), ". Give it one number.");
  }
}

}  // namespace

void adamw_step(const std::vector<AdamWTensors>& tensors, const AdamWOptions& options) {
  const at::NoGradGuard no_grad;
  validate(options);
  for (const AdamWTensors& one : tensors) validate(one);
  update_with_adamw(tensors, options);
}

}  // namespace isoshard
