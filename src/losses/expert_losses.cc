#include "isoshard/expert_losses.h"

#include <ATen/TensorOperators.h>
#include <ATen/core/functional.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>

#include <algorithm>
#include <cmath>

#include "device/fold.h"
#include "isoshard/error.h"

namespace isoshard {
namespace {

std::vector<at::Tensor> as_weights(const std::vector<at::Tensor>& masks) {
  return c10::fmap(masks, [](const at::Tensor& mask) { return mask.flatten() != 0; });
}

// [tokens, experts], in fp32 or wider. Padding becomes zero, so that a NaN there cannot reach the gradient.
at::Tensor by_token(const at::Tensor& logits, const at::Tensor& mask) {
  at::Tensor rows = logits.reshape({-1, logits.size(-1)}).to(widened(logits.scalar_type()));
  if (!mask.defined()) return rows;
  if (rows.size(0) != mask.numel()) {
    throw Error("router logits have shape ", logits.sizes(), " and the mask has ", mask.numel(),
                " tokens. Give a row of logits for each token of the mask.");
  }
  return rows.masked_fill(fetched_to(rows.device(), mask).unsqueeze(1) == 0, 0);
}

// How many tokens chose each expert, and then how many chose one that is not there. It sorts, since a histogram's
// counters would be contended on a GPU.
at::Tensor count_choices(const at::Tensor& choices, const at::Tensor& mask, std::int64_t experts) {
  if (choices.is_floating_point() || choices.numel() % mask.numel() != 0) {
    throw Error("choices must be k expert numbers for each of ", mask.numel(), " tokens, but they are ",
                dtype_name(choices.scalar_type()), choices.sizes(), ".");
  }
  const at::Tensor all = choices.to(at::kLong).reshape({mask.numel(), -1});
  const at::Tensor is_padding = fetched_to(all.device(), mask).unsqueeze(1) == 0;
  const at::Tensor is_stray = ((all < 0) | (all >= experts)) & ~is_padding;
  if (all.is_cpu() && is_stray.any().item<bool>()) {
    throw Error("a token chose expert ", all.masked_select(is_stray)[0].item<std::int64_t>(),
                ", and the logits are for ", experts, " experts.");
  }
  const at::Tensor sorted =
      std::get<0>(all.masked_fill(is_stray, experts).masked_fill(is_padding, -1).flatten().sort());
  return at::searchsorted(sorted, at::arange(experts + 2, all.options())).diff();
}

// Layer after layer. A filler has no mask, and assigns nothing.
Counts count_assignments(const std::vector<at::Tensor>& logits, const std::vector<at::Tensor>& choices,
                         const at::Tensor& mask, c10::Device engines_device) {
  if (logits.empty() || logits.size() != choices.size()) throw Error("give logits and choices for each routed layer.");
  Counts counts{.if_different = "logits for different layers or experts"};
  std::vector<at::Tensor> layers;
  for (std::size_t layer = 0; layer < logits.size(); ++layer) {
    const std::int64_t experts = logits[layer].size(-1);
    counts.on_cpu.resize(counts.on_cpu.size() + experts + 1);
    counts.kind += std::to_string(experts) + ",";
    if (!mask.defined() || mask.numel() == 0) continue;
    layers.push_back(fetched_to(engines_device, count_choices(choices[layer], mask, experts)));
  }
  if (layers.empty()) return counts;
  at::Tensor all = at::cat(layers);
  if (all.is_cpu()) {
    std::copy_n(all.const_data_ptr<std::int64_t>(), all.numel(), counts.on_cpu.begin());
  } else {
    counts.on_device = std::move(all);
  }
  return counts;
}

}  // namespace

ExpertLosses::ExpertLosses(const Engine& engine, const std::vector<Unit>& model, const std::vector<at::Tensor>& masks)
    : balance_(engine, model, as_weights(masks)), z_(balance_) {}

void ExpertLosses::span_stages(const Engine& stages) {
  balance_.span_stages(stages);
  z_.span_stages(stages);
}

void ExpertLosses::set_counted(bool is_counted) {
  balance_.set_counted(is_counted);
  z_.set_counted(is_counted);
}

at::Tensor ExpertLosses::load_balancing(std::size_t micro_batch, const std::vector<at::Tensor>& logits,
                                        const std::vector<at::Tensor>& choices) {
  const at::Tensor mask = balance_.weights_of(micro_batch);
  const Counts all = balance_.engine().add_up(
      "the load-balancing loss", [&] { return count_assignments(logits, choices, mask, balance_.engine().device()); });
  at::Tensor remaining = all.on_device.defined() ? all.on_device : at::tensor(all.on_cpu, at::kLong);
  std::vector<at::Tensor> losses;
  for (const at::Tensor& layer : logits) {
    const std::int64_t experts = layer.size(-1);
    const at::Tensor counts = remaining.narrow(0, 0, experts).to(at::kDouble);
    const at::Tensor has_strays = remaining[experts] > 0;
    remaining = remaining.slice(0, experts + 1);
    has_strays_ = has_strays_.defined() ? has_strays_ | has_strays : has_strays;
    const at::Tensor shares = (counts / counts.sum().clamp_min(1)).masked_fill_(has_strays, NAN);
    const at::Tensor probabilities = by_token(layer, mask).softmax(-1);
    losses.push_back((probabilities * fetched_to(layer.device(), shares * experts).to(probabilities.dtype())).sum(-1));
  }
  return balance_.of(micro_batch, at::stack(losses).mean(0));
}

double ExpertLosses::load_balancing_value() const {
  if (has_strays_.defined() && has_strays_.item<bool>()) {
    throw Error("a token chose expert numbers that the logits do not have. Number the experts from 0.");
  }
  return balance_.value();
}

at::Tensor ExpertLosses::router_z(std::size_t micro_batch, const std::vector<at::Tensor>& logits) {
  if (logits.empty()) throw Error("there are no router logits. Give them for each routed layer.");
  const at::Tensor mask = z_.weights_of(micro_batch);
  const auto losses =
      c10::fmap(logits, [&](const at::Tensor& layer) { return by_token(layer, mask).logsumexp(-1).square(); });
  return z_.of(micro_batch, at::stack(losses).mean(0));
}

}  // namespace isoshard
