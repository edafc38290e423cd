#include <ATen/TensorOperators.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

#include "isoshard/error.h"
#include "isoshard/step_loss.h"

namespace isoshard {
namespace {

// For each label, flat, the number of its sample.
at::Tensor sample_numbers(const at::Tensor& labels, const at::Tensor& sequence_ids) {
  at::Tensor starts = at::zeros(labels.sizes(), labels.options().dtype(at::kBool));
  if (sequence_ids.defined()) starts.copy_(sequence_ids != sequence_ids.roll(1, -1));
  starts.select(-1, 0).fill_(true);
  return starts.flatten().cumsum(0) - 1;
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

}  // namespace isoshard
