#include "step/terms.h"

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
PartialSum add_up(std::span<const PartialSum> terms, const TreeJob& job, std::vector<FoldJob>& folds) {
  const PartialSum& head = terms.front();
  const bool goes_on_from_head = head.is_divided && head.run.count() == 1;
  if (goes_on_from_head && terms.size() == 1) return head;
  FoldJob& fold = folds.emplace_back();
  if (goes_on_from_head) fold.previous = head.run.term(0);
  if (goes_on_from_head && head.is_own && head.run.dtype() == job.dtype) {
    fold.total = fold.previous;
  } else {
    fold.total = job.room != nullptr && job.room->defined() ? std::exchange(*job.room, {}) : room_for(head, job.dtype);
  }
  for (const PartialSum& term : terms.subspan(goes_on_from_head ? 1 : 0)) fold.terms.push_back(term.run);
  return {fold.total, head.first, head.level, /*is_divided=*/true, /*is_own=*/true};
}

// Adds up one parameter's terms of one level, parent by parent. The result has its values once `folds` have run.
Terms fold_level(const TreeJob& job, const ReductionTree& tree, int level, std::int64_t first, std::int64_t end,
                 std::vector<FoldJob>& folds) {
  const std::int64_t step = tree.span(level);
  const std::int64_t width = tree.span(level + 1);
  Terms results;
  Terms children;
  const auto parent_of = [&](std::int64_t k) { return k / width * width; };
  const auto end_parent = [&] {
    if (children.empty()) return;
    PartialSum& sum = results.emplace_back(add_up(children, job, folds));
    sum.first = parent_of(sum.first);
    if (sum.first + width <= end) ++sum.level;
    children.clear();
  };
  for (const PartialSum& sum : *job.sums) {
    if (sum.level != level) {
      end_parent();
      results.push_back(sum);
      continue;
    }
    for (int done = 0, count = 0; done < sum.run.count(); done += count) {
      const std::int64_t k = sum.first + done * step;
      count = static_cast<int>(std::min<std::int64_t>(sum.run.count() - done, (parent_of(k) + width - k) / step));
      if (!children.empty() && parent_of(children.front().first) != parent_of(k)) end_parent();
      Terms& place = parent_of(k) < first ? results : children;
      place.push_back({sum.run.slice(done, count), k, level, sum.is_divided, sum.is_own});
    }
  }
  end_parent();
  return results;
}

}  // namespace

void put_term(Terms& terms, std::int64_t k, at::Tensor term, bool is_held) {
  std::erase_if(terms, [&](const PartialSum& sum) { return sum.first == k; });
  terms.insert(std::ranges::lower_bound(terms, k, {}, &PartialSum::first),
               {.run = std::move(term), .first = k, .is_held = is_held});
}

void fold_branches(const std::vector<TreeJob>& jobs, const ReductionTree& tree, std::int64_t first, std::int64_t end,
                   double divisor) {
  for (int level = 0; level < tree.levels(); ++level) {
    std::vector<FoldJob> folds;
    for (const TreeJob& job : jobs) {
      Terms& sums = *job.sums;
      if (std::ranges::count(sums, level, &PartialSum::level) == 0) continue;
      // A default tree has many levels above a step's, through which one sum only has to be carried.
      const std::int64_t parent = sums.front().first / tree.span(level + 1) * tree.span(level + 1);
      if (sums.size() == 1 && sums.front().is_divided && sums.front().run.count() == 1 && parent >= first) {
        sums.front().first = parent;
        sums.front().level += parent + tree.span(level + 1) <= end ? 1 : 0;
      } else {
        sums = fold_level(job, tree, level, first, end, folds);
      }
    }
    if (!folds.empty()) fold_all(folds, {.divisor = level == 0 ? divisor : 1, .divides_each_term = true});
  }
}

void close_branches(const std::vector<TreeJob>& jobs, const ReductionTree& tree, double divisor) {
  fold_branches(jobs, tree, 0, kEndOfStep, divisor);
  std::vector<FoldJob> folds;
  for (const TreeJob& job : jobs) {
    if (!job.sums->empty()) *job.sums = {add_up(*job.sums, job, folds)};
  }
  fold_all(folds, {});
}

void take_ownership(const std::vector<TreeJob>& jobs) {
  std::vector<Cast> copies;
  for (const TreeJob& job : jobs) {
    for (PartialSum& sum : *job.sums) {
      if (std::exchange(sum.is_own, true)) continue;
      sum.run = copies.emplace_back(Cast{sum.run.term(0), room_for(sum, job.dtype)}).to;
    }
  }
  cast_all(copies);
}

}  // namespace isoshard
