// The last step of every reduction: from the terms that have reached a rank to its piece of `.grad`.
#pragma once

#include <vector>

#include "step/terms.h"
#include "unit/parameter_group.h"

namespace isoshard {

// One parameter's. `previous` and `total` are as in `FoldJob`.
struct Total {
  std::size_t index;
  Terms terms;
  at::ScalarType sum_dtype;
  at::Tensor previous;
  at::Tensor total;
  at::Tensor room;  // For `TreeJob`.
};

// Rules 2 to 4 of docs/numerics.md.
void fold_from_left(const ParameterGroup& group, const std::vector<Total>& totals);

// Rules 6 and 7.
void fold_on_tree(ParameterGroup& group, std::vector<Total>& totals, const FoldPlace& place);

}  // namespace isoshard
