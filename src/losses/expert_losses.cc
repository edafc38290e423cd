#include "isoshard/expert_losses.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>

#include <algorithm>
#include <numeric>

#include "device/fold.h"
#include "isoshard/error.h"

namespace isoshard {
namespace {

std::vector<at::Tensor> as_weights(const std::vector<at::Tensor>& masks) {
  std::vector<at::Tensor> weights;
  weights.reserve(masks.size());
  for (const at::Tensor& mask : masks) weights.push_back(mask.flatten() != 0);
  return weights;
}

// [tokens, experts], in fp32 or wider. Padding becomes zero, so that a NaN there cannot reach the gradient.
at::Tensor by_token(const at::Tensor& logits, const at::Tensor& mask) {
  at::Tensor rows = logits.reshape({-1, logits.size(-1)}).to(widened(logits.scalar_type()));
  if (!mask.defined()) return rows;
  if (rows.size(0) != mask.numel()) {
    throw Error("router logits have shape ", logits.sizes(), " and the mask has ", mask.numel(),
                " tokens. Give a row of logits for each token of the mask.");
  }
  return rows.masked_fill(mask.to(rows.device()).unsqueeze(1) == 0, 0);
}

// Layer after layer, how many tokens chose each expert. A filler has no mask, and assigns nothing.
Counts count_assignments(const std::vector<at::Tensor>& logits, const std::vector<at::Tensor>& choices,
                         const at::Tensor& mask) {
  if (logits.empty() || logits.size() != choices.size()) throw Error("give logits and choices for each routed layer.");
  Counts counts{.if_different = "logits for different layers or experts"};
  for (std::size_t layer = 0; layer < logits.size(); ++layer) {
    const std::int64_t experts = logits[layer].size(-1);
    const std::size_t first = counts.on_host.size();
    counts.on_host.resize(first + experts);
    counts.kind += std::to_string(experts) + ",";
    if (!mask.defined() || mask.numel() == 0) continue;
    if (choices[layer].is_floating_point() || choices[layer].numel() % mask.numel() != 0) {
      throw Error("choices must be k expert numbers for each of ", mask.numel(), " tokens, but they are ",
                  dtype_name(choices[layer].scalar_type()), choices[layer].sizes(), ".");
    }
    const at::Tensor all = choices[layer].to(at::kCPU, at::kLong).reshape({mask.numel(), -1});
    const at::Tensor chosen = all.masked_select(mask.cpu().unsqueeze(1) != 0);
    for (const std::int64_t expert : at::IntArrayRef(chosen.const_data_ptr<std::int64_t>(), chosen.numel())) {
      if (expert < 0 || expert >= experts) {
        throw Error("a token chose expert ", expert, ", and the logits are for ", experts, " experts.");
      }
      ++counts.on_host[first + expert];
    }
  }
  return counts;
}

}  // namespace

ExpertLosses::ExpertLosses(const Engine& engine, const std::vector<Unit>& model, const std::vector<at::Tensor>& masks)
    : balance_(engine, model, as_weights(masks)), z_(balance_) {}

at::Tensor ExpertLosses::load_balancing(std::size_t micro_batch, const std::vector<at::Tensor>& logits,
                                        const std::vector<at::Tensor>& choices) {
  const at::Tensor mask = balance_.weights_of(micro_batch);
  const Counts all =
      balance_.engine().add_up("the load-balancing loss", [&] { return count_assignments(logits, choices, mask); });
  at::IntArrayRef remaining = all.on_host;
  std::vector<at::Tensor> losses;
  for (const at::Tensor& layer : logits) {
    const at::IntArrayRef counts = remaining.slice(0, layer.size(-1));
    remaining = remaining.slice(counts.size());
    const at::Tensor probabilities = by_token(layer, mask).softmax(-1);
    const std::int64_t total = std::accumulate(counts.begin(), counts.end(), std::int64_t{0});
    const at::Tensor shares = at::tensor(counts, at::kLong).to(at::kDouble) / std::max<std::int64_t>(total, 1);
    losses.push_back((probabilities * (shares * shares.numel()).to(probabilities.options())).sum(-1));
  }
  return balance_.of(micro_batch, at::stack(losses).mean(0));
}

at::Tensor ExpertLosses::router_z(std::size_t micro_batch, const std::vector<at::Tensor>& logits) {
  if (logits.empty()) throw Error("there are no router logits. Give them for each routed layer.");
  const at::Tensor mask = z_.weights_of(micro_batch);
  std::vector<at::Tensor> losses;
  losses.reserve(logits.size());
  for (const at::Tensor& layer : logits) losses.push_back(by_token(layer, mask).logsumexp(-1).square());
  return z_.of(micro_batch, at::stack(losses).mean(0));
}

}  // namespace isoshard
