#include "isoshard/step_loss.h"

#include <ATen/TensorOperators.h>

#include <algorithm>

#include "autograd/torch_internals.h"
#include "comm/wire.h"
#include "device/fold.h"
#include "device/sums.h"
#include "isoshard/error.h"

namespace isoshard {
namespace {

// A mistake on one rank travels with its sum, so that all ranks raise it.
struct Contribution {
  kernels::ExactSum sum;
  std::string mistake;

  auto fields() { return std::tie(sum, mistake); }
};

double sum_over_ranks(const Engine& engine, const std::string& purpose, const Contribution& mine) {
  const auto all = wire::decode_each<Contribution>(engine.share(purpose, wire::encode(mine)));
  kernels::ExactSum total;
  for (std::size_t rank = 0; rank < all.size(); ++rank) {
    if (!all[rank].mistake.empty()) throw Error("on rank ", rank, ", ", all[rank].mistake);
    total.add(all[rank].sum);
  }
  return total.value();
}

}  // namespace

StepLoss::StepLoss(Engine engine, std::vector<Unit> model, std::vector<at::Tensor> weights)
    : engine_(std::move(engine)),
      model_(std::move(model)),
      weights_(std::move(weights)),
      weighted_losses_(weights_.size()) {
  Contribution mine;
  for (const Unit& unit : model_) {
    if (unit.behaviour().divide_factor == 1) continue;
    mine.mistake = "unit '" + unit.name() +
                   "' averages its gradients, and this loss is already divided by the global "
                   "count. Call isoshard.set_gradient_reduce_sum(model) after wrapping.";
    break;
  }
  for (at::Tensor& tensor : weights_) {
    tensor = tensor.detach().to(at::kDouble, /*non_blocking=*/false, /*copy=*/true);
    const at::Tensor host = tensor.cpu();
    add_elements(mine.sum, {host});
    if (!(host.isfinite() & host.ge(0)).all().item<bool>()) {
      mine.mistake = "a loss weight is negative or not finite. Pass weights, not labels: see isoshard.loss_weights.";
    }
  }
  total_weight_ = sum_over_ranks(engine_, "the counting of a step's loss weights", mine);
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
  Contribution mine;
  std::vector<at::Tensor> losses;
  for (std::size_t micro_batch = 0; micro_batch < weighted_losses_.size(); ++micro_batch) {
    losses.insert(losses.end(), weighted_losses_[micro_batch].begin(), weighted_losses_[micro_batch].end());
    if (weighted_losses_[micro_batch].empty()) {
      mine.mistake =
          c10::str("micro-batch ", micro_batch, " has weights but no loss. Read the value after the last one.");
    }
  }
  add_elements(mine.sum, losses);
  const double sum = sum_over_ranks(engine_, "the reading of a step's loss", mine);
  return total_weight_ > 0 ? sum / total_weight_ : 0;
}

}  // namespace isoshard
