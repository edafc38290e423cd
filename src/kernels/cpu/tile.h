// A few vectors that stay in registers, and the walk over a buffer in such tiles.
// A short last tile is padded with zeros and goes through the same arithmetic as the others.
#pragma once

#include "kernels/cpu/lanes.h"

namespace isoshard::kernels {
namespace {

// More vectors spread the cost of branching on formats; past four, AVX2 runs out of registers.
inline constexpr std::size_t kVectors = 4;
inline constexpr std::size_t kTile = kVectors * kLanes;

struct Tile {
  Floats vectors[kVectors];
};

struct Range {
  std::size_t first;
  std::size_t count;
};

#define ISOSHARD_INLINE __attribute__((always_inline))

template <typename Body>
ISOSHARD_INLINE inline void for_each_vector(Body body) {
#pragma GCC unroll 4
  for (std::size_t v = 0; v < kVectors; ++v) body(v);
}

template <typename Body>
ISOSHARD_INLINE inline void for_each_tile(std::size_t count, Body body) {
  std::size_t first = 0;
  for (; first + kTile <= count; first += kTile) body(Range{first, kTile});
  if (first < count) body(Range{first, count - first});
}

template <typename Vector>
ISOSHARD_INLINE inline Vector read_vector(const char* data, std::size_t index) {
  Vector vector;
  __builtin_memcpy(&vector, data + index * sizeof(Vector), sizeof(Vector));
  return vector;
}

template <typename Vector>
ISOSHARD_INLINE inline void write_vector(char* data, std::size_t index, Vector vector) {
  __builtin_memcpy(data + index * sizeof(Vector), &vector, sizeof(Vector));
}

ISOSHARD_INLINE inline Tile load(Input input, Range range) {
  const char* data = static_cast<const char*>(input.data) + range.first * width(input.format);
  char padded[sizeof(Tile)];
  if (range.count < kTile) {
    __builtin_memset(padded, 0, sizeof(padded));
    __builtin_memcpy(padded, data, range.count * width(input.format));
    data = padded;
  }
  Tile tile;
  if (input.format == Format::Float32) {
    for_each_vector([&](std::size_t v) { tile.vectors[v] = read_vector<Floats>(data, v); });
  } else if (input.format == Format::BFloat16) {
    for_each_vector([&](std::size_t v) { tile.vectors[v] = from_bfloat16(read_vector<Halves>(data, v)); });
  } else {
    for_each_vector([&](std::size_t v) { tile.vectors[v] = from_float16(read_vector<Halves>(data, v)); });
  }
  return tile;
}

// Asks for the tile that starts at `first`, which may lie past the end of the buffer.
ISOSHARD_INLINE inline void prefetch(Input input, std::size_t first) {
  const char* data = static_cast<const char*>(input.data) + first * width(input.format);
  for (std::size_t line = 0; line < sizeof(Tile); line += 64) __builtin_prefetch(data + line);
}

ISOSHARD_INLINE inline void round_to(Tile& tile, Format format) {
  if (format == Format::BFloat16) {
    for_each_vector([&](std::size_t v) { tile.vectors[v] = from_bfloat16(to_bfloat16(tile.vectors[v])); });
  } else if (format == Format::Float16) {
    for_each_vector([&](std::size_t v) { tile.vectors[v] = from_float16(to_float16(tile.vectors[v])); });
  }
}

ISOSHARD_INLINE inline void store(const Tile& tile, Output output, Range range) {
  char* destination = static_cast<char*>(output.data) + range.first * width(output.format);
  char padded[sizeof(Tile)];
  char* data = range.count < kTile ? padded : destination;
  if (output.format == Format::Float32) {
    for_each_vector([&](std::size_t v) { write_vector(data, v, tile.vectors[v]); });
  } else if (output.format == Format::BFloat16) {
    for_each_vector([&](std::size_t v) { write_vector(data, v, to_bfloat16(tile.vectors[v])); });
  } else {
    for_each_vector([&](std::size_t v) { write_vector(data, v, to_float16(tile.vectors[v])); });
  }
  if (range.count < kTile) __builtin_memcpy(destination, padded, range.count * width(output.format));
}

}  // namespace
}  // namespace isoshard::kernels
