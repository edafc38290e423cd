#include <algorithm>
#include <tuple>

#include "isoshard/error.h"
#include "isoshard/reduction_tree.h"
#include "tree/branches.h"

namespace isoshard {
namespace {

std::int64_t divide_up(std::int64_t count, std::int64_t divisor) { return (count + divisor - 1) / divisor; }

}  // namespace

Deal::Deal(const ReductionTree& tree, std::int64_t micro_batches, int ranks, int ranks_per_host)
    : ranks_(ranks), micro_batches_(micro_batches) {
  if (micro_batches < 1 || ranks < 1 || ranks_per_host < 1 || ranks % ranks_per_host != 0) {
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
      const bool fits = other.branch_ > team && other.branch_ % team == 0 && other.turns() == turns();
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
  return {k, team_, branch_, k % branch_ / team_ * team_ + team_ >= length};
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
