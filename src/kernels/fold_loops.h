// The cast and the ordered fold, each in one pass over memory.
#pragma once

#include "kernels/tile.h"

namespace isoshard::kernels {
namespace {

inline void cast(Input from, Output to, std::size_t count) {
  for_each_tile(count, [=](Range range) ISOSHARD_INLINE { store(load(from, range), to, range); });
}

ISOSHARD_INLINE inline void add_widened(Tile& total, Input term, Range range) {
  const Tile wide = load(term, range);
  for_each_vector([&](std::size_t v) { total.vectors[v] += wide.vectors[v]; });
}

inline void fold(const Fold& job, std::size_t count) {
  const bool has_previous = job.previous.data != nullptr;
  const bool divides = job.divisor != 1;
  for_each_tile(count, [=](Range range) ISOSHARD_INLINE {
    // Starting from the first term, not from zero, keeps the sign of a negative zero.
    Tile total = load(job.terms[0], range);
    if (has_previous && !divides) add_widened(total, job.previous, range);
    // Rank order is the contract: fp32 addition is not associative.
    for (std::size_t term = 1; term < job.term_count; ++term) add_widened(total, job.terms[term], range);
    if (divides) {
      for_each_vector([&](std::size_t v) { total.vectors[v] /= job.divisor; });
      if (has_previous) add_widened(total, job.previous, range);
    }
    round_to(total, job.rounding);
    store(total, job.total, range);
  });
}

}  // namespace
}  // namespace isoshard::kernels
