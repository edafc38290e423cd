// The AdamW update. Each element's result depends on that element alone, so it is the same however shards are cut.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace isoshard {

struct AdamWOptions {
  double learning_rate = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double weight_decay = 1e-2;
  bool maximize = false;

  // Gives the bits that scaling the gradients first would, without that pass over them. See `ClipOptions`.
  double gradient_scale = 1;

  // Scalars that may lie on the parameters' accelerator, where the CPU does not wait for them. Either may be
  // undefined.
  at::Tensor further_scale;         // fp64, as from `queue_clipping`. It multiplies `gradient_scale`.
  at::Tensor learning_rate_tensor;  // It replaces `learning_rate`. The CPU reads it unless `step` lies there too.
};

// One parameter's shard and its state, all of one shape but `step`, which is a scalar. With `step` on
// the parameter's accelerator, a CUDA graph can capture the update.
struct AdamWTensors {
  at::Tensor parameter;
  at::Tensor gradient;
  at::Tensor step;
  at::Tensor mean;
  at::Tensor mean_square;
  at::Tensor largest_mean_square;  // Defined for AMSGrad only.
};

// Needs no communication. Computes in fp32, or in fp64 for fp64 parameters. If it throws, nothing has changed.
void adamw_step(const std::vector<AdamWTensors>& tensors, const AdamWOptions& options);

}  // namespace isoshard
