// One optimizer step's loss, normalised over all of its micro-batches on all ranks.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "isoshard/engine.h"
#include "isoshard/unit.h"

namespace isoshard {

// How much a sample of n valid tokens counts.
enum class Weighting : std::uint8_t {
  Token,       // n
  Sample,      // 1
  SquareRoot,  // sqrt(n)
};

// An fp64 weight for each label, and zero where it is `ignore_index`. The last dimension of `labels` runs along a
// sample. For packed rows, `sequence_ids` has the same shape, and a new sample starts wherever it changes.
at::Tensor loss_weights(const at::Tensor& labels, Weighting weighting, std::int64_t ignore_index = -100,
                        const at::Tensor& sequence_ids = {});

// The step's loss is sum(weight * loss) / sum(weight), over every token. It is zero if no token has weight.
class StepLoss {
 public:
  // Collective. `weights` has one tensor for each of this rank's micro-batches, not counting a filler.
  // The model's units must be in SUM mode. The CPU does not wait for weights on an accelerator, so if one is negative
  // or not finite, every loss is NaN, and `value` and `total_weight` throw.
  StepLoss(Engine engine, std::vector<Unit> model, std::vector<at::Tensor> weights);

  // `stages` has one rank of each stage of a pipeline. All of them then call `value`, and get the sum of the stages'
  // losses. A stage need not have any.
  void span_stages(Engine stages) { stages_ = std::move(stages); }

  // Off for a run that is no part of the step, as when a pipeline finds its shapes. `value` leaves that out.
  void set_counted(bool is_counted) { is_counted_ = is_counted; }

  // What to call backward on: this micro-batch's part of the step's loss. `losses` has the shape of its weights.
  // Several calls for one micro-batch add up. For a filler the result is zero, and the index is not used.
  at::Tensor of(std::size_t micro_batch, const at::Tensor& losses);

  // Collective. What to log: the whole step's loss, from exact sums, the same on every rank.
  double value() const;

  // The CPU waits, if any rank's weights are on an accelerator.
  double total_weight() const;

  // Undefined during a filler.
  at::Tensor weights_of(std::size_t micro_batch) const;

  const Engine& engine() const { return engine_; }

 private:
  double own_value(bool may_have_none) const;

  Engine engine_;
  std::optional<Engine> stages_;
  bool is_counted_ = true;
  std::vector<Unit> model_;
  std::vector<at::Tensor> weights_;
  at::Tensor total_weight_;  // An fp64 scalar, which is NaN if a weight on an accelerator is bad.

  // By micro-batch. They stay on their device until `value`, so that `of` never waits for it.
  std::vector<std::vector<at::Tensor>> weighted_losses_;
};

}  // namespace isoshard
