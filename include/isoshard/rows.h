// Which rows of a parameter a rank owns.
#pragma once

#include <cstdint>

namespace isoshard {

struct Rows {
  std::int64_t first = 0;
  std::int64_t count = 0;
};

// The cut of `torch.chunk`: each rank takes ceil(rows / ranks) rows while they last, so the last ranks may
// own few or none.
Rows owned_rows(std::int64_t rows, int rank, int ranks);

}  // namespace isoshard
