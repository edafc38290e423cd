// The declared order of a step's sum over its micro-batches: rule 6 of docs/numerics.md. Nothing here communicates.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace isoshard {

// For fan-in (a, b, ...), each a consecutive terms are folded from the left, then each b consecutive results, and so
// on. What remains is folded from the left onto `.grad`. A term is a branch of level 0.
class ReductionTree {
 public:
  static constexpr int kMostLevels = 16;
  static constexpr std::int64_t kWidestSpan = std::int64_t{1} << 40;

  // The plain left fold.
  ReductionTree() = default;
  explicit ReductionTree(std::vector<std::int64_t> fan_in);

  const std::vector<std::int64_t>& fan_in() const { return fan_in_; }
  int levels() const { return static_cast<int>(fan_in_.size()); }
  bool is_left_fold() const { return fan_in_.empty(); }

  // How many micro-batches a branch of this level has.
  std::int64_t span(int level) const { return spans_.at(level); }
  // After this many, the pattern repeats.
  std::int64_t period() const { return spans_.back(); }
  // The lowest level with this span, or -1.
  int level_of(std::int64_t span) const;

  // As Python writes a tuple.
  std::string text() const;
  bool operator==(const ReductionTree&) const = default;

 private:
  std::vector<std::int64_t> fan_in_;
  std::vector<std::int64_t> spans_{1};
};

// One backward of one rank, in a step whose micro-batches have been dealt by `deal`.
//
// Teams of neighbouring ranks take consecutive branches. A team works through its branch, one micro-batch for each rank
// in each turn, and adds those up by itself. The teams exchange their sums when their branches end.
struct Turn {
  std::int64_t micro_batch = 0;  // Its k. One that is past the step's last is a filler.
  int ranks = 1;
  int team = 1;             // One rank, or a host's.
  std::int64_t branch = 1;  // Its span.
  bool ends_branch = true;

  // The first k of the first team's branch.
  std::int64_t first_of_all(int rank) const { return (micro_batch / branch - rank / team) * branch; }
  bool operator==(const Turn&) const = default;
};

// This rank's turns in a step. Of the deals that take no more turns than giving micro-batch k to rank k mod W does, it
// chooses the one that sends the least between hosts.
std::vector<Turn> deal(const ReductionTree& tree, std::int64_t micro_batches, int rank, int ranks, int ranks_per_host);

}  // namespace isoshard
