// The two fingerprints: one of raw memory, and the ledger's.
#pragma once

#include "kernels/cpu/fold_loops.h"
#include "kernels/cpu/lanes.h"

namespace isoshard::kernels {
namespace {

// A quick hash of memory, to tell whether it has changed or is the same elsewhere. No file holds one.
// Word i goes to chain i mod 64 in every variant. Each step of a chain can be undone, so a change of one word always
// shows. So many chains hide the multiplication's latency.
inline std::uint64_t fingerprint(const void* data, std::size_t bytes) {
  constexpr std::size_t kChains = 64;
  constexpr std::size_t kStripe = 4 * kChains;
  Words chains[kChains / kLanes] = {};
  const auto absorb = [&](const char* stripe) {
#pragma GCC unroll 16
    for (std::size_t index = 0; index < kChains / kLanes; ++index) {
      Words words;
      __builtin_memcpy(&words, stripe + index * sizeof(words), sizeof(words));
      words = (chains[index] + words + 1) * 0x9e3779b1U;
      chains[index] = words ^ (words >> 15);
    }
  };
  const char* next = static_cast<const char*>(data);
  for (std::size_t stripe = 0; stripe < bytes / kStripe; ++stripe, next += kStripe) absorb(next);
  char last[kStripe] = {};
  if (bytes % kStripe > 0) __builtin_memcpy(last, next, bytes % kStripe);
  absorb(last);

  std::uint64_t hash = bytes;
  for (std::size_t chain = 0; chain < kChains; ++chain) {
    hash = (hash ^ chains[chain / kLanes][chain % kLanes]) * 0x9e3779b97f4a7c15;
    hash ^= hash >> 32;
  }
  return hash;
}

// The ledger's fingerprint, whose arithmetic is `element_hash`.
inline std::uint32_t hash_elements(Input values, std::size_t count, std::uint32_t first_index, float divisor) {
  Words keys{};
  for (std::size_t lane = 0; lane < kLanes; ++lane) keys[lane] = (first_index + lane) * kIndexStep;
  Words sums{};
  std::uint32_t sum = 0;
  for_each_tile(count, [&](Range range) ISOSHARD_INLINE {
    prefetch(values, range.first + kReadAhead);
    Tile tile = load(values, range);
    if (divisor != 1) for_each_vector([&](std::size_t v) { tile.vectors[v] /= divisor; });
    Words hashes[kTile / kLanes];
    for_each_vector([&](std::size_t v) {
      hashes[v] = element_hash(bits(tile.vectors[v]), keys);
      keys += static_cast<std::uint32_t>(kLanes * kIndexStep);
    });
    if (range.count == kTile) return for_each_vector([&](std::size_t v) { sums += hashes[v]; });
    for (std::size_t index = 0; index < range.count; ++index) sum += hashes[index / kLanes][index % kLanes];
  });
  for (std::size_t lane = 0; lane < kLanes; ++lane) sum += sums[lane];
  return sum;
}

}  // namespace

}  // namespace isoshard::kernels
