// How a group's gradients are cut among the ranks, for each choice of their dtypes.
#pragma once

#include <c10/core/ScalarType.h>

#include <map>
#include <vector>

#include "device/bytes.h"
#include "layout/cut.h"

namespace isoshard {

// In a list of dtypes by parameter, one that has no gradient.
inline constexpr c10::ScalarType kUnused = c10::ScalarType::Undefined;

class GradientLayouts {
 public:
  using Dtypes = std::vector<c10::ScalarType>;

  // `shapes` count elements. Each run of `owners` neighbours divides a gradient, of which a rank stores 1 in `shards`.
  GradientLayouts(std::vector<Extent> shapes, int rank, int ranks, int owners, int shards)
      : shapes_(std::move(shapes)), rank_(rank), ranks_(ranks), owners_(owners), shards_(shards) {}

  std::vector<Extent> extents_for(const Dtypes& dtypes) const {
    std::vector<Extent> extents;
    for (std::size_t index = 0; index < dtypes.size(); ++index) {
      const auto [rows, columns] = shapes_[index];
      extents.push_back(dtypes[index] == kUnused ? Extent{} : extent_of({rows, columns}, dtypes[index]));
    }
    return extents;
  }

  Layout among_owners(const Dtypes& dtypes) const {
    // A mixture of experts may leave out other parameters at every step.
    constexpr std::size_t kMostLayouts = 16;
    if (const auto known = known_.find(dtypes); known != known_.end()) return known->second;
    if (known_.size() == kMostLayouts) known_.clear();
    return known_.try_emplace(dtypes, extents_for(dtypes), owners_).first->second;
  }

  // This rank's flat shards, as `cut` divides those among the replicas.
  Layout among_replicas(const Dtypes& dtypes) const {
    const Cut pieces = cut();
    std::vector<Extent> extents;
    for (std::size_t index = 0; index < dtypes.size(); ++index) {
      const std::int64_t count = pieces.shard(index, rank_).count;
      extents.push_back(dtypes[index] == kUnused ? Extent{} : extent_of({count}, dtypes[index]));
    }
    return {std::move(extents), ranks_ / shards_};
  }

  Cut cut() const { return {shapes_, shards_, ranks_ / shards_}; }

 private:
  std::vector<Extent> shapes_;
  int rank_;
  int ranks_;
  int owners_;
  int shards_;
  mutable std::map<Dtypes, Layout> known_;
};

}  // namespace isoshard
