#include "schedule/replicas.h"

#include <algorithm>

#include "isoshard/error.h"

namespace isoshard {

void require_same_replicas(const ParameterGroup& group, const ShardFingerprints& shards, const char* problem,
                           const char* fix) {
  if (shards.runs().size() == 1) return;
  const int owners = group.is_replicated() ? 1 : group.owners();
  for (int rank = owners; rank < group.ranks(); ++rank) {
    const std::vector<std::uint64_t>& first = shards[rank % owners];
    const std::vector<std::uint64_t>& other = shards[rank];
    if (first == other || first.size() != other.size()) continue;
    const auto index = std::mismatch(first.begin(), first.end(), other.begin()).first - first.begin();
    throw Error(problem, " In unit '", group.name(), "', '", group.parameters().at(index)->name(),
                "' differs between rank ", rank % owners, " and rank ", rank, ". ", fix);
  }
}

}  // namespace isoshard
