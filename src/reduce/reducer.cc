#include "reduce/reducer.h"

#include <algorithm>

#include "device/formats.h"
#include "isoshard/error.h"

namespace isoshard {

void accumulate(ParameterGroup& group, std::int64_t k, const std::vector<at::Tensor>& gradients) {
  if (k < 0 || k % group.ranks() != group.rank()) {
    throw Error("micro-batch ", k, " is not rank ", group.rank(), "'s. Give micro-batch k to rank k mod ",
                group.ranks(), ".");
  }
  const std::int64_t wave = k / group.ranks();
  for (std::size_t index = 0; index < gradients.size(); ++index) {
    const Parameter& parameter = *group.parameters()[index];
    const at::Tensor& gradient = gradients[index];
    if (!gradient.defined()) continue;
    const bool fits = gradient.layout() == at::kStrided && !is_subclass(gradient) &&
                      gradient.device() == group.device() &&
                      gradient.sizes() == at::IntArrayRef(parameter.stored().shape) &&
                      (parameter.stored().values.is_complex() ? gradient.is_complex() : gradient.is_floating_point());
    if (!fits || !parameter.stored().requires_grad || parameter.kept.apart.contains(wave)) {
      throw Error("in unit '", group.name(), "', '", parameter.name(), "' cannot take ",
                  dtype_name(gradient.scalar_type()), gradient.sizes(), " for micro-batch ", k,
                  ". Give a trainable parameter one plain gradient of its whole ", "shape for each micro-batch, on ",
                  group.device(), ".");
    }
  }
  for (std::size_t index = 0; index < gradients.size(); ++index) {
    Parameter& parameter = *group.parameters()[index];
    if (gradients[index].defined()) parameter.kept.apart[wave] = parameter.as_term(gradients[index].detach().clone());
  }
  keep_gradients(group, /*creates_graph=*/false);
}

std::int64_t first_wave(const ParameterGroup& group) {
  std::int64_t wave = kLastWave;
  for (const auto& parameter : group.parameters()) {
    if (!parameter->kept.apart.empty()) wave = std::min(wave, parameter->kept.apart.begin()->first);
  }
  return wave;
}

std::vector<at::Tensor> take_terms(ParameterGroup& group, std::int64_t wave) {
  if (wave == kLastWave) return group.folds_own_branch() ? take_own_branch(group) : group.take_terms();
  std::vector<at::Tensor> terms;
  terms.reserve(group.parameters().size());
  for (const auto& parameter : group.parameters()) {
    auto apart = parameter->kept.apart.extract(wave);
    terms.push_back(apart ? apart.mapped() : at::Tensor());
  }
  return terms;
}

void put_back_terms(ParameterGroup& group, std::int64_t wave, const std::vector<at::Tensor>& terms) {
  for (std::size_t index = 0; index < terms.size(); ++index) {
    if (terms[index].defined()) group.parameters()[index]->kept.apart[wave] = terms[index];
  }
}

std::shared_ptr<const ExchangePlan> Reducer::plan_for(const GroupRef& group, ByRank<ReadyGradients> ready) {
  // A step's micro-batches may differ, if only by their places in the tree.
  constexpr std::size_t kMostPlans = 16;
  if (!plans_.contains(group->id()))
    std::erase_if(plans_, [](const auto& entry) { return entry.second.group.expired(); });
  auto& recent = plans_.try_emplace(group->id(), Plans{group}).first->second.recent;
  const auto known =
      std::find_if(recent.begin(), recent.end(), [&](const auto& plan) { return plan->ready() == ready; });
  if (known != recent.end()) return *known;
  if (recent.size() == kMostPlans) recent.pop_front();
  return recent.emplace_back(std::make_shared<ExchangePlan>(*group, std::move(ready), network_));
}

void Reducer::reduce(const GroupRef& group, const OwnTerms& own, ByRank<ReadyGradients> ready) {
  exchanges_.emplace_back(group, own, plan_for(group, std::move(ready)), network_, stream_);
}

bool Reducer::is_reducing(const ParameterGroup& group) const {
  return std::any_of(exchanges_.begin(), exchanges_.end(),
                     [&](const Exchange& e) { return e.group().get() == &group; });
}

void Reducer::advance(std::size_t count) {
  auto exchange = exchanges_.begin();
  for (; count > 0; --count) {
    exchange->advance();
    if (exchange->is_done() && exchange->changes_gradients()) finished_.push_back(exchange->group());
    exchange = exchange->is_done() ? exchanges_.erase(exchange) : std::next(exchange);
  }
}

void Reducer::start_remaining_transfers() {
  for (Exchange& exchange : exchanges_) {
    while (!exchange.has_started_all_transfers()) exchange.advance();
  }
}

// In the order of `start_remaining_transfers`, which other ranks may be in.
void Reducer::finish() {
  while (!exchanges_.empty()) advance(1);
}

void Reducer::abandon() {
  exchanges_.clear();
  finished_.clear();
}

}  // namespace isoshard
