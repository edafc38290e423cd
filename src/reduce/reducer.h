// One mesh's gradients, from the ranks' terms to `.grad`. It outlives any one backward.
#pragma once

#include <deque>
#include <list>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "reduce/exchange.h"

namespace isoshard {

class Reducer {
 public:
  explicit Reducer(Network& network) : network_(network), stream_(network.works_in_background()) {}

  // Collective. Starts the exchange and the fold, once every rank has said what it has.
  void reduce(const GroupRef& group, const OwnTerms& own, ByRank<ReadyGradients> ready);

  std::size_t count_running() const { return exchanges_.size(); }
  bool is_reducing(const ParameterGroup& group) const;

  // All three are collective. The first takes the `count` oldest exchanges one stage on.
  void advance(std::size_t count);
  void start_remaining_transfers();
  void finish();

  void abandon();

  // Groups whose gradients became final since the last call.
  std::vector<GroupRef> take_finished() { return std::exchange(finished_, {}); }

 private:
  struct Plans {
    std::weak_ptr<ParameterGroup> group;
    std::deque<std::shared_ptr<const ExchangePlan>> recent;
  };

  std::shared_ptr<const ExchangePlan> plan_for(const GroupRef& group, ByRank<ReadyGradients> ready);

  Network& network_;
  SideStream stream_;
  std::map<GroupId, Plans> plans_;
  std::list<Exchange> exchanges_;
  std::vector<GroupRef> finished_;
};

}  // namespace isoshard
