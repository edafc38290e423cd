#include "unit/gradient_layouts.h"

#include "device/bytes.h"

namespace isoshard {

std::vector<Extent> GradientLayouts::extents_for(const Dtypes& dtypes) const {
  std::vector<Extent> extents;
  for (std::size_t index = 0; index < dtypes.size(); ++index) {
    const auto [rows, columns] = shapes_[index];
    extents.push_back(dtypes[index] == kUnused ? Extent{} : extent_of({rows, columns}, dtypes[index]));
  }
  return extents;
}

Layout GradientLayouts::among_owners(const Dtypes& dtypes) const {
  // A mixture of experts may leave out other parameters at every step.
  constexpr std::size_t kMostLayouts = 16;
  if (const auto known = known_.find(dtypes); known != known_.end()) return known->second;
  if (known_.size() == kMostLayouts) known_.clear();
  return known_.try_emplace(dtypes, extents_for(dtypes), owners_).first->second;
}

Layout GradientLayouts::among_replicas(const Dtypes& dtypes) const {
  const Cut pieces = cut();
  std::vector<Extent> extents;
  for (std::size_t index = 0; index < dtypes.size(); ++index) {
    const std::int64_t count = pieces.shard(index, rank_).count;
    extents.push_back(dtypes[index] == kUnused ? Extent{} : extent_of({count}, dtypes[index]));
  }
  return {std::move(extents), ranks_ / shards_};
}

}  // namespace isoshard
