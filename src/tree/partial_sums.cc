#include "tree/partial_sums.h"

#include <algorithm>
#include <span>
#include <utility>

#include "device/bytes.h"

namespace isoshard {
namespace {

at::Tensor room_for(const PartialSum& sum, at::ScalarType dtype) {
  return allocate({sum.run.elements()}, dtype, sum.run.device());
}

// The result has its value once `folds` have run.
PartialSum add_up(std::span<const PartialSum> terms, at::ScalarType dtype, std::vector<FoldJob>& folds) {
  const PartialSum& head = terms.front();
  const bool goes_on_from_head = head.is_divided && head.run.count() == 1;
  if (goes_on_from_head && terms.size() == 1) return head;
  FoldJob& fold = folds.emplace_back();
  if (goes_on_from_head) fold.previous = head.run.term(0);
  fold.total = goes_on_from_head && head.is_own && head.run.dtype() == dtype ? fold.previous : room_for(head, dtype);
  for (const PartialSum& term : terms.subspan(goes_on_from_head ? 1 : 0)) fold.terms.push_back(term.run);
  return {fold.total, head.first, head.level, /*is_divided=*/true, /*is_own=*/true};
}

// One parameter's terms of one level, gathered by their parents.
class LevelFold {
 public:
  LevelFold(const ReductionTree& tree, int level, std::int64_t first, std::int64_t end, std::vector<FoldJob>& folds)
      : level_(level), step_(tree.span(level)), width_(tree.span(level + 1)), first_(first), end_(end), folds_(folds) {}

  void apply(const TreeJob& job) {
    dtype_ = job.dtype;
    for (const PartialSum& sum : *job.sums) sum.level == level_ ? cut_by_parent(sum) : pass_on(sum);
    end_parent();
    *job.sums = std::exchange(results_, {});
  }

 private:
  void pass_on(const PartialSum& sum) {
    end_parent();
    results_.push_back(sum);
  }

  void cut_by_parent(const PartialSum& sum) {
    for (int done = 0; done < sum.run.count();) {
      const std::int64_t k = sum.first + done * step_;
      const std::int64_t parent = k / width_ * width_;
      const auto count =
          static_cast<int>(std::min<std::int64_t>(sum.run.count() - done, (parent + width_ - k) / step_));
      const PartialSum part{sum.run.slice(done, count), k, level_, sum.is_divided, sum.is_own};
      if (parent != parent_) end_parent();
      parent_ = parent;
      parent < first_ ? pass_on(part) : children_.push_back(part);
      done += count;
    }
  }

  void end_parent() {
    if (children_.empty()) return;
    PartialSum& sum = results_.emplace_back(add_up(children_, dtype_, folds_));
    sum.first = parent_;
    if (parent_ + width_ <= end_) ++sum.level;
    children_.clear();
  }

  int level_;
  std::int64_t step_;
  std::int64_t width_;
  std::int64_t first_;
  std::int64_t end_;
  std::vector<FoldJob>& folds_;
  at::ScalarType dtype_ = at::kFloat;
  std::int64_t parent_ = 0;
  PartialSums children_;
  PartialSums results_;
};

}  // namespace

void fold_branches(const std::vector<TreeJob>& jobs, const ReductionTree& tree, std::int64_t first, std::int64_t end,
                   double divisor) {
  for (int level = 0; level < tree.levels(); ++level) {
    std::vector<FoldJob> folds;
    LevelFold fold(tree, level, first, end, folds);
    for (const TreeJob& job : jobs) fold.apply(job);
    fold_all(folds, {.divisor = level == 0 ? divisor : 1, .divides_each_term = true});
  }
}

void close_branches(const std::vector<TreeJob>& jobs, const ReductionTree& tree, double divisor) {
  fold_branches(jobs, tree, 0, kEndOfStep, divisor);
  std::vector<FoldJob> folds;
  for (const auto& [sums, dtype] : jobs) {
    if (!sums->empty()) *sums = {add_up(*sums, dtype, folds)};
  }
  fold_all(folds, {});
}

void take_ownership(const std::vector<TreeJob>& jobs) {
  std::vector<Cast> copies;
  for (const auto& [sums, dtype] : jobs) {
    for (PartialSum& sum : *sums) {
      if (std::exchange(sum.is_own, true)) continue;
      sum.run = copies.emplace_back(Cast{sum.run.term(0), room_for(sum, dtype)}).to;
    }
  }
  cast_all(copies);
}

}  // namespace isoshard
