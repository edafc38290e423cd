// Which ranks have offered their gradients for which units in this backward. All ranks keep the same book.
#pragma once

#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "schedule/request.h"

namespace isoshard {

class ReadyBook {
 public:
  // Enters a round's offers. Takes out and returns, by unit and then by rank, those that every rank has now made.
  std::map<GroupId, std::vector<ReadyGradients>> enter(const std::vector<Request>& requests) {
    std::map<GroupId, std::vector<ReadyGradients>> complete;
    for (std::size_t rank = 0; rank < requests.size(); ++rank) {
      for (const ReadyGradients& offer : requests[rank].offers) {
        std::map<std::size_t, ReadyGradients>& by_rank = open_[offer.unit.unit];
        by_rank[rank] = offer;
        if (by_rank.size() < requests.size()) continue;
        for (auto& entry : by_rank) complete[offer.unit.unit].push_back(std::move(entry.second));
        open_.erase(offer.unit.unit);
      }
    }
    return complete;
  }

  // Units that others have offered and this rank has not.
  std::vector<GroupId> awaiting(int rank) const {
    std::vector<GroupId> units;
    for (const auto& [unit, by_rank] : open_) {
      if (!by_rank.contains(rank)) units.push_back(unit);
    }
    return units;
  }

  bool is_empty() const { return open_.empty(); }

 private:
  std::map<GroupId, std::map<std::size_t, ReadyGradients>> open_;
};

}  // namespace isoshard
