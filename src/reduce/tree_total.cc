#include "reduce/tree_total.h"

#include <ATen/core/functional.h>

#include <algorithm>

#include "device/bytes.h"
#include "unit/gradients.h"

namespace isoshard {
namespace {

std::vector<TermRun> runs_of(const Terms& sums) {
  return c10::fmap(sums, [](const PartialSum& sum) { return sum.run; });
}

PartialSum closed_sum(const at::Tensor& sum, const ReductionTree& tree) {
  return {sum, 0, tree.levels(), /*is_divided=*/true, /*is_own=*/true};
}

std::vector<TreeJob> jobs_for(std::vector<Total>& totals) {
  std::vector<TreeJob> jobs;
  jobs.reserve(totals.size());
  for (Total& total : totals) jobs.push_back({&total.terms, total.sum_dtype, &total.room});
  return jobs;
}

bool is_rounded(const Total& total, const FoldRule& rule) {
  return total.total.scalar_type() != total.sum_dtype ||
         (!total.total.is_complex() && rule.reduce_dtype.value_or(total.sum_dtype) != total.sum_dtype);
}

bool lies_in_total(const PartialSum& sum, const Total& total) {
  return sum.run.address_of(0) == total.total.const_data_ptr();
}

// Takes the finished branches out of the terms, and returns the sum that has them once `folds` have run.
at::Tensor add_finished_branches(Total& total, bool owns_previous, int top, c10::Device device,
                                 std::vector<FoldJob>& folds) {
  const auto open = std::ranges::find_if(total.terms, [&](auto& sum) { return sum.level < top; });
  std::vector<TermRun> finished = runs_of({total.terms.begin(), open});
  total.terms.erase(total.terms.begin(), open);
  if (finished.empty() && (owns_previous || !total.previous.defined())) return total.previous;
  const at::Tensor previous = total.previous.defined() ? fetched_to(device, total.previous) : total.previous;
  at::Tensor sum =
      owns_previous && previous.defined() ? previous : allocate({total.total.numel()}, total.sum_dtype, device);
  folds.push_back(finished.empty() ? FoldJob{{previous}, {}, sum} : FoldJob{std::move(finished), previous, sum});
  return sum;
}

// Makes each total go on from the sums that are hidden for its backward, in place of `.grad`.
void take_up_hidden_sums(std::vector<Total>& totals, std::vector<HiddenSums>& hidden, int backward,
                         const ReductionTree& tree, c10::Device device) {
  std::vector<Cast> copies;
  for (Total& total : totals) {
    auto& [by_backward, shown_backward, shown_branch] = hidden[total.index];
    const auto [first, level] =
        std::exchange(shown_branch, {}).value_or(std::pair<std::int64_t, int>(0, tree.levels()));
    if (by_backward.empty() && shown_backward != backward && total.previous.defined()) {
      const at::Tensor copy = allocate({total.total.numel()}, total.sum_dtype, device);
      copies.push_back({fetched_to(device, total.previous), copy});
      by_backward[shown_backward] = {{copy, first, level, /*is_divided=*/true, /*is_own=*/true}};
    } else if (level < tree.levels() && total.previous.defined()) {
      PartialSum sum{fetched_to(device, std::exchange(total.previous, {})), first, level, /*is_divided=*/true};
      sum.is_own = lies_in_total(sum, total);
      total.terms.insert(total.terms.begin(), std::move(sum));
    }
    shown_backward = backward;
    if (by_backward.empty()) continue;
    const Terms& own = by_backward[backward];
    const bool has_closed = !own.empty() && own.front().level == tree.levels();
    total.previous = has_closed ? own.front().run.tensor() : at::Tensor();
    total.terms.insert(total.terms.begin(), own.begin() + (has_closed ? 1 : 0), own.end());
  }
  cast_all(copies);
}

// The folds that write to each `total` what its hidden sums come to, if the step ends here.
std::vector<FoldJob> folds_that_show(const std::vector<Total>& totals, const std::vector<HiddenSums>& hidden,
                                     const ReductionTree& tree, double divisor) {
  std::vector<std::vector<Terms>> copies(totals.size());
  std::vector<TreeJob> closing;
  for (std::size_t index = 0; index < totals.size(); ++index) {
    for (const auto& [backward, sums] : hidden[totals[index].index].by_backward) copies[index].push_back(sums);
    for (Terms& sums : copies[index]) {
      for (PartialSum& sum : sums) sum.is_own = false;
      closing.push_back({&sums, totals[index].sum_dtype});
    }
  }
  // This leaves each backward its closed sum, the sum of its open branches, or both.
  fold_branches(closing, tree, 0, kEndOfStep, divisor);

  std::vector<FoldJob> of_later_backwards;
  std::vector<FoldJob> shown;
  for (std::size_t index = 0; index < totals.size(); ++index) {
    FoldJob& fold = shown.emplace_back(FoldJob{{}, {}, totals[index].total});
    for (const Terms& sums : copies[index]) {
      const at::Tensor& closed = sums.front().run.tensor();
      if (sums.size() == 1) {
        fold.terms.push_back(sums.front().run);
      } else if (fold.terms.empty()) {
        fold.previous = closed;
        fold.terms = {sums.back().run};
      } else {
        const at::Tensor sum = allocate({closed.numel()}, closed.scalar_type(), closed.device());
        of_later_backwards.push_back({{sums.back().run}, closed, sum});
        fold.terms.emplace_back(sum);
      }
    }
  }
  fold_all(of_later_backwards, {});
  return shown;
}

}  // namespace

void fold_from_left(const ParameterGroup& group, const std::vector<Total>& totals) {
  const auto job_for = [](const Total& total) { return FoldJob{runs_of(total.terms), total.previous, total.total}; };
  fold_all(c10::fmap(totals, job_for), group.fold_rule());
}

void fold_on_tree(ParameterGroup& group, std::vector<Total>& totals, const FoldPlace& place) {
  if (group.step().is_reproducible() && group.step().tree_state().was_last_fold(place)) refuse_second_terms(group);
  const ReductionTree& tree = group.step().tree();
  const FoldRule rule = group.fold_rule();
  std::vector<HiddenSums>& hidden = group.step().tree_state().begin_fold(place, group.parameters().size());
  take_up_hidden_sums(totals, hidden, place.backward, tree, group.device());
  for (Total& total : totals) {
    const bool is_free = hidden[total.index].by_backward.empty() && !total.previous.defined() &&
                         !is_rounded(total, rule) && total.total.device() == group.device();
    if (is_free && !lies_in_total(total.terms.front(), total)) total.room = total.total;
  }
  fold_branches(jobs_for(totals), tree, 0, place.end, rule.divisor);

  // Where `.grad` will hold the whole sum, nothing need be hidden.
  std::vector<FoldJob> whole;
  std::vector<FoldJob> closing;
  std::vector<Total> hiding;
  for (Total& total : totals) {
    std::map<int, Terms>& by_backward = hidden[total.index].by_backward;
    const PartialSum& last = total.terms.back();
    const bool is_closed = last.level == tree.levels();
    const bool is_one_sum = total.terms.size() == 1 && last.run.count() == 1 && !total.previous.defined();
    if (by_backward.size() < 2 && (is_closed || is_one_sum) && !is_rounded(total, rule)) {
      if (!is_closed) hidden[total.index].shown_branch = {last.first, last.level};
      if (lies_in_total(total.terms.front(), total)) {
        total.previous = total.total;
        total.terms.erase(total.terms.begin());
      }
      // A fold may write to its total before it has read its later terms.
      for (PartialSum& sum : total.terms) {
        if (lies_in_total(sum, total) && sum.run.count() == 1) sum.run = sum.run.term(0).clone();
      }
      if (!total.terms.empty()) whole.push_back({runs_of(total.terms), total.previous, total.total});
      by_backward.clear();
      continue;
    }
    // `.grad` is about to be written to.
    for (PartialSum& sum : total.terms) sum.is_own = sum.is_own && !lies_in_total(sum, total);
    total.previous = add_finished_branches(total, !by_backward.empty(), tree.levels(), group.device(), closing);
    hiding.push_back(std::move(total));
  }
  // With no level below the top, no term has been divided yet.
  const FoldRule at_top{.divisor = tree.is_left_fold() ? rule.divisor : 1, .divides_each_term = true};
  fold_all(whole, at_top);
  fold_all(closing, at_top);
  take_ownership(jobs_for(hiding));
  for (const Total& total : hiding) {
    Terms& own = hidden[total.index].by_backward[place.backward] = total.terms;
    if (total.previous.defined()) own.insert(own.begin(), closed_sum(total.previous, tree));
  }
  fold_all(folds_that_show(hiding, hidden, tree, rule.divisor), {.reduce_dtype = rule.reduce_dtype});
}

}  // namespace isoshard
