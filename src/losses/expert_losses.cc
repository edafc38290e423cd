#include "isoshard/expert_losses.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>

#include <algorithm>
#include <numeric>

#include "comm/wire.h"
#include "device/fold.h"
#include "isoshard/error.h"

namespace isoshard {
namespace {

using Counts = std::vector<std::int64_t>;

struct Assignments {
  std::vector<Counts> by_layer;
  std::string mistake;

  auto fields() { return std::tie(by_layer, mistake); }
};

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

// A filler has no mask, and assigns nothing.
Assignments count_assignments(const std::vector<at::Tensor>& logits, const std::vector<at::Tensor>& choices,
                              const at::Tensor& mask) {
  if (logits.empty() || logits.size() != choices.size()) return {{}, "give logits and choices for each routed layer."};
  Assignments mine;
  for (std::size_t layer = 0; layer < logits.size(); ++layer) {
    Counts& counts = mine.by_layer.emplace_back(logits[layer].size(-1));
    if (!mask.defined() || mask.numel() == 0) continue;
    if (choices[layer].is_floating_point() || choices[layer].numel() % mask.numel() != 0) {
      return {{},
              c10::str("choices must be k expert numbers for each of ", mask.numel(), " tokens, but they are ",
                       dtype_name(choices[layer].scalar_type()), choices[layer].sizes(), ".")};
    }
    const at::Tensor all = choices[layer].to(at::kCPU, at::kLong).reshape({mask.numel(), -1});
    const at::Tensor chosen = all.masked_select(mask.cpu().unsqueeze(1) != 0);
    for (const std::int64_t expert : at::IntArrayRef(chosen.const_data_ptr<std::int64_t>(), chosen.numel())) {
      if (expert < 0 || expert >= std::ssize(counts)) {
        return {{}, c10::str("a token chose expert ", expert, ", and the logits are for ", counts.size(), " experts.")};
      }
      ++counts[expert];
    }
  }
  return mine;
}

std::vector<Counts> sum_over_ranks(const Engine& engine, const Assignments& mine) {
  const auto all = wire::decode_each<Assignments>(engine.share("the load-balancing loss", wire::encode(mine)));
  std::vector<Counts> totals = all.front().by_layer;
  for (std::size_t rank = 0; rank < all.size(); ++rank) {
    const std::vector<Counts>& theirs = all[rank].by_layer;
    if (!all[rank].mistake.empty()) throw Error("on rank ", rank, ", ", all[rank].mistake);
    const auto same_size = [](const Counts& a, const Counts& b) { return a.size() == b.size(); };
    if (!std::equal(totals.begin(), totals.end(), theirs.begin(), theirs.end(), same_size)) {
      throw Error("ranks 0 and ", rank, " gave logits for different layers or experts. Pass the same layers on each.");
    }
    for (std::size_t layer = 0; rank > 0 && layer < totals.size(); ++layer) {
      std::transform(totals[layer].begin(), totals[layer].end(), theirs[layer].begin(), totals[layer].begin(),
                     std::plus());
    }
  }
  return totals;
}

}  // namespace

ExpertLosses::ExpertLosses(const Engine& engine, const std::vector<Unit>& model, const std::vector<at::Tensor>& masks)
    : balance_(engine, model, as_weights(masks)), z_(balance_) {}

at::Tensor ExpertLosses::load_balancing(std::size_t micro_batch, const std::vector<at::Tensor>& logits,
                                        const std::vector<at::Tensor>& choices) {
  const at::Tensor mask = balance_.weights_of(micro_batch);
  const std::vector<Counts> counts = sum_over_ranks(balance_.engine(), count_assignments(logits, choices, mask));
  std::vector<at::Tensor> losses;
  for (std::size_t layer = 0; layer < logits.size(); ++layer) {
    const at::Tensor probabilities = by_token(logits[layer], mask).softmax(-1);
    const std::int64_t total = std::accumulate(counts[layer].begin(), counts[layer].end(), std::int64_t{0});
    const at::Tensor shares = at::tensor(counts[layer], at::kLong).to(at::kDouble) / std::max<std::int64_t>(total, 1);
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
