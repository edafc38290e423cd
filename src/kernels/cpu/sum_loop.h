// The exact sum of a block's squares or magnitudes, at vector speed.
//
// The square of a float is exact as a double. Adding it to a much larger double rounds it to that one's spacing, and
// what the rounding dropped can be recovered exactly. So each term is split over two or three levels, 41 bits apart,
// and no addition on any level rounds.
#pragma once

#include "kernels/cpu/tile.h"

namespace isoshard::kernels {
namespace {

using HalfFloats = float __attribute__((vector_size(2 * kLanes)));
using Doubles = double __attribute__((vector_size(4 * kLanes)));

inline constexpr int kHeadroom = 12;  // kBlock terms, and one bit to spare.
inline constexpr int kLevelBits = 53 - kHeadroom;
static_assert(kBlock <= std::size_t{1} << (kHeadroom - 1));

inline Doubles to_doubles(Floats x, std::size_t half) {
  const auto part = read_vector<HalfFloats>(reinterpret_cast<const char*>(&x), half);
#if defined(__AVX512F__)
  return _mm512_cvtps_pd(part);
#elif defined(__AVX2__)
  return _mm256_cvtps_pd(part);
#else
  return __builtin_convertvector(part, Doubles);
#endif
}

// 1.5 times a power of two stays in its binade as terms of either sign are added to it.
inline double anchor(int exponent) {
  return 1.5 * __builtin_bit_cast(double, static_cast<std::uint64_t>(exponent + kHeadroom + 1023) << 52);
}

// The products here are exact, so fusing changes no bit. It only moves work off the busy adders.
inline Doubles multiply_add(Doubles a, Doubles b, Doubles c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_pd(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_pd(a, b, c);
#else
  return a * b + c;
#endif
}

// Adds what it can of a * b to `level`, and returns the rest.
ISOSHARD_INLINE inline Doubles deposit(Doubles& level, Doubles a, Doubles b) {
  const Doubles before = level;
  level = multiply_add(a, b, level);
  return multiply_add(a, b, before - level);
}

struct Span {
  std::uint32_t largest = 0;     // The bits of the largest magnitude.
  std::uint32_t smallest = ~0U;  // One less than the bits of the smallest that is not zero.
};

inline Span span_of(Input values, std::size_t count) {
  Words largest{};
  Words smallest = ~Words{};
  for_each_tile(count, [&](Range range) ISOSHARD_INLINE {
    const Tile tile = load(values, range);
    for_each_vector([&](std::size_t v) {
      const Words magnitude = bits(tile.vectors[v]) & 0x7fffffff;
      const Words below = magnitude - 1;
      largest = magnitude > largest ? magnitude : largest;
      smallest = below < smallest ? below : smallest;
    });
  });
  Span span;
  for (std::size_t lane = 0; lane < kLanes; ++lane) {
    if (largest[lane] > span.largest) span.largest = largest[lane];
    if (smallest[lane] < span.smallest) span.smallest = smallest[lane];
  }
  return span;
}

// Every term is below 2^top.
template <bool kSquares, int kLevels>
inline void sum_levels(Input values, std::size_t count, int top, BlockSum& sum) {
  const double anchors[3] = {anchor(top), kLevels == 3 ? anchor(top - kLevelBits) : 0, 0};
  const Doubles one = Doubles{} + 1;
  // Separate sums, so that one addition need not wait for the last.
  constexpr std::size_t kChains = 4;
  Doubles levels[kChains][3];
#pragma GCC unroll 4
  for (auto& chain : levels) {
    chain[0] = Doubles{} + anchors[0];
    chain[1] = Doubles{} + anchors[1];
    chain[2] = Doubles{};
  }
  for_each_tile(count, [&](Range range) ISOSHARD_INLINE {
    // This pass reads from cache, so memory is free to bring in the next block.
    prefetch(values, range.first + kBlock);
    const Tile tile = load(values, range);
    for_each_vector([&](std::size_t v) ISOSHARD_INLINE {
      const Floats x = kSquares ? tile.vectors[v] : floats(bits(tile.vectors[v]) & 0x7fffffff);
#pragma GCC unroll 2
      for (std::size_t half = 0; half < 2; ++half) {
        auto& chain = levels[(2 * v + half) % kChains];
        const Doubles wide = to_doubles(x, half);
        const Doubles rest = deposit(chain[0], wide, kSquares ? wide : one);
        chain[kLevels - 1] += kLevels == 3 ? deposit(chain[1], rest, one) : rest;
      }
    });
  });
#pragma GCC unroll 3
  for (int level = 0; level < kLevels; ++level) {
    Doubles total{};
#pragma GCC unroll 4
    for (const auto& chain : levels) total += chain[level] - anchors[level];
    for (std::size_t lane = 0; lane < kLanes / 2; ++lane) sum.parts[level] += total[lane];
  }
}

inline BlockSum sum_block(Input values, std::size_t count, bool squares) {
  const Span span = span_of(values, count);
  BlockSum sum{.largest = __builtin_bit_cast(float, span.largest), .is_exact = span.largest == 0};
  if (span.largest == 0 || span.largest >= 0x7f800000) return sum;

  const int power = squares ? 2 : 1;
  const int top = power * (static_cast<int>(span.largest >> 23) - 126);
  const int lowest_bit = power * (static_cast<int>(span.smallest >> 23) - 150);
  sum.is_exact = top - lowest_bit <= 3 * kLevelBits;
  if (top - lowest_bit <= 2 * kLevelBits) {
    (squares ? sum_levels<true, 2> : sum_levels<false, 2>)(values, count, top, sum);
  } else if (sum.is_exact) {
    (squares ? sum_levels<true, 3> : sum_levels<false, 3>)(values, count, top, sum);
  }
  return sum;
}

}  // namespace
}  // namespace isoshard::kernels
