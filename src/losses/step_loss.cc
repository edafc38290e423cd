#include "isoshard/step_loss.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/full.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

#include <algorithm>
#include <cmath>

#include "autograd/torch_internals.h"
#include "device/fold.h"
#include "device/norm.h"
#include "isoshard/error.h"

namespace isoshard {
namespace {

// For each label, flat, the number of its sample.
at::Tensor sample_numbers(const at::Tensor& labels, const at::Tensor& sequence_ids) {
  at::Tensor starts = at::zeros(labels.sizes(), labels.options().dtype(at::kBool));
  if (sequence_ids.defined()) starts.copy_(sequence_ids != sequence_ids.roll(1, -1));
  starts.select(-1, 0).fill_(true);
  return starts.flatten().cumsum(0) - 1;
}

[[noreturn]] void refuse_weights() {
  throw Error("a loss weight is negative or not finite. Pass weights, not labels: see isoshard.loss_weights.");
}

at::Tensor nan_where_bad(const at::Tensor& weights) {
  const at::Tensor is_bad = (weights.isfinite() & weights.ge(0)).logical_not_();
  if (weights.is_cpu() && is_bad.any().item<bool>()) refuse_weights();
  return weights.masked_fill(is_bad, NAN);
}

// A tensor, since CUDA would multiply by the rounded reciprocal of a plain number.
at::Tensor divisor_for(const at::Tensor& total_weight, const at::TensorOptions& options) {
  const at::Tensor total =
      total_weight.is_cpu() ? at::full({}, total_weight.item<double>(), options.dtype(at::kDouble)) : total_weight;
  return total.masked_fill(total == 0, 1).to(options);
}

}  // namespace

at::Tensor loss_weights(const at::Tensor& labels, Weighting weighting, std::int64_t ignore_index,
                        const at::Tensor& sequence_ids) {
  if (labels.is_floating_point() || labels.scalar_type() == at::kBool) {
    throw Error("labels are ", dtype_name(labels.scalar_type()),
                ". Pass integer labels, or give StepLoss your own weights.");
  }
  if (sequence_ids.defined() && sequence_ids.sizes() != labels.sizes()) {
    throw Error("sequence_ids has shape ", sequence_ids.sizes(), " and labels has ", labels.sizes(),
                ". Give one id for each label.");
  }
  const at::Tensor is_valid = labels.to(at::kLong) != ignore_index;
  if (weighting == Weighting::Token || labels.numel() == 0 || labels.dim() == 0) return is_valid.to(at::kDouble);

  const at::Tensor samples = sample_numbers(labels, sequence_ids);
  const at::Tensor counts = at::zeros_like(samples).index_add_(0, samples, is_valid.flatten().to(at::kLong));
  const at::Tensor lengths = counts.index_select(0, samples).clamp_min(1).to(at::kDouble).view(labels.sizes());
  return is_valid.to(at::kDouble) / (weighting == Weighting::Sample ? lengths : lengths.sqrt());
}

StepLoss::StepLoss(Engine engine, std::vector<Unit> model, std::vector<at::Tensor> weights)
    : engine_(std::move(engine)),
      model_(std::move(model)),
      weights_(std::move(weights)),
      weighted_losses_(weights_.size()) {
  PowerSum total(1);
  total.add(engine_.add_up("the counting of a step's loss weights", [&] {
    for (const Unit& unit : model_) {
      if (unit.behaviour().divide_factor == 1) continue;
      throw Error("unit '", unit.name(), "' averages its gradients, and this loss is already divided by the global ",
                  "count. Call isoshard.set_gradient_reduce_sum(model) after wrapping.");
    }
    std::vector<at::Tensor> terms;
    for (at::Tensor& tensor : weights_) {
      tensor = tensor.detach().to(at::kDouble, /*non_blocking=*/false, /*copy=*/true);
      terms.push_back(nan_where_bad(tensor));
    }
    PowerSum own(1);
    own.add(terms);
    return own.counts(engine_.device());
  }));
  total_weight_ = total.queue_norm(/*max_norm=*/0).norm;
}

at::Tensor StepLoss::weights_of(std::size_t micro_batch) const {
  if (!model_.empty() && model_.front().runs_filler()) return {};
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
  if (is_counted_ && !internals::in_backward()) weighted_losses_[micro_batch].push_back(counted.detach() * weights);
  return (counted * weights.to(counted.scalar_type())).sum() / divisor_for(total_weight_, counted.options());
}

double StepLoss::value() const {
  if (!stages_) return own_value(/*may_have_none=*/false);
  return stages_->exact_sum("the reading of a pipeline's loss", [&] {
    return std::vector{at::scalar_tensor(own_value(/*may_have_none=*/true), at::kDouble)};
  });
}

double StepLoss::own_value(bool may_have_none) const {
  const double sum = engine_.exact_sum("the reading of a step's loss", [&] {
    std::vector<at::Tensor> terms;
    for (const std::vector<at::Tensor>& each : weighted_losses_) terms.insert(terms.end(), each.begin(), each.end());
    const auto lacking = std::ranges::find_if(weighted_losses_, [](const auto& each) { return each.empty(); });
    if (lacking == weighted_losses_.end() || (may_have_none && terms.empty())) return terms;
    throw Error("micro-batch ", lacking - weighted_losses_.begin(),
                " has weights but no loss. Read the value after the last one.");
  });
  const double total = total_weight();
  return total > 0 ? sum / total : 0;
}

double StepLoss::total_weight() const {
  const auto total = total_weight_.item<double>();
  if (std::isnan(total)) refuse_weights();
  return total;
}

}  // namespace isoshard
