// Which sums a run of neighbouring micro-batches can make without the others.
#pragma once

#include <cstdint>
#include <vector>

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

// The fewest that cover the micro-batches from `first` up to `end`. Each leaf has `leaf_span` of them.
std::vector<Branch> branches_within(const ReductionTree& tree, std::int64_t first, std::int64_t end,
                                    std::int64_t leaf_span);

}  // namespace isoshard
