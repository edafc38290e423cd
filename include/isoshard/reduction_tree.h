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
  // Reproducible mode's, where the user declares none. docs/traffic.md says why it has fours.
  static ReductionTree by_default() { return ReductionTree(std::vector<std::int64_t>(10, 4)); }

  const std::vector<std::int64_t>& fan_in() const { return fan_in_; }
  int levels() const { return static_cast<int>(fan_in_.size()); }
  bool is_left_fold() const { return fan_in_.empty(); }

  // How many micro-batches a branch of this level has.
  std::int64_t span(int level) const { return spans_.at(level); }
  // After this many, the pattern repeats.
  std::int64_t period() const { return spans_.back(); }
  // The same, as far as the branches within any `count` consecutive micro-batches can tell.
  std::int64_t period_for(std::int64_t count) const;
  // The lowest level with this span, or -1.
  int level_of(std::int64_t span) const;

  // As Python writes a tuple.
  std::string text() const;
  bool operator==(const ReductionTree&) const = default;

 private:
  std::vector<std::int64_t> fan_in_;
  std::vector<std::int64_t> spans_{1};
};

// One micro-batch's place in a `Deal`.
struct Turn {
  std::int64_t micro_batch = 0;  // Its k. One that is past the step's last is a filler.
  int team = 1;                  // One rank, or a host's.
  std::int64_t branch = 1;       // Its span.
  bool ends_branch = true;
  bool ends_step = false;

  // The first k of the first team's branch.
  std::int64_t first_of_all(int rank) const { return (micro_batch / branch - rank / team) * branch; }
};

// Which rank runs each micro-batch of a step, and when.
//
// Teams of neighbouring ranks take consecutive branches. A team works through its branch, one micro-batch for each rank
// in each turn, and adds those up by itself. The teams exchange their sums when their branches end.
class Deal {
 public:
  // Round-robin: micro-batch k goes to rank k mod W, however many there are.
  explicit Deal(int ranks) : ranks_(ranks) {}
  // Of the deals that take no more turns than that, the one that sends the least between hosts. A team holds whole
  // gradients between its ranks. So if a model is cut into `shards`, teams of fewer ranks would need more memory, and
  // are left out.
  Deal(const ReductionTree& tree, std::int64_t micro_batches, int ranks, int ranks_per_host, int shards = 1);

  // How many micro-batches each rank runs, fillers included.
  std::int64_t turns() const;
  bool is_round_robin() const { return branch_ == 1; }
  // The k of a rank's micro-batch with that index, and the way back.
  std::int64_t micro_batch(int rank, std::int64_t index) const;
  int rank_of(std::int64_t k) const { return static_cast<int>(k % span() / branch_ * team_ + k % team_); }
  std::int64_t index_of(std::int64_t k) const { return k / span() * (branch_ / team_) + k % branch_ / team_; }
  Turn turn_of(std::int64_t k) const;

 private:
  // How many micro-batches one branch for each team covers.
  std::int64_t span() const { return branch_ * (ranks_ / team_); }
  std::int64_t crossings(const ReductionTree& tree, int ranks_per_host) const;

  int ranks_;
  int team_ = 1;
  std::int64_t branch_ = 1;
  std::int64_t micro_batches_ = 0;
};

}  // namespace isoshard
