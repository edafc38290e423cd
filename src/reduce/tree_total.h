// The last step of every reduction: from the terms that have reached a rank to its piece of `.grad`.
#pragma once

#include <cstdint>
#include <vector>

#include "tree/partial_sums.h"
#include "unit/parameter_group.h"

namespace isoshard {

// One parameter's. `previous` and `total` are as in `FoldJob`.
struct Total {
  std::size_t index;
  PartialSums terms;
  at::ScalarType sum_dtype;
  at::Tensor previous;
  at::Tensor total;
};

// The terms are of the micro-batches from `first` up to `end`. `tree` is the group's, or the left fold.
void fold_totals(ParameterGroup& group, const ReductionTree& tree, std::vector<Total> totals, std::int64_t first,
                 std::int64_t end);

}  // namespace isoshard
