// One vector of fp32 lanes, and exact conversions between it and the 16-bit formats.
// Only variant.cc includes this. The unnamed namespace keeps each instruction set's copy apart.
#pragma once

#include <cstddef>
#include <cstdint>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#include "kernels/arithmetic.h"
#include "kernels/cpu/kernels.h"

namespace isoshard::kernels {
namespace {

inline constexpr std::size_t kLanes = ISOSHARD_LANES;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = std::uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = std::uint16_t __attribute__((vector_size(2 * kLanes)));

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
  const auto rounded = bfloat16_bits<Words>(x);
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
  return float16_value<Floats>(extend(x));
#endif
}

inline Halves to_float16(Floats x) {
#if defined(__AVX512F__)
  return __builtin_bit_cast(Halves, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  return __builtin_bit_cast(Halves, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#else
  return __builtin_convertvector(float16_bits<Words>(x), Halves);
#endif
}

}  // namespace
}  // namespace isoshard::kernels
