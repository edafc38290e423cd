#include "isoshard/step_loss.h"

#include <ATen/TensorOperators.h>

#include <algorithm>

#include "autograd/torch_internals.h"
#include "device/fold.h"
#include "device/sums.h"
#include "isoshard/error.h"

namespace isoshard {
namespace {

double sum_over_ranks(const Engine& engine, const std::string& purpose,
                      const std::function<void(TensorSum&)>& add_own) {
  TensorSum total;
  total.add(engine.add_up(purpose, [&] {
    TensorSum own;
    add_own(own);
    return own.counts(engine.device());
  }));
  return total.total().value();
}

}  // namespace

StepLoss::StepLoss(Engine engine, std::vector<Unit> model, std::vector<at::Tensor> weights)
    : engine_(std::move(engine)),
      model_(std::move(model)),
      weights_(std::move(weights)),
      weighted_losses_(weights_.size()) {
  total_weight_ = sum_over_ranks(engine_, "the counting of a step's loss weights", [&](TensorSum& sum) {
    for (const Unit& unit : model_) {
      if (unit.behaviour().divide_factor == 1) continue;
      throw Error("unit '", unit.name(), "' averages its gradients, and this loss is already divided by the global ",
                  "count. Call isoshard.set_gradient_reduce_sum(model) after wrapping.");
    }
    for (at::Tensor& tensor : weights_) {
      tensor = tensor.detach().to(at::kDouble, /*non_blocking=*/false, /*copy=*/true);
      const at::Tensor host = tensor.cpu();
      if (!(host.isfinite() & host.ge(0)).all().item<bool>()) {
        throw Error("a loss weight is negative or not finite. Pass weights, not labels: see isoshard.loss_weights.");
      }
      sum.add(std::vector{host});
    }
  });
}

at::Tensor StepLoss::weights_of(std::size_t micro_batch) const {
  if (!model_.empty() && model_.front().behaviour().runs_filler) return {};
  if (micro_batch >= weights_.size()) {
    throw Error("there is no micro-batch ", micro_batch, ": this rank gave weights for ", weights_.size(),
                ". Make a new loss for each step, and number this rank's micro-batches from 0.");
  }
  return weights_[micro_batch];
}

at::Tensor StepLoss::of(std::size_t micro_batch, const at::Tensor& losses) {
  const at::Tensor wide = losses.to(widened(losses.scalar_type()));
  at::Tensor weights = weights_of(micro_batch);
  if (!weights.defined()) return wide.masked_fill(wide.new_ones({}, at::kBool), 0).sum();

  const bool is_flat_alike = losses.numel() == weights.numel() && (losses.dim() == 1 || weights.dim() == 1);
  if (losses.sizes() != weights.sizes() && !is_flat_alike) {
    throw Error("the losses of micro-batch ", micro_batch, " have shape ", losses.sizes(), " and its weights ",
                weights.sizes(), ". Give one loss for each weight, as reduction='none' does.");
  }
  weights = fetched_to(losses.device(), weights).reshape(losses.sizes());
  // Not a product with zero: the loss of padding may be NaN.
  const at::Tensor counted = wide.masked_fill(weights == 0, 0);
  // Checkpointing may run this again in the backward.
  if (!internals::in_backward()) weighted_losses_[micro_batch].push_back(counted.detach() * weights);
  return (counted * weights.to(counted.scalar_type())).sum() / (total_weight_ > 0 ? total_weight_ : 1);
}

double StepLoss::value() const {
  const double sum = sum_over_ranks(engine_, "the reading of a step's loss", [&](TensorSum& own) {
    for (std::size_t micro_batch = 0; micro_batch < weighted_losses_.size(); ++micro_batch) {
      if (weighted_losses_[micro_batch].empty()) {
        throw Error("micro-batch ", micro_batch, " has weights but no loss. Read the value after the last one.");
      }
      own.add(weighted_losses_[micro_batch]);
    }
  });
  return total_weight_ > 0 ? sum / total_weight_ : 0;
}

}  // namespace isoshard
