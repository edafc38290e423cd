// One vector of fp32 lanes, and exact conversions between it and the 16-bit formats.
// Only variant.cc includes this. The unnamed namespace keeps each instruction set's copy apart.
#pragma once

#include <cstddef>
#include <cstdint>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#include "kernels/cpu/kernels.h"

namespace isoshard::kernels {
namespace {

inline constexpr std::size_t kLanes = ISOSHARD_LANES;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = std::uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = std::uint16_t __attribute__((vector_size(2 * kLanes)));

constexpr std::size_t width(Format format) { return format == Format::Float32 ? 4 : 2; }

inline Words bits(Floats x) { return __builtin_bit_cast(Words, x); }
inline Floats floats(Words x) { return __builtin_bit_cast(Floats, x); }

inline Words extend(Halves x) {
#if defined(__AVX512F__)
  return __builtin_bit_cast(Words, _mm512_cvtepu16_epi32(__builtin_bit_cast(__m256i, x)));
#elif defined(__AVX2__)
  return __builtin_bit_cast(Words, _mm256_cvtepu16_epi32(__builtin_bit_cast(__m128i, x)));
#else
  return __builtin_convertvector(x, Words);
#endif
}

inline Floats from_bfloat16(Halves x) { return floats(extend(x) << 16); }

inline Halves to_bfloat16(Floats x) {
  const Words raw = bits(x);
  const Words nearest_even = (raw + 0x7fff + ((raw >> 16) & 1)) >> 16;
  // NOLINTNEXTLINE(misc-redundant-expression): only NaN differs from itself.
  const Words rounded = x != x ? Words{} + 0x7fc0 : nearest_even;
#if defined(__AVX2__) && !defined(__AVX512F__)
  const auto wide = __builtin_bit_cast(__m256i, rounded);
  return __builtin_bit_cast(Halves, _mm_packus_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1)));
#else
  return __builtin_convertvector(rounded, Halves);
#endif
}

inline Floats from_float16(Halves x) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(__builtin_bit_cast(__m256i, x));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(__builtin_bit_cast(__m128i, x));
#else
  constexpr std::uint32_t kRebias = (127 - 15) << 23;
  const Words raw = extend(x);
  const Words exponent = raw & 0x7c00;
  const Words normal = ((raw & 0x7fff) << 13) + kRebias;
  // A subnormal is read with a leading one that it lacks, which the subtraction then removes exactly.
  const Words subnormal = bits(floats(normal + (1 << 23)) - 0x1p-14F);
  const Words magnitude = exponent == 0 ? subnormal : (exponent == 0x7c00 ? normal + kRebias : normal);
  return floats(magnitude | ((raw & 0x8000) << 16));
#endif
}

inline Halves to_float16(Floats x) {
#if defined(__AVX512F__)
  return __builtin_bit_cast(Halves, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  return __builtin_bit_cast(Halves, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#else
  constexpr std::uint32_t kRebias = (127 - 15) << 23;
  const Words magnitude = bits(x) & 0x7fffffff;
  const Words normal = (magnitude - kRebias + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  // Floats near 0.5 are spaced as fp16's subnormals are, so the addition does the rounding.
  const Words subnormal = bits(floats(magnitude) + 0.5F) - 0x3f000000;
  const Words not_finite = magnitude > 0x7f800000 ? Words{} + 0x7e00 : Words{} + 0x7c00;
  const Words rounded = magnitude >= 0x47800000 ? not_finite : (magnitude < 0x38800000 ? subnormal : normal);
  return __builtin_convertvector(rounded | ((bits(x) >> 16) & 0x8000), Halves);
#endif
}

}  // namespace
}  // namespace isoshard::kernels
