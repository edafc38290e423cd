// Clipping and AdamW, each in one pass. Each operation is correctly rounded, so no result depends on the vector width
// or the cut.
#pragma once

#include "kernels/cpu/tile.h"

namespace isoshard::kernels {
namespace {

inline Floats square_root(Floats x) {
#if defined(__AVX512F__)
  return _mm512_sqrt_ps(x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#else
  for (std::size_t lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
#endif
}

ISOSHARD_INLINE inline Tile load(Output memory, Range range) { return load(Input{memory.data, memory.format}, range); }

inline void scale(Output values, float factor, std::size_t count) {
  for_each_tile(count, [=](Range range) ISOSHARD_INLINE {
    Tile tile = load(values, range);
    for_each_vector([&](std::size_t v) { tile.vectors[v] *= factor; });
    store(tile, values, range);
  });
}

inline void adam(const AdamStep& step, std::size_t count) {
  for_each_tile(count, [step](Range range) ISOSHARD_INLINE {
    Tile gradient = load(step.gradient, range);
    for_each_vector([&](std::size_t v) { gradient.vectors[v] *= step.factors.gradient_scale; });
    round_to(gradient, step.gradient.format);
    Tile mean = load(step.mean, range);
    Tile square = load(step.mean_square, range);
    for_each_vector(
        [&](std::size_t v) { advance_moments(gradient.vectors[v], mean.vectors[v], square.vectors[v], step.factors); });
    store(mean, step.mean, range);
    store(square, step.mean_square, range);

    if (step.largest_mean_square.data != nullptr) {
      const Tile largest = load(step.largest_mean_square, range);
      for_each_vector([&](std::size_t v) {
        square.vectors[v] = largest.vectors[v] > square.vectors[v] ? largest.vectors[v] : square.vectors[v];
      });
      store(square, step.largest_mean_square, range);
    }

    Tile parameter = load(step.parameter, range);
    for_each_vector([&](std::size_t v) {
      parameter.vectors[v] =
          updated(parameter.vectors[v], mean.vectors[v], square_root(square.vectors[v]), step.factors);
    });
    store(parameter, step.parameter, range);
  });
}

}  // namespace
}  // namespace isoshard::kernels
