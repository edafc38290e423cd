// The arithmetic of a reduction tree. A rank, a host and an owner all use it, each on the micro-batches that it has.
#pragma once

#include <cstdint>
#include <limits>
#include <vector>

#include "device/fold.h"
#include "isoshard/reduction_tree.h"

namespace isoshard {

// Consecutive terms of one level, as in `Branch`.
struct PartialSum {
  TermRun run;
  std::int64_t first = 0;  // The k at which the first of them begins.
  int level = 0;
  bool is_divided = false;  // By the mean's divisor. Only a micro-batch's own term is not.
  bool is_own = false;      // Nothing else has its memory, so it may be kept, and added to in place.
};

// One parameter's, in the order of k. An absent term is left out.
using PartialSums = std::vector<PartialSum>;

struct TreeJob {
  PartialSums* sums;
  at::ScalarType dtype;  // In which they add up.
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
