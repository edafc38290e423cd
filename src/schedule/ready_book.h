// Which ranks have their gradients ready for which groups in this backward. All ranks keep the same book.
#pragma once

#include <map>
#include <utility>
#include <vector>

#include "schedule/request.h"

namespace isoshard {

using ReadyGroups = std::map<GroupId, ByRank<ReadyGradients>>;

class ReadyBook {
 public:
  // Enters a round's. Takes out and returns the groups that are now ready on every rank.
  ReadyGroups enter(const Requests& requests) {
    ReadyGroups complete;
    for (const auto& [first, end, request] : requests.runs()) {
      for (const ReadyGradients& ready : request.ready) {
        ByRank<ReadyGradients>& by_rank = open_[ready.group.id];
        by_rank.add(first, end, ready);
        if (by_rank.count() == requests.runs().back().end) complete.insert(open_.extract(ready.group.id));
      }
    }
    return complete;
  }

  // Groups that others have ready and this rank has not.
  std::vector<GroupId> awaiting(int rank) const {
    std::vector<GroupId> groups;
    for (const auto& [id, by_rank] : open_) {
      if (!by_rank.has(rank)) groups.push_back(id);
    }
    return groups;
  }

  bool is_empty() const { return open_.empty(); }

 private:
  ReadyGroups open_;
};

}  // namespace isoshard
