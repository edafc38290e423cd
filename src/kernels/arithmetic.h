// The roundings and the update that the CPU and CUDA kernels share. `Floats` and `Words` are one float and one 32-bit
// integer, or vectors of them. The unnamed namespace keeps each instruction set's copy apart.
#pragma once

#include "kernels/formats.h"

namespace isoshard::kernels {
namespace {

constexpr unsigned width(Format format) { return format == Format::Float32 ? 4 : 2; }

inline constexpr unsigned kFloat16Rebias = (127 - 15) << 23;

template <typename Words, typename Floats>
inline Words bfloat16_bits(Floats x) {
  const auto raw = __builtin_bit_cast(Words, x);
  const Words nearest_even = (raw + 0x7fff + ((raw >> 16) & 1)) >> 16;
  // NOLINTNEXTLINE(misc-redundant-expression): only NaN differs from itself.
  return x != x ? Words{} + 0x7fc0 : nearest_even;
}

template <typename Words, typename Floats>
inline Words float16_bits(Floats x) {
  const auto raw = __builtin_bit_cast(Words, x);
  const Words magnitude = raw & 0x7fffffff;
  const Words normal = (magnitude - kFloat16Rebias + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  // Floats near 0.5 are spaced as fp16's subnormals are, so the addition does the rounding.
  const Words subnormal = __builtin_bit_cast(Words, __builtin_bit_cast(Floats, magnitude) + 0.5F) - 0x3f000000;
  const Words not_finite = magnitude > 0x7f800000 ? Words{} + 0x7e00 : Words{} + 0x7c00;
  const Words rounded = magnitude >= 0x47800000 ? not_finite : (magnitude < 0x38800000 ? subnormal : normal);
  return rounded | ((raw >> 16) & 0x8000);
}

template <typename Floats, typename Words>
inline Floats float16_value(Words raw) {
  const Words exponent = raw & 0x7c00;
  const Words normal = ((raw & 0x7fff) << 13) + kFloat16Rebias;
  // A subnormal is read with a leading one that it lacks, which the subtraction then removes exactly.
  const auto subnormal = __builtin_bit_cast(Words, __builtin_bit_cast(Floats, normal + (1 << 23)) - 0x1p-14F);
  const Words magnitude = exponent == 0 ? subnormal : (exponent == 0x7c00 ? normal + kFloat16Rebias : normal);
  return __builtin_bit_cast(Floats, magnitude | ((raw & 0x8000) << 16));
}

template <typename Floats>
inline void advance_moments(Floats gradient, Floats& mean, Floats& square, const AdamFactors& factors) {
  mean += (gradient - mean) * factors.one_minus_beta1;
  square = square * factors.beta2 + gradient * factors.one_minus_beta2 * gradient;
}

template <typename Floats>
inline Floats updated(Floats parameter, Floats mean, Floats root_of_square, const AdamFactors& factors) {
  const Floats denominator = root_of_square * factors.root_correction + factors.epsilon;
  return parameter * factors.decay - mean * factors.step_size / denominator;
}

// An element's key is its index in the whole tensor times this.
inline constexpr unsigned kIndexStep = 0x9e3779b1;
inline constexpr unsigned kFirstMultiplier = 0x85ebca6b;
inline constexpr unsigned kSecondMultiplier = 0xc2b2ae35;

// Each step can be undone, so a change of one element always changes a sum of these. Ledgers hold such sums.
template <typename Words>
inline Words element_hash(Words word, Words key) {
  Words x = word ^ key;
  x = (x ^ (x >> 16)) * kFirstMultiplier;
  x = (x ^ (x >> 15)) * kSecondMultiplier;
  return x ^ (x >> 16);
}

}  // namespace
}  // namespace isoshard::kernels
