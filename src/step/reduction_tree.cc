#include "isoshard/reduction_tree.h"

#include <algorithm>
#include <tuple>

#include "isoshard/error.h"
#include "step/terms.h"

namespace isoshard {
namespace {

std::int64_t divide_up(std::int64_t count, std::int64_t divisor) { return (count + divisor - 1) / divisor; }

}  // namespace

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

std::int64_t ReductionTree::period_for(std::int64_t count) const {
  const auto wider = std::ranges::upper_bound(spans_, count);
  return wider == spans_.end() ? period() : *wider;
}

int ReductionTree::level_of(std::int64_t span) const {
  const auto found = std::ranges::find(spans_, span);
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

Deal::Deal(const ReductionTree& tree, std::int64_t micro_batches, int ranks, int ranks_per_host, int shards)
    : ranks_(ranks), micro_batches_(micro_batches) {
  if (micro_batches < 1 || ranks < 1 || ranks_per_host < 1 || ranks % ranks_per_host != 0 || shards < 1) {
    throw Error("cannot deal ", micro_batches, " micro-batches to ", ranks, " ranks, with ", ranks_per_host,
                " on a host. Give at least one, and the engine's own numbers.");
  }
  // A host's team must exchange among itself at every turn, so a rank alone wins a tie.
  const auto cost = [&](const Deal& each) {
    return std::tuple(each.crossings(tree, ranks_per_host), divide_up(micro_batches, each.span()), each.team_);
  };
  for (int level = 1; level <= tree.levels() && turns() > 1; ++level) {
    for (const int team : {1, ranks_per_host < ranks ? ranks_per_host : 1}) {
      Deal other = *this;
      other.team_ = team;
      other.branch_ = tree.span(level);
      const bool fits =
          other.branch_ > team && other.branch_ % team == 0 && team % shards == 0 && other.turns() == turns();
      if (fits && cost(other) < cost(*this)) *this = other;
    }
  }
}

// The first team has the most to do.
std::int64_t Deal::turns() const {
  return micro_batches_ / span() * (branch_ / team_) + divide_up(std::min(branch_, micro_batches_ % span()), team_);
}

std::int64_t Deal::micro_batch(int rank, std::int64_t index) const {
  const std::int64_t turns_in_branch = branch_ / team_;
  return index / turns_in_branch * span() + rank / team_ * branch_ + index % turns_in_branch * team_ + rank % team_;
}

// The last branches are as long as the first team's.
Turn Deal::turn_of(std::int64_t k) const {
  const std::int64_t length = std::min(branch_, micro_batches_ - k / span() * span());
  return {k, team_, branch_, k % branch_ / team_ * team_ + team_ >= length, index_of(k) + 1 == turns()};
}

// The gradients that leave their hosts in a step, if every exchange is like the first.
std::int64_t Deal::crossings(const ReductionTree& tree, int ranks_per_host) const {
  const std::int64_t host_span = branch_ * (ranks_per_host / team_);
  std::int64_t count = 0;
  for (std::int64_t first = 0; first < span() && ranks_per_host < ranks_; first += host_span) {
    count += std::ssize(branches_within(tree, first, first + host_span, branch_));
  }
  return count * divide_up(micro_batches_, span());
}

}  // namespace isoshard
