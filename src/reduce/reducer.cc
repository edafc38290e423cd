#include "reduce/reducer.h"

#include <algorithm>

namespace isoshard {

std::shared_ptr<const ExchangePlan> Reducer::plan_for(const GroupRef& group, ByRank<ReadyGradients> ready) {
  // A step's micro-batches may differ, if only by their places in the tree.
  constexpr std::size_t kMostPlans = 64;
  if (!plans_.contains(group->id()))
    std::erase_if(plans_, [](const auto& entry) { return entry.second.group.expired(); });
  auto& recent = plans_.try_emplace(group->id(), Plans{group}).first->second.recent;
  const auto known = std::ranges::find_if(recent, [&](const auto& plan) { return plan->ready == ready; });
  if (known != recent.end()) return *known;
  if (recent.size() == kMostPlans) recent.pop_front();
  return recent.emplace_back(std::make_shared<ExchangePlan>(*group, std::move(ready), network_));
}

void Reducer::reduce(const GroupRef& group, const OwnTerms& own, ByRank<ReadyGradients> ready) {
  exchanges_.emplace_back(group, own, plan_for(group, std::move(ready)), network_, stream_);
}

bool Reducer::is_reducing(const ParameterGroup& group) const {
  return std::ranges::any_of(exchanges_, [&](const Exchange& e) { return e.group().get() == &group; });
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
