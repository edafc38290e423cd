// Auxiliary losses for a mixture of experts, from global statistics.
//
// Both are means over all the routed tokens of a step. One statistic cannot wait for the end of the step: the share
// of assignments that each expert gets. That is taken over a wave: the micro-batches that the ranks run together.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "isoshard/step_loss.h"

namespace isoshard {

class ExpertLosses {
 public:
  // Collective. `masks` has one tensor for each of this rank's micro-batches, which is zero for padding.
  ExpertLosses(const Engine& engine, const std::vector<Unit>& model, const std::vector<at::Tensor>& masks);

  // As `StepLoss`'s.
  void span_stages(const Engine& stages);
  void set_counted(bool is_counted);

  // Collective, in a filler too. For each layer, `logits` is [tokens..., experts] and `choices` is [tokens..., k].
  // A token's loss is experts * sum(share[e] * softmax(logits)[e]), averaged over layers: 1 when the load is even.
  at::Tensor load_balancing(std::size_t micro_batch, const std::vector<at::Tensor>& logits,
                            const std::vector<at::Tensor>& choices);

  // A token's loss is logsumexp(logits)^2, averaged over layers.
  at::Tensor router_z(std::size_t micro_batch, const std::vector<at::Tensor>& logits);

  // Collective. The whole step's losses, to log.
  double load_balancing_value() const;
  double router_z_value() const { return z_.value(); }

 private:
  StepLoss balance_;
  StepLoss z_;
  // On an accelerator, a choice of an expert that is not there makes the loss NaN, and is an error when that is read.
  at::Tensor has_strays_;
};

}  // namespace isoshard
