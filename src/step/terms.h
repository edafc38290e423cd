// The store of unfinished sums, and the arithmetic of a reduction tree on it.
//
// A gradient that keeps its place in the step's order waits in `Terms`: a pipeline's micro-batches and a dealt branch
// before their exchange, and after it the sums that `.grad` cannot show.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <vector>

#include "device/fold.h"
#include "isoshard/reduction_tree.h"

namespace isoshard {

// Micro-batches that enter the tree as one term of `level`: a branch of that level, or the first few of those in their
// parent, which a left fold adds first.
struct Branch {
  std::int64_t first = 0;
  std::int64_t end = 0;
  int level = 0;
  bool is_folded = false;  // Or else it is one of the leaves, as it came.
};

// The fewest branches that cover the micro-batches from `first` up to `end`. Each leaf has `leaf_span` of them.
std::vector<Branch> branches_within(const ReductionTree& tree, std::int64_t first, std::int64_t end,
                                    std::int64_t leaf_span);

// Consecutive terms of one level, as in `Branch`.
struct PartialSum {
  TermRun run;
  std::int64_t first = 0;  // The k at which the first of them begins.
  int level = 0;
  bool is_divided = false;  // The mean's divisor was applied. Only a micro-batch's own term lacks it.
  bool is_own = false;      // Nothing else has its memory, so it may be kept, and added to in place.
  bool is_held = false;     // Backwards may still add to it, so no exchange may take it.
};

// One parameter's partial sums, in the order of k. An absent term is left out.
using Terms = std::vector<PartialSum>;

// The sum that begins at k, or the end of `terms`.
inline auto find_term(auto& terms, std::int64_t k) { return std::ranges::find(terms, k, &PartialSum::first); }
// Makes a contiguous tensor micro-batch k's term, in the place of any that is there.
void put_term(Terms& terms, std::int64_t k, at::Tensor term, bool is_held);

struct TreeJob {
  Terms* sums;
  at::ScalarType dtype;  // The sums add up in it.
  // If it is set and defined, the first sum that needs memory takes it from there. The later ones add to that sum.
  at::Tensor* room = nullptr;
};

inline constexpr std::int64_t kEndOfStep = std::numeric_limits<std::int64_t>::max();

// Makes every sum that is possible with all the terms from `first` up to `end`. A branch that began earlier is left as
// it is, and one that goes on past `end` is left open. It takes one pass for each level, whatever the number of jobs.
void fold_branches(const std::vector<TreeJob>& jobs, const ReductionTree& tree, std::int64_t first, std::int64_t end,
                   double divisor);

// Leaves each job that has any terms with one: their total, if the step ended here.
void close_branches(const std::vector<TreeJob>& jobs, const ReductionTree& tree, double divisor);

// Copies those that lie in another's memory. Each must be a single term.
void take_ownership(const std::vector<TreeJob>& jobs);

}  // namespace isoshard
