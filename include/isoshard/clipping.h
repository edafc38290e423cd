// A gradient norm, and clipping by it, that do not depend on how the gradients are cut into shards.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

#include "isoshard/engine.h"

namespace isoshard {

struct Gradients {
  std::vector<at::Tensor> tensors;

  // The ranks that hold the other shards. Unset for gradients of which every rank has the whole.
  std::optional<Engine> sharded_over;
  // Scaled, but not counted: another of those ranks counts the same values.
  std::vector<at::Tensor> copies;
};

struct ClipOptions {
  double max_norm;
  double norm_type = 2;  // Positive, or infinity.
  bool error_if_nonfinite = false;

  // Off, the gradients stay as they are, and the caller applies the scale.
  bool in_place = true;

  // One rank of each stage of a pipeline. The norm is then that of all stages' gradients, and all of them call it.
  std::optional<Engine> stages = std::nullopt;
};

// Scalars, on the gradients' accelerator if they are on one.
struct QueuedClipping {
  at::Tensor norm;         // fp64: before clipping, the root of an exact sum.
  at::Tensor scale;        // fp64
  at::Tensor narrow_norm;  // fp32
};

// Collective on each engine named, even where this rank has no tensors. Scales the gradients as
// `torch.nn.utils.clip_grad_norm_` does. The CPU does not wait for an accelerator, unless `error_if_nonfinite` is on.
QueuedClipping queue_clipping(const std::vector<Gradients>& gradients, const ClipOptions& options);

}  // namespace isoshard
