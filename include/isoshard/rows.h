// Which rows of a parameter a rank owns.
#pragma once

#include <cstdint>
#include <vector>

namespace isoshard {

struct Rows {
  std::int64_t first = 0;
  std::int64_t count = 0;
};

// The cut of `torch.chunk`: each rank takes ceil(rows / ranks) rows while they last, so the last ranks may
// own few or none.
Rows owned_rows(std::int64_t rows, int rank, int ranks);

// Along which dimension to cut a parameter. It is the first, unless that would leave the largest shard half as large
// again as it need be, as it would for stacked experts on more ranks than there are experts.
std::int64_t even_cut_dimension(const std::vector<std::int64_t>& shape, int shards);

}  // namespace isoshard
