// The cast and the ordered fold, each in one pass over memory.
#pragma once

#include "kernels/cpu/tile.h"

namespace isoshard::kernels {
namespace {

// In elements. Further ahead than the processor looks by itself, which also stops at each page.
inline constexpr std::size_t kReadAhead = 512;

// Stores what `compute` gives for each tile. A result that would not stay in cache anyway goes straight to memory,
// which saves reading the old contents first.
template <typename Compute>
ISOSHARD_INLINE inline void produce(Output output, std::size_t count, [[maybe_unused]] bool is_new, Compute compute) {
#if defined(__AVX2__)
  constexpr std::size_t kLargerThanCache = 8 << 20;
  const bool streams = is_new && count * width(output.format) >= kLargerThanCache &&
                       reinterpret_cast<std::uintptr_t>(output.data) % sizeof(__m128i) == 0;
  for_each_tile(count, [=](Range range) ISOSHARD_INLINE {
    const Tile tile = compute(range);
    if (!streams || range.count < kTile) return store(tile, output, range);
    alignas(Tile) char bytes[sizeof(Tile)];
    store(tile, {bytes, output.format}, {0, kTile});
    char* destination = static_cast<char*>(output.data) + range.first * width(output.format);
    for (std::size_t index = 0; index < kTile * width(output.format) / sizeof(__m128i); ++index) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(destination) + index, read_vector<__m128i>(bytes, index));
    }
  });
  // Such stores are not ordered with the one that tells other ranks to read.
  if (streams) _mm_sfence();
#else
  for_each_tile(count, [=](Range range) ISOSHARD_INLINE { store(compute(range), output, range); });
#endif
}

inline void cast(Input from, Output to, std::size_t count) {
  produce(to, count, /*is_new=*/true, [=](Range range) ISOSHARD_INLINE {
    prefetch(from, range.first + kReadAhead);
    return load(from, range);
  });
}

ISOSHARD_INLINE inline void add_widened(Tile& total, Input term, Range range) {
  prefetch(term, range.first + kReadAhead);
  const Tile wide = load(term, range);
  for_each_vector([&](std::size_t v) { total.vectors[v] += wide.vectors[v]; });
}

inline void fold_quotients(const Fold& job, std::size_t count) {
  produce(job.total, count, /*is_new=*/job.previous.data != job.total.data, [=](Range range) ISOSHARD_INLINE {
    const auto quotient = [&](std::size_t term) ISOSHARD_INLINE {
      prefetch(job.terms[term], range.first + kReadAhead);
      Tile tile = load(job.terms[term], range);
      for_each_vector([&](std::size_t v) { tile.vectors[v] /= job.divisor; });
      return tile;
    };
    Tile total = quotient(0);
    if (job.previous.data != nullptr) add_widened(total, job.previous, range);
    for (std::size_t term = 1; term < job.term_count; ++term) {
      const Tile next = quotient(term);
      for_each_vector([&](std::size_t v) { total.vectors[v] += next.vectors[v]; });
    }
    round_to(total, job.rounding);
    return total;
  });
}

inline void fold(const Fold& job, std::size_t count) {
  if (job.divides_each_term && job.divisor != 1) return fold_quotients(job, count);
  const bool has_previous = job.previous.data != nullptr;
  const bool divides = job.divisor != 1;
  produce(job.total, count, /*is_new=*/job.previous.data != job.total.data, [=](Range range) ISOSHARD_INLINE {
    prefetch(job.terms[0], range.first + kReadAhead);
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
    return total;
  });
}

}  // namespace
}  // namespace isoshard::kernels
