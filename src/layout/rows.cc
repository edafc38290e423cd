#include "isoshard/rows.h"

#include <algorithm>
#include <functional>
#include <numeric>

namespace isoshard {

Rows owned_rows(std::int64_t rows, int rank, int ranks) {
  const std::int64_t most = (rows + ranks - 1) / ranks;
  const std::int64_t first = std::min(rows, most * rank);
  return {first, std::min(most, rows - first)};
}

std::int64_t even_cut_dimension(const std::vector<std::int64_t>& shape, int shards) {
  // Any other cut costs a copy in each gather, which a small matrix or a slight imbalance does not repay.
  constexpr std::int64_t kFewestMatrixElements = 1 << 20;
  const std::int64_t elements = std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies());
  if (elements == 0 || (shape.size() < 3 && elements < kFewestMatrixElements)) return 0;
  const auto largest_shard = [&](std::int64_t size) { return elements / size * owned_rows(size, 0, shards).count; };
  const auto best =
      std::min_element(shape.begin(), shape.end(), [&](auto a, auto b) { return largest_shard(a) < largest_shard(b); });
  return 3 * largest_shard(*best) <= 2 * largest_shard(shape.front()) ? best - shape.begin() : 0;
}

}  // namespace isoshard
