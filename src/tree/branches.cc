#include "tree/branches.h"

#include <algorithm>

#include "isoshard/error.h"

namespace isoshard {

ReductionTree::ReductionTree(std::vector<std::int64_t> fan_in) : fan_in_(std::move(fan_in)) {
  if (std::ssize(fan_in_) > kMostLevels) {
    throw Error("fan_in has ", fan_in_.size(), " levels. Give at most ", kMostLevels, ".");
  }
  for (const std::int64_t width : fan_in_) {
    if (width < 1 || width > kWidestSpan / spans_.back()) {
      throw Error("fan_in is ", text(), ". Give positive whole numbers whose product is at most ", kWidestSpan,
                  ", such as (8,) for hosts of 8 ranks.");
    }
    spans_.push_back(spans_.back() * width);
  }
}

int ReductionTree::level_of(std::int64_t span) const {
  const auto found = std::find(spans_.begin(), spans_.end(), span);
  return found == spans_.end() ? -1 : static_cast<int>(found - spans_.begin());
}

std::string ReductionTree::text() const {
  std::string widths;
  for (const std::int64_t width : fan_in_) widths += (widths.empty() ? "" : ", ") + std::to_string(width);
  return "(" + widths + (fan_in_.size() == 1 ? ",)" : ")");
}

std::vector<Branch> branches_within(const ReductionTree& tree, std::int64_t first, std::int64_t end,
                                    std::int64_t leaf_span) {
  const int leaf_level = tree.level_of(leaf_span);
  std::vector<Branch> branches;
  for (std::int64_t k = first; k < end; k = branches.back().end) {
    int level = leaf_level;
    const auto begins_parent = [&] { return level < tree.levels() && k % tree.span(level + 1) == 0; };
    while (begins_parent() && k + tree.span(level + 1) <= end) ++level;
    const std::int64_t count = begins_parent() ? (end - k) / tree.span(level) : 1;
    branches.push_back({k, k + count * tree.span(level), level, begins_parent() || level > leaf_level});
  }
  return branches;
}

}  // namespace isoshard
