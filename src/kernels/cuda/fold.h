// The ordered fold. One thread adds up all the terms of its elements, so no schedule can change their order.
#pragma once

#include "kernels/cuda/packs.h"

namespace isoshard::kernels::cuda {

template <int kCount>
inline void add_widened(Pack<kCount>& total, const Fetched<kCount>& term, float divisor = 1) {
  Pack<kCount> wide = widen(term);
  if (divisor != 1) wide.for_each([&](float& x, int /*lane*/) { x /= divisor; });
  total.for_each([&](float& x, int lane) { x += wide.lanes[lane]; });
}

template <int kCount>
inline void add_run(Pack<kCount>& total, const Fold::Row& run, float divisor, Span<kCount> span) {
  const auto term = [&](int index) { return fetch(run.terms + index * run.stride, run.term_format, span); };
  int index = 0;
  for (; index + 2 <= run.term_count; index += 2) {
    const Fetched<kCount> first = term(index);
    const Fetched<kCount> second = term(index + 1);
    add_widened(total, first, divisor);
    add_widened(total, second, divisor);
  }
  if (index < run.term_count) add_widened(total, term(index), divisor);
}

template <int kCount>
inline void fold(const Fold::Head& head, const Fold::Row* row, Span<kCount> span) {
  const bool has_previous = row->previous != nullptr;
  const bool divides = head.divisor != 1;
  // Adding to a negative zero changes no term, not even a positive zero.
  Pack<kCount> total;
  total.for_each([](float& x, int /*lane*/) { x = -0.0F; });
  if (has_previous && !divides) total = widen(fetch(row->previous, row->previous_format, span));
  for (const Fold::Row* run = row;; ++run) {
    add_run(total, *run, head.term_divisor, span);
    if (!run->is_continued) break;
  }
  if (divides) {
    total.for_each([&](float& x, int /*lane*/) { x /= head.divisor; });
    if (has_previous) add_widened(total, fetch(row->previous, row->previous_format, span));
  }
  store(rounded_to(total, head.rounding), row->total, row->total_format, span);
}

inline void run(const Fold::Head& head, const Fold::Row* row, Place place) {
  unsigned addresses = address_bits(row->total, row->previous);
  for (const Fold::Row* run = row;; ++run) {
    addresses |= address_bits(run->terms) | static_cast<unsigned>(run->stride);
    if (!run->is_continued) break;
  }
  for_each_span(row->count, head.block_elements, place, addresses, [&](auto span) { fold(head, row, span); });
}

}  // namespace isoshard::kernels::cuda
