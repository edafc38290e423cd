// The ledger's fingerprint. A block adds up its threads' hashes in shared memory, and then adds once to the total.
#pragma once

#include "kernels/cuda/packs.h"

namespace isoshard::kernels::cuda {

inline unsigned hash_own_elements(const HashElements::Row& row, Place place) {
  const Count first = static_cast<Count>(place.block) * kBlockElements;
  const auto first_run = static_cast<unsigned>(first / row.run);
  const auto skipped = static_cast<unsigned>(first % row.run);
  unsigned sum = 0;
  for_each_span(row.count, kBlockElements, place, address_bits(row.values.data), [&](auto span) {
    const unsigned from_run = skipped + static_cast<unsigned>(span.first - first);
    unsigned within = from_run % row.run;
    unsigned start = row.first_index + (first_run + from_run / row.run) * row.run_stride;
    widen(fetch(row.values.data, row.values.format, span)).for_each([&](float x, int /*lane*/) {
      sum += element_hash(as_bits(row.divisor == 1 ? x : x / row.divisor), (start + within) * kIndexStep);
      if (++within < row.run) return;
      within = 0;
      start += row.run_stride;
    });
  });
  return sum;
}

// In halves, so that the counters cannot overflow.
inline void run(const HashElements::Head& /*head*/, const HashElements::Row* row, Place place) {
  unsigned* halves = place.scratch->half_digits;
  if (place.phase == 1) {
    const unsigned sum = hash_own_elements(*row, place);
    atomic_add(&halves[0], sum & 0xffff);
    atomic_add(&halves[1], sum >> 16);
  } else if (place.thread == 0 && place.phase == 0) {
    halves[0] = halves[1] = 0;
  } else if (place.thread == 0) {
    atomic_add(row->total, halves[0] + (static_cast<Count>(halves[1]) << 16));
  }
}

}  // namespace isoshard::kernels::cuda
