#include "reduce/tree_total.h"

#include <algorithm>

#include "device/bytes.h"

namespace isoshard {
namespace {

std::vector<TermRun> runs_of(const PartialSums& sums) {
  std::vector<TermRun> runs;
  runs.reserve(sums.size());
  for (const PartialSum& sum : sums) runs.push_back(sum.run);
  return runs;
}

std::vector<TreeJob> jobs_for(std::vector<Total>& totals) {
  std::vector<TreeJob> jobs;
  jobs.reserve(totals.size());
  for (Total& total : totals) jobs.push_back({&total.terms, total.sum_dtype});
  return jobs;
}

bool is_rounded(const Total& total, const FoldRule& rule) {
  return total.total.scalar_type() != total.sum_dtype ||
         (!total.total.is_complex() && rule.reduce_dtype.value_or(total.sum_dtype) != total.sum_dtype);
}

// Takes the finished branches out of the terms, and returns the sum that has them once `folds` have run.
at::Tensor add_finished_branches(Total& total, bool owns_previous, int top, c10::Device device,
                                 std::vector<FoldJob>& folds) {
  const auto open = std::find_if(total.terms.begin(), total.terms.end(), [&](auto& sum) { return sum.level < top; });
  std::vector<TermRun> finished = runs_of({total.terms.begin(), open});
  total.terms.erase(total.terms.begin(), open);
  if (finished.empty() && (owns_previous || !total.previous.defined())) return total.previous;
  const at::Tensor previous = total.previous.defined() ? fetched_to(device, total.previous) : total.previous;
  at::Tensor sum =
      owns_previous && previous.defined() ? previous : allocate({total.total.numel()}, total.sum_dtype, device);
  folds.push_back(finished.empty() ? FoldJob{{previous}, {}, sum} : FoldJob{std::move(finished), previous, sum});
  return sum;
}

void fold_on_tree(ParameterGroup& group, std::vector<Total>& totals, std::int64_t first, std::int64_t end) {
  const ReductionTree& tree = group.tree();
  const FoldRule rule = group.fold_rule();
  auto& hidden = group.tree_state().begin_fold(first, end, group.parameters().size());
  for (Total& total : totals) {
    const std::optional<HiddenSums>& sums = hidden[total.index];
    if (!sums) continue;
    total.previous = sums->closed;
    total.terms.insert(total.terms.begin(), sums->open.begin(), sums->open.end());
  }
  fold_branches(jobs_for(totals), tree, 0, end, rule.divisor);

  // Where `.grad` will hold the whole sum, nothing need be hidden.
  std::vector<FoldJob> shown;
  std::vector<FoldJob> closing;
  std::vector<Total> hiding;
  for (Total& total : totals) {
    const bool was_hidden = std::exchange(hidden[total.index], {}).has_value();
    if (total.terms.back().level == tree.levels() && !is_rounded(total, rule)) {
      shown.push_back({runs_of(total.terms), total.previous, total.total});
      continue;
    }
    total.previous = add_finished_branches(total, was_hidden, tree.levels(), group.device(), closing);
    hiding.push_back(std::move(total));
  }
  fold_all(closing, {});
  take_ownership(jobs_for(hiding));
  for (Total& total : hiding) {
    hidden[total.index] = {total.previous, total.terms};
    for (PartialSum& sum : total.terms) sum.is_own = false;
  }
  close_branches(jobs_for(hiding), tree, rule.divisor);
  for (const Total& total : hiding) {
    shown.push_back(total.terms.empty() ? FoldJob{{total.previous}, {}, total.total}
                                        : FoldJob{runs_of(total.terms), total.previous, total.total});
  }
  fold_all(shown, {.reduce_dtype = rule.reduce_dtype});
}

}  // namespace

void fold_totals(ParameterGroup& group, const ReductionTree& tree, std::vector<Total> totals, std::int64_t first,
                 std::int64_t end) {
  if (!tree.is_left_fold()) return fold_on_tree(group, totals, first, end);
  std::vector<FoldJob> jobs;
  jobs.reserve(totals.size());
  for (const Total& total : totals) jobs.push_back({runs_of(total.terms), total.previous, total.total});
  fold_all(jobs, group.fold_rule());
}

}  // namespace isoshard
