// The ledger's fingerprint, whose arithmetic is `element_hash`.
#pragma once

#include "kernels/cpu/fold_loops.h"

namespace isoshard::kernels {
namespace {

inline std::uint32_t hash_elements(Input values, std::size_t count, std::uint32_t first_index, float divisor) {
  Words keys{};
  for (std::size_t lane = 0; lane < kLanes; ++lane) keys[lane] = (first_index + lane) * kIndexStep;
  Words sums{};
  std::uint32_t sum = 0;
  for_each_tile(count, [&](Range range) ISOSHARD_INLINE {
    prefetch(values, range.first + kReadAhead);
    Tile tile = load(values, range);
    if (divisor != 1) for_each_vector([&](std::size_t v) { tile.vectors[v] /= divisor; });
    Words hashes[kTile / kLanes];
    for_each_vector([&](std::size_t v) {
      hashes[v] = element_hash(bits(tile.vectors[v]), keys);
      keys += static_cast<std::uint32_t>(kLanes * kIndexStep);
    });
    if (range.count == kTile) return for_each_vector([&](std::size_t v) { sums += hashes[v]; });
    for (std::size_t index = 0; index < range.count; ++index) sum += hashes[index / kLanes][index % kLanes];
  });
  for (std::size_t lane = 0; lane < kLanes; ++lane) sum += sums[lane];
  return sum;
}

}  // namespace
}  // namespace isoshard::kernels
