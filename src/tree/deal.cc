#include <algorithm>
#include <tuple>

#include "isoshard/error.h"
#include "isoshard/reduction_tree.h"
#include "tree/branches.h"

namespace isoshard {
namespace {

std::int64_t divide_up(std::int64_t count, std::int64_t divisor) { return (count + divisor - 1) / divisor; }

struct Deal {
  int ranks;
  int team;
  std::int64_t branch;

  // Of one branch for each team.
  std::int64_t span() const { return branch * (ranks / team); }

  // The first team has the most to do.
  std::int64_t turns_for(std::int64_t micro_batches) const {
    return micro_batches / span() * (branch / team) + divide_up(std::min(branch, micro_batches % span()), team);
  }

  // The gradients that leave their hosts in a step, if every exchange is like the first.
  std::int64_t crossings(const ReductionTree& tree, std::int64_t micro_batches, int ranks_per_host) const {
    const std::int64_t host_span = branch * (ranks_per_host / team);
    std::int64_t count = 0;
    for (std::int64_t first = 0; first < span() && ranks_per_host < ranks; first += host_span) {
      count += std::ssize(branches_within(tree, first, first + host_span, branch));
    }
    return count * divide_up(micro_batches, span());
  }
};

Deal cheapest_deal(const ReductionTree& tree, std::int64_t micro_batches, int ranks, int ranks_per_host) {
  // A host's team must exchange among itself at every turn, so a rank alone wins a tie.
  const auto cost = [&](const Deal& each) {
    return std::tuple(each.crossings(tree, micro_batches, ranks_per_host), divide_up(micro_batches, each.span()),
                      each.team);
  };
  Deal best{ranks, 1, 1};
  const std::int64_t turns = best.turns_for(micro_batches);
  for (int level = 1; level <= tree.levels() && turns > 1; ++level) {
    for (const int team : {1, ranks_per_host < ranks ? ranks_per_host : 1}) {
      const Deal other{ranks, team, tree.span(level)};
      const bool fits = other.branch > team && other.branch % team == 0 && other.turns_for(micro_batches) == turns;
      if (fits && cost(other) < cost(best)) best = other;
    }
  }
  return best;
}

}  // namespace

std::vector<Turn> deal(const ReductionTree& tree, std::int64_t micro_batches, int rank, int ranks, int ranks_per_host) {
  if (micro_batches < 1 || rank < 0 || rank >= ranks || ranks_per_host < 1 || ranks % ranks_per_host != 0) {
    throw Error("cannot deal ", micro_batches, " micro-batches to rank ", rank, " of ", ranks, ", with ",
                ranks_per_host, " on a host. Give at least one, and the engine's own numbers.");
  }
  const Deal chosen = cheapest_deal(tree, micro_batches, ranks, ranks_per_host);
  std::vector<Turn> turns;
  for (std::int64_t first = 0; first < micro_batches; first += chosen.span()) {
    const std::int64_t own = first + rank / chosen.team * chosen.branch + rank % chosen.team;
    const std::int64_t length = std::min(chosen.branch, micro_batches - first);
    for (std::int64_t done = 0; done < length; done += chosen.team) {
      turns.push_back({own + done, ranks, chosen.team, chosen.branch, done + chosen.team >= length});
    }
  }
  return turns;
}

}  // namespace isoshard
